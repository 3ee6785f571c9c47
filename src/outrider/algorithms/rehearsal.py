"""Rehearsal of verified solutions.

A problem's policy gradient vanishes with its success rate, so nothing preserves a solution that has
become rare. The gradient of a stored solution's log-likelihood does not vanish.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from outrider.algorithms.context import MethodContext
from outrider.algorithms.luck import Guesses
from outrider.algorithms.part import Part
from outrider.config.fields import Count
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.report.methods import Panels
from outrider.types import Batch, Completion, Group, Ints, Metrics, TrainingSample

LOG = "solutions"
LEAST_PRIORITY = 0.05
"""The priority of a problem whose latest group had no failure."""


class Rehearsal(Part):
    """Keep the distinct correct solutions of each problem, and go on training on them."""

    weight: PositiveFloat = 0.1
    """The weight of the stored solutions' mean loss per token, beside the method's own loss."""
    count: Count = 2
    """A step trains on this number times --prompts-per-step of the stored solutions."""
    kept: PositiveInt = 8
    """The most distinct solutions that are stored for one problem. The first ones are kept."""
    favour_hard: bool = False
    """Draw problems in proportion to the share of their latest group that failed, not evenly."""
    luck_guard: bool = True
    """Do not store a solution whose answer the model may well have guessed."""

    needs_verdicts: ClassVar[bool] = True
    panels: ClassVar[Panels] = {
        "Rehearsal: what is remembered": (
            "count",
            {"rehearsal/problems": "problems", "rehearsal/solutions": "solutions"},
        )
    }

    _context: MethodContext
    _solutions: dict[bytes, list[bytes]] = {}
    """Each prompt's solutions, all as packed token ids. They are too large for a checkpoint, so a
    resume reads them back from the method's log. A token that the policy did not write, such as a
    tool's, is stored as −1 − its id."""
    _priorities: list[float] = []
    """With `favour_hard`, one for each prompt of `_solutions`, in its order."""
    _guesses: Guesses = Guesses([])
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
        normaliser = batch.divisor or 1
        samples = []
        chances = np.divide(self._priorities, sum(self._priorities)) if self.favour_hard else None
        for index in rng.choice(len(prompts), self._rehearsed, replace=False, p=chances):
            known = self._solutions[prompts[index]]
            prompt, tokens = _unpacked(prompts[index]), _unpacked(known[rng.integers(len(known))])
            unknown, written = np.zeros(len(tokens)), tokens >= 0
            completion = Completion(
                _marked(tokens, written), unknown, unknown, True, loss_mask=written
            )
            weight = self.weight * normaliser / (self._per_step * completion.length)
            samples.append(TrainingSample(prompt, completion, 1.0, weight, sampled_under=prompt))
        # The samples are spread over the groups, so that every mini-batch gets its share.
        groups = batch.groups or [[]]
        return Batch([[*g, *samples[i :: len(groups)]] for i, g in enumerate(groups)], normaliser)

    def finish_step(self, groups: list[Group]) -> Metrics:
        originals = [group for group in groups if group.kind == "original"]
        solved = trusted = [group for group in originals if group.successes]
        if self.luck_guard:
            self._guesses = self._guesses.after(originals)
            trusted = [group for group in solved if not self._guesses.explain(group)]
        rows = [row for group in trusted for row in self._store(group)]
        self._context.log(LOG, rows)
        self._stored += len(rows)
        if self.favour_hard:
            self._prioritise(originals)
        return {
            "solutions": self._stored,
            "problems": len(self._solutions),
            "rehearsed": self._rehearsed,
            "lucky_groups": len(solved) - len(trusted),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "solutions": self._stored,
            "priorities": self._priorities,
            "guesses": self._guesses.answers,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored, self._priorities = state["solutions"], state.get("priorities", [])
        self._guesses = Guesses(state.get("guesses", []))

    def _store(self, group: Group) -> Iterator[dict[str, Ints]]:
        """Store the group's new solutions, and yield a row of the log for each."""
        for rollout in group.rollouts:
            if rollout.verdict.correct and rollout.finished:
                prompt, tokens = group.prompt_of(rollout), _marked(rollout.tokens, rollout.written)
                if self._remember(prompt, tokens):
                    yield {"prompt": prompt, "tokens": tokens}

    def _prioritise(self, groups: list[Group]) -> None:
        priorities = dict(zip(self._solutions, self._priorities, strict=False))
        for group in groups:
            priority = max(1 - group.successes / len(group), LEAST_PRIORITY)
            priorities |= {_packed(group.prompt_of(each)): priority for each in group.rollouts}
        self._priorities = [priorities[prompt] for prompt in self._solutions]

    def _remember(self, prompt: Ints, tokens: Ints) -> bool:
        """Store the solution if it is new and its prompt has room, and return whether it was."""
        known, solution = self._solutions.setdefault(_packed(prompt), []), _packed(tokens)
        if is_new := len(known) < self.kept and solution not in known:
            known.append(solution)
        return is_new


def _marked(tokens: Ints, written: Any) -> Ints:
    """Turn the ids of the tokens that the policy did not write into their stored form, or back."""
    return np.where(written, tokens, ~tokens)


def _packed(tokens: Ints) -> bytes:
    return np.asarray(tokens, np.int32).tobytes()


def _unpacked(packed: bytes) -> Ints:
    return np.frombuffer(packed, np.int32)
