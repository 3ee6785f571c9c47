"""Rehearsal of verified solutions.

A policy gradient on a problem vanishes with its success rate, so nothing holds a solution that has
become rare. The gradient of a stored solution's log-likelihood does not vanish.
"""

from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from outrider.algorithms.context import MethodContext
from outrider.algorithms.part import Part
from outrider.config.fields import Count
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.report.methods import Panels
from outrider.types import Batch, Completion, Group, Ints, Metrics, TrainingSample

LOG = "solutions"


class Rehearsal(Part):
    """Keep the distinct correct solutions of each problem, and go on training on them."""

    weight: PositiveFloat = 0.1
    """Of the rehearsed solutions' mean log-likelihood per token, beside the method's loss."""
    count: Count = 2
    """Solutions rehearsed in a step, for each of its prompts."""
    kept: PositiveInt = 8
    """A problem's first so many distinct solutions are kept."""

    needs_verdicts: ClassVar[bool] = True
    panels: ClassVar[Panels] = {
        "Rehearsal: what is remembered": (
            "count",
            {"rehearsal/problems": "problems", "rehearsal/solutions": "solutions"},
        )
    }

    _context: MethodContext
    _solutions: dict[bytes, list[bytes]] = {}
    """By prompt, both as token ids. They are too many for a checkpoint, and live in the log."""
    _stored: int = 0
    _seed: int = 0
    _per_step: int = 0
    _rehearsed: int = 0

    def prepare(self, config: TrainConfig) -> None:
        self._seed, self._per_step = config.seed, self.count * config.prompts_per_step

    def start(self, context: MethodContext) -> None:
        self._context, rows = context, context.recall(LOG)
        if len(rows) != self._stored:
            raise InputError(
                f"Cannot resume: the checkpoint had {self._stored} solutions to rehearse, and "
                f"method/{LOG}.jsonl in {context.folder.path} has {len(rows)}."
            )
        for row in rows:
            self._solutions.setdefault(_packed(row["prompt"]), []).append(_packed(row["tokens"]))

    def revise(self, batch: Batch) -> Batch:
        rng, prompts = np.random.default_rng([self._seed, self._context.step]), [*self._solutions]
        self._rehearsed = min(self._per_step, len(prompts))
        if not prompts:
            return batch
        divisor = batch.divisor or 1
        examples = []
        for place in rng.choice(len(prompts), self._rehearsed, replace=False):
            known = self._solutions[prompts[place]]
            prompt, tokens = _unpacked(prompts[place]), _unpacked(known[rng.integers(len(known))])
            unknown = np.zeros(len(tokens))
            weight = self.weight * divisor / (self._per_step * len(tokens))
            completion = Completion(tokens, unknown, unknown, finished=True)
            examples.append(TrainingSample(prompt, completion, 1.0, weight, sampled_under=prompt))
        # Dealt out over the groups, so that every mini-batch has its share.
        groups = batch.groups or [[]]
        return Batch([[*g, *examples[i :: len(groups)]] for i, g in enumerate(groups)], divisor)

    def finish_step(self, groups: list[Group]) -> Metrics:
        rows = [
            {"prompt": group.problem.tokens, "tokens": rollout.tokens}
            for group in groups
            if group.kind == "original"
            for rollout in group.rollouts
            if rollout.verdict.correct
            and rollout.finished
            and self._remember(group.problem.tokens, rollout.tokens)
        ]
        self._context.log(LOG, rows)
        self._stored += len(rows)
        return self.state_dict() | {"problems": len(self._solutions), "rehearsed": self._rehearsed}

    def state_dict(self) -> dict[str, Any]:
        return {"solutions": self._stored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = state["solutions"]

    def _remember(self, prompt: Ints, tokens: Ints) -> bool:
        known, solution = self._solutions.setdefault(_packed(prompt), []), _packed(tokens)
        if is_new := len(known) < self.kept and solution not in known:
            known.append(solution)
        return is_new


def _packed(tokens: Ints) -> bytes:
    return np.asarray(tokens, np.int32).tobytes()


def _unpacked(packed: bytes) -> Ints:
    return np.frombuffer(packed, np.int32)
