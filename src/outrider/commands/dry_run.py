"""`outrider train --dry-run`."""

import logging
import math

import torch

from outrider import console
from outrider.config.training import TrainConfig
from outrider.models.budgets import (
    choose_budgets,
    fitting_budgets,
    least_budgets,
    savings,
    this_machine,
)
from outrider.models.hardware import DTYPES, Hardware
from outrider.models.memory import Budgets, Machine, MemoryModel
from outrider.runs.folder import Run, RunFolder
from outrider.training.preparation import prepare

logger = logging.getLogger(__name__)


def dry_run(config: TrainConfig, folder: RunFolder) -> Run:
    """Check a run's settings and data, and estimate its memory, without loading weights.

    If the run will not fit, it raises an InputError that names the changes with which it would.
    """
    folder.check(config)
    method, runtime, _, _ = prepare(config)
    runtime.close()
    machine = _machine(config, runtime.hardware)
    needs_base = any(part.needs_base for part in method.parts.values())
    memory = runtime.memory_model(machine, needs_base)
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
        f"{memory.shape.parameters / 1e9:.2f}B parameters on {machine.ranks} × "
        f"{machine.bytes / 1e9:.0f} GB. With its budgets used up, each device holds:"
    )
    _show_table(memory, fitting_budgets(memory) or least_budgets(memory))
    budgets = choose_budgets(memory)
    logger.info(
        f"The cache holds {budgets.cache_tokens:,} tokens of up to {budgets.concurrent_rollouts} "
        f"rollouts, and a micro-batch {budgets.token_budget:,} tokens."
    )
    if budgets.offload and machine.gpu:
        logger.info(f"Each rank offloads {memory.offloaded() / 1e9:.0f} GB to the host's memory.")
    flags = savings(memory, budgets)
    logger.info(f"It fits{' with ' * bool(flags)}{', '.join(flags)}. Nothing was written.")
    return Run(folder.path, folder.model, [], [])


def _show_table(memory: MemoryModel, budgets: Budgets) -> None:
    stages = memory.stages(budgets)
    names = dict.fromkeys(name for items in stages.values() for name in items)
    columns = [items | {"total": sum(items.values())} for items in stages.values()]
    rows = []
    for name in *names, "total":
        cells = [f"{items[name] / 1e9:.1f}" if items.get(name) else "" for items in columns]
        if any(cells):
            rows.append([name, *cells])
    console.table(["GB", *stages], rows)


def _machine(config: TrainConfig, hardware: Hardware) -> Machine:
    """Return the hardware to plan for.

    `--plan.memory-gb` describes other hardware, which is assumed to be GPUs with bf16, on a host
    with all the memory that offloading needs.
    """
    plan, machine = config.plan, this_machine(hardware)
    ranks = plan.ranks or (torch.cuda.device_count() if hardware.cuda else 1)
    if not plan.memory_gb:
        host = machine.host_bytes / ranks
        size, free = (
            (machine.bytes, machine.free) if hardware.cuda else (host, machine.free / ranks)
        )
        return machine._replace(ranks=ranks, bytes=size, free=free, host_bytes=host)
    size, gpu = 1e9 * plan.memory_gb, config.device != "cpu"
    dtype = DTYPES.get(config.precision, torch.bfloat16) if gpu else hardware.dtype
    return Machine(ranks, size, gpu, dtype.itemsize, size, math.inf)
