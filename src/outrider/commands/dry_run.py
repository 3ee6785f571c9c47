"""`outrider train --dry-run`."""

import logging
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from outrider import console
from outrider.commands.sizing import Machine, Sizing
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.models.hardware import DTYPES, Hardware
from outrider.runs.folder import Run, RunFolder
from outrider.training.preparation import prepare

logger = logging.getLogger(__name__)

USABLE = 0.92
"""Of a device's memory; an allocator wastes the rest."""


def dry_run(config: TrainConfig, folder: RunFolder) -> Run:
    folder.check(config)
    method, runtime, _, _ = prepare(config)
    runtime.rewards.close()
    machine, sizing = (
        _machine(config, runtime.hardware),
        Sizing(runtime.source, config, runtime.longest),
    )
    base = any(part.needs_base for part in method.parts.values())
    logger.info(
        f"{config.method} on {len(runtime.problem_sets[0]):,} problems\n{method.describe()}"
    )

    first = config.prompts_per_step * config.group_size
    most = float(first)
    for part in method.parts.values():
        most *= part.most_rollouts(config.group_size) / config.group_size
    rollouts = f"{first:,}" if most == first else f"up to {most:,.0f}"
    logger.info(
        f"\nA step has {rollouts} rollouts, and so at most {most * config.max_new_tokens:,.0f} "
        f"generated tokens. The longest sequence has {runtime.longest:,}.\n"
        f"{sizing.parameters / 1e9:.2f}B parameters on {machine.ranks} × {machine.bytes / 1e9:.0f} "
        f"GB. Each needs at least this, and the budgets grow into what is left:"
    )
    stages = sizing.stages(config, machine, base)
    for items in stages.values():
        items["total"] = sum(items.values())
    names = sorted({n: n for items in stages.values() for n in items}, key="total".__eq__)
    rows = [[n, *(f"{s[n] / 1e9:.1f}" if s.get(n) else "" for s in stages.values())] for n in names]
    console.table(["GB", *stages], [row for row in rows if any(row[1:])])

    def fits(config: TrainConfig, machine: Machine) -> bool:
        return sizing.peak(config, machine, base) <= USABLE * machine.bytes

    if not fits(config, machine):
        cures = {}
        for kind, text, changed, other in _changes(config, machine):
            if kind not in cures and fits(changed, other):
                cures[kind] = text
        advice = f"It would with {'; or '.join(cures.values())}."
        raise InputError(f"This run will not fit. {advice if cures else 'Use a smaller --model.'}")
    logger.info("It fits. Nothing was written.")
    return Run(folder.path, folder.model, [], [])


def _machine(config: TrainConfig, hardware: Hardware) -> Machine:
    """A plan for other hardware is a plan for GPUs with bf16."""
    plan = config.plan
    if gpu := hardware.cuda:
        count, size = torch.cuda.device_count(), torch.cuda.mem_get_info()[1]
    else:
        count, size = 1, psutil.virtual_memory().total // (plan.ranks or 1)
    if plan.memory_gb and config.device != "cpu":
        gpu, hardware = (
            True,
            Hardware(hardware.device, DTYPES.get(config.precision, torch.bfloat16)),
        )
    size = int(1e9 * plan.memory_gb) if plan.memory_gb else size
    return Machine(plan.ranks or count, size, gpu, hardware.dtype.itemsize)


def _changes(config: TrainConfig, machine: Machine) -> Iterator[tuple[str, str, Any, Machine]]:
    """Of each kind, the smallest first."""

    def changed(table: str, **values: Any) -> TrainConfig:
        inner = {table: getattr(config, table).model_copy(update=values)} if table else values
        return config.model_copy(update=inner)

    for name in "token_budget", "cache_tokens":
        yield name, f"no --{name.replace('_', '-')}", changed("", **{name: None}), machine
    yield "kl", "--loss.kl 0", changed("loss", kl=0), machine
    yield "offload", "--offload", changed("", offload=True), machine
    yield "lora", "--lora.rank 16", changed("lora", rank=16), machine
    for team in (t for t in (1, 2, 4, 8) if machine.gpu and machine.ranks % t == 0):
        for share in 0.5, 0.6, 0.7, 0.4, 0.3, 0.2:
            vllm = changed("vllm", tensor_parallel=team, memory_share=share)
            text = f"--sampler vllm --vllm.tensor-parallel {team} --vllm.memory-share {share}"
            yield "vllm", text, vllm.model_copy(update={"sampler": "vllm"}), machine
    for count in (machine.ranks << n for n in range(1, 6) if machine.gpu):
        yield "ranks", f"{count} ranks", config, machine._replace(ranks=count)
