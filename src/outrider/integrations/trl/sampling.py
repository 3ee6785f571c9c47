"""Sampling held-out problems with a `GRPOTrainer`, without changing the course of its training."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from outrider.integrations.trl.scoring import Scored, recording, replaced


def sample(
    trainer: Any, rows: list[dict[str, Any]], samples: int, batch_size: int, key: tuple[int, ...]
) -> Iterator[list[Scored]]:
    """Yield batches of scored completions, `samples` of each row in turn, on every process.

    The trainer generates and scores them as it does in training, with its own engine and rewards.
    Each process generates `batch_size` at a time, and `key` selects the random stream.
    """
    processes, own = trainer.accelerator.num_processes, trainer.accelerator.process_index
    wanted = [row for row in rows for _ in range(samples)]
    for start in range(0, len(wanted), batch_size * processes):
        batch = wanted[start : start + batch_size * processes]
        share = -(-len(batch) // processes)
        # TRL gathers tensors, so every process must have as many completions as the others.
        padded = batch + batch[-1:] * (share * processes - len(batch))
        with _evaluating(trainer), _seeded((*key, start, own)), recording(trainer) as scored:
            inputs = [copy.deepcopy(row) for row in padded[own * share : (own + 1) * share]]
            trainer._generate_and_score_completions(inputs)
        yield scored[: len(batch)]


def conditions(trainer: Any) -> dict[str, Any]:
    """Return the trainer's sampling settings, under the names that Outrider's evaluations use."""
    args = trainer.args
    overrides = dict(args.generation_kwargs or {})
    named = {"max_new_tokens": args.max_completion_length, "temperature": args.temperature}
    named |= {"top_p": args.top_p, "top_k": args.top_k or 0, "min_p": args.min_p}
    named |= {"repetition_penalty": args.repetition_penalty}
    named = {name: overrides.pop(name, value) for name, value in named.items()}
    return named | {
        "template_options": args.chat_template_kwargs or None,
        "generation_kwargs": repr(overrides) if overrides else None,
    }


@contextmanager
def _evaluating(trainer: Any) -> Iterator[None]:
    """Put the trainer in evaluation mode, and keep what it logs there out of its own logs."""
    logs: dict[str, Any] = {
        name: defaultdict(list) if isinstance(log, dict) else []
        for name, log in trainer._logs.items()
    }
    training = trainer.model.training
    metrics: dict[str, Any] = {mode: defaultdict(list) for mode in trainer._metrics}
    trainer.model.eval()
    try:
        # In groups of one a batch may end anywhere. With no KL the reference model is not run.
        with (
            replaced(trainer, _logs=logs, _metrics=metrics, num_generations_eval=1, beta=0.0),
            torch.no_grad(),
        ):
            yield
    finally:
        trainer.model.train(training)


@contextmanager
def _seeded(key: tuple[int, ...]) -> Iterator[None]:
    """Draw from a random stream of its own, and leave the global generators as they were."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    states = random.getstate(), np.random.get_state()
    devices = [torch.accelerator.current_device_index()] if torch.accelerator.is_available() else []
    try:
        with torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.get_device_module().manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
