"""`outrider check`: test this hardware with a few real training steps."""

import logging
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from outrider import console, distributed
from outrider.algorithms.settings import train_config
from outrider.config.commands import CheckConfig
from outrider.config.grading import CodeConfig
from outrider.errors import InputError
from outrider.lab.pretrain import untrained
from outrider.models.hardware import Hardware, choose_hardware
from outrider.models.policy import Policy
from outrider.report.diagnostics import LARGE_GAP
from outrider.runs.folder import RunFolder
from outrider.sandbox.sandbox import Sandbox
from outrider.training.learner import mean_gap
from outrider.training.preparation import prepare
from outrider.training.resumption import Resumption
from outrider.training.trainer import Trainer
from outrider.types import TrainingSample

logger = logging.getLogger(__name__)

ALL_REDUCE_ELEMENTS = 1 << 24
Result = tuple[bool, str]


def run_checks(config: CheckConfig) -> dict[str, str]:
    """Run every check and return its description, or raise an InputError if any fails."""
    hardware = choose_hardware(config.device, config.precision)
    kind = f"{hardware.device.type}, {hardware.precision}, {config.sampler}"
    logger.info(f"{distributed.world_size()} × {kind}")
    results = {"collectives": _collectives(hardware)}
    with ExitStack() as stack:
        # The folder is made in the working directory, because other nodes do not share /tmp.
        create = distributed.once(
            lambda: stack.enter_context(TemporaryDirectory(".check", dir="."))
        )
        results |= _training(config, Path(create()).absolute())
    results["peak memory"] = True, f"{max(distributed.gather(_peak_bytes(hardware))) / 1e9:.1f} GB"
    results["code isolation"] = min(distributed.gather(_isolation()))
    for name, (passed, text) in results.items():
        logger.info(f"{'ok' if passed else 'FAILED':8}{name:20}{text}")
    if failed := [name for name, (passed, _) in results.items() if not passed]:
        raise InputError(f"Failed: {', '.join(failed)}.")
    return {name: text for name, (_, text) in results.items()}


def _collectives(hardware: Hardware) -> Result:
    if (count := distributed.world_size()) == 1:
        return True, "one process; start it with torchrun to test several"
    for _ in range(2):  # The first round sets up the connections, so only the second counts.
        numbers = torch.full(
            [ALL_REDUCE_ELEMENTS], distributed.rank() + 1.0, device=hardware.device
        )
        began = time.perf_counter()
        dist.all_reduce(numbers)
        right = bool((numbers == count * (count + 1) / 2).all())
        rate = numbers.nbytes / (time.perf_counter() - began) / 1e9
    return all(distributed.gather(right)), f"an all-reduce of 64 MB runs at {rate:.1f} GB/s"


def _alternating_reward(completions: list[str]) -> list[int]:
    return [place % 2 for place in range(len(completions))]


def _training(config: CheckConfig, folder: Path) -> dict[str, Result]:
    """Train for two steps, and check the log-probs, the weight sync and a checkpoint.

    The learning rate is far too high, so that a sampler with stale weights cannot go unnoticed.
    """
    if not config.model:
        distributed.once(untrained)(folder / "model")
    settings = config.model_dump(exclude_none=True) | {
        "model": config.model or folder / "model",
        "data": [{"question": f"{n} + {n} ="} for n in range(2 * distributed.world_size())],
        "prompts_per_step": 2 * distributed.world_size(),
        "reward": _alternating_reward,
        "lr": (1e-4 if config.model else 1e-3) * (10 if config.lora.rank else 1),
        "out": folder / "run",
        "quiet": True,
    }
    trial, run = train_config(None, settings), RunFolder(folder / "run")
    with _silence() as warnings, closing((prepared := prepare(trial)).runtime):
        trainer = Trainer(trial, run, prepared, Resumption(trial, run, prepared))
        first, groups = trainer.train_step()
        trainer.advance(first)
        samples = [TrainingSample(groups[0].problem.tokens, r, 0.0) for r in groups[0].rollouts]
        stale = mean_gap(trainer.learner.score(samples)) or 0.0
        second, _ = trainer.train_step()
        trainer.save_checkpoint()
        trainer.close()
    before, after = first["logprob_gap"], second["logprob_gap"]
    complete = trainer.start.checkpoints.newest_intact()
    return _fast_pieces(trainer.policy, warnings) | {
        "sampler to learner": (before < LARGE_GAP, f"{before:.1e} nats per token"),
        "weight sync": (
            after < stale / 2,
            f"{after:.1e} after an update, where the old weights give {stale:.1e}",
        ),
        "checkpoint": (bool(complete), "written, and its checksums hold"),
    }


def _fast_pieces(policy: Policy, warnings: list[logging.LogRecord]) -> dict[str, Result]:
    """Say which of CUDA's fast pieces run, and why any does not. Stock PyTorch is no failure."""
    hardware = policy.hardware
    if not (hardware.cuda and policy.fast):
        return {}
    pieces = {"FlashAttention": hardware.flash_attention, "Triton": hardware.triton}
    pieces["CUDA graphs"] = hardware.cuda_graphs
    states = ", ".join(f"{name} {'on' if on else 'off'}" for name, on in pieces.items())
    reasons = [each.getMessage() for each in warnings if each.name.startswith("outrider.inference")]
    return {"CUDA kernels": (True, " ".join([f"{states}.", *reasons]))}


@contextmanager
def _silence() -> Iterator[list[logging.LogRecord]]:
    """Collect the trial run's messages unseen, since random weights would earn every warning."""
    logger, kept = console.logger, BufferingHandler(sys.maxsize)
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [kept], False
    logger.setLevel(logging.WARNING)
    try:
        yield kept.buffer
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)


def _peak_bytes(hardware: Hardware) -> int:
    if hardware.cuda:
        return torch.cuda.max_memory_reserved()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def _isolation() -> Result:
    try:
        with closing(Sandbox(CodeConfig(), workers=1)):
            return True, "no files, sockets, processes or signals"
    except InputError as error:
        return False, str(error)
