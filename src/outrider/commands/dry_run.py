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
"""The usable fraction of a device's memory. The allocator wastes the rest."""


def dry_run(config: TrainConfig, folder: RunFolder) -> Run:
    """Check a run's settings and data, and estimate its memory, without loading weights.

    If the run will not fit, it raises an InputError that names the changes with which it would.
    """
    folder.check(config)
    method, runtime, _, _ = prepare(config)
    runtime.rewards.close()
    machine = _machine(config, runtime.hardware)
    sizing = Sizing(runtime.source, config, runtime.longest)
    needs_base = any(part.needs_base for part in method.parts.values())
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
    stages = sizing.stages(config, machine, needs_base)
    names = dict.fromkeys(name for items in stages.values() for name in items)
    columns = [items | {"total": sum(items.values())} for items in stages.values()]
    rows = []
    for name in *names, "total":
        cells = [f"{items[name] / 1e9:.1f}" if items.get(name) else "" for items in columns]
        if any(cells):
            rows.append([name, *cells])
    console.table(["GB", *stages], rows)

    def fits(config: TrainConfig, machine: Machine) -> bool:
        return sizing.peak(config, machine, needs_base) <= USABLE * machine.bytes

    if not fits(config, machine):
        fixes = {}
        for kind, text, changed, other in _changes(config, machine):
            if kind not in fixes and fits(changed, other):
                fixes[kind] = text
        advice = f"It would with {'; or '.join(fixes.values())}."
        raise InputError(f"This run will not fit. {advice if fixes else 'Use a smaller --model.'}")
    logger.info("It fits. Nothing was written.")
    return Run(folder.path, folder.model, [], [])


def _machine(config: TrainConfig, hardware: Hardware) -> Machine:
    """Return the hardware to plan for.

    `--plan.memory-gb` describes other hardware, which is assumed to be GPUs with bf16.
    """
    plan = config.plan
    if gpu := hardware.cuda:
        count, size = torch.cuda.device_count(), torch.cuda.mem_get_info()[1]
    else:
        count, size = 1, psutil.virtual_memory().total // (plan.ranks or 1)
    if plan.memory_gb and config.device != "cpu":
        gpu = True
        hardware = Hardware(hardware.device, DTYPES.get(config.precision, torch.bfloat16))
    size = int(1e9 * plan.memory_gb) if plan.memory_gb else size
    return Machine(plan.ranks or count, size, gpu, hardware.dtype.itemsize)


def _changes(config: TrainConfig, machine: Machine) -> Iterator[tuple[str, str, Any, Machine]]:
    """Yield changes that may make the run fit, as (kind, flags, settings, machine).

    Within each kind, the smallest change comes first.
    """

    def changed(table: str, **values: Any) -> TrainConfig:
        inner = {table: getattr(config, table).model_copy(update=values)} if table else values
        return config.model_copy(update=inner)

    for name in "token_budget", "cache_tokens":
        yield name, f"no --{name.replace('_', '-')}", changed("", **{name: None}), machine
    yield "kl", "--loss.kl 0", changed("loss", kl=0), machine
    yield "offload", "--offload", changed("", offload=True), machine
    yield "lora", "--lora.rank 16", changed("lora", rank=16), machine
    if not machine.gpu:
        return
    for size in (size for size in (1, 2, 4, 8) if machine.ranks % size == 0):
        for share in 0.5, 0.6, 0.7, 0.4, 0.3, 0.2:
            vllm = changed("vllm", tensor_parallel=size, memory_share=share)
            text = f"--sampler vllm --vllm.tensor-parallel {size} --vllm.memory-share {share}"
            yield "vllm", text, vllm.model_copy(update={"sampler": "vllm"}), machine
    for factor in 2, 4, 8, 16, 32:
        count = factor * machine.ranks
        yield "ranks", f"{count} ranks", config, machine._replace(ranks=count)
