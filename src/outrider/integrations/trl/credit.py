"""From the completions that TRL has scored to the advantages of an Outrider method."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outrider.algorithms.method import Method
from outrider.functional import answer_class
from outrider.integrations.trl.scoring import Grader, Scored
from outrider.types import Group, Metrics, Problem, Rollout, Verdict


@dataclass
class Credit:
    """Runs a method's parts on TRL's groups. Every process runs it on all of them."""

    method: Method
    grader: Grader
    has_error_classes: bool = False
    """Whether a reward function has ever given an error class. Until then final answers serve."""
    lacks_answers: bool = False
    """Whether most wrong completions of the last batch had no final answer to be classed by."""

    def assign(self, scored: list[Scored], size: int) -> tuple[list[float], Metrics]:
        """Return each completion's advantage times its group's weight, and the method's metrics.

        Each `size` consecutive completions are a group. One without a reward gets 0.
        """
        rollouts = self._rollouts(scored)
        groups = [
            Group(_problem(scored[start]), []).extend(rollouts[start : start + size])
            for start in range(0, len(scored), size)
        ]
        batch, metrics = self.method.credit([group for group in groups if group.rollouts])
        found = {s.completion: float(s.advantage * s.weight) for each in batch.groups for s in each}
        return [found.get(rollout, 0.0) for rollout in rollouts], metrics

    def warnings(self) -> Iterator[str]:
        """Yield the warnings that hold after the last batch."""
        yield from filter(None, (part.warning() for part in self.method.parts.values()))
        if self.lacks_answers:
            yield (
                "edas compares errors by their final answers, and most wrong completions have "
                "none, so they count as one error. Unless this is a math task, call "
                'log_extra("error_class", classes) in a reward function.'
            )
        if "graded-maxrl" in self.method.parts and not self.grader.has_verdicts:
            yield (
                "The rewards do not say which completions are correct, so graded-maxrl cannot "
                "favour hard problems. Give verdict_from and verdict_threshold."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs, in types that JSON can hold."""
        return {
            "parts": self.method.state_dict(),
            "grading": self.grader.conditions,
            "verdicts": self.grader.rule.state_dict(),
            "has_error_classes": self.has_error_classes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. What was seen of other rewards is left out."""
        self.method.load_state_dict(state["parts"])
        if state["grading"] == self.grader.conditions:
            self.grader.rule.load_state_dict(state["verdicts"])
            self.has_error_classes = state["has_error_classes"]

    def _rollouts(self, scored: list[Scored]) -> list[Rollout]:
        grades = self.grader.grade(scored)
        verdicts = [grade.verdict for grade in grades]
        self.has_error_classes |= any(each.error_class is not None for each in scored)
        if not self.grader.has_verdicts:
            verdicts = [Verdict("unknown", each.error_class) for each in scored]
        elif "edas" in self.method.parts and not self.has_error_classes:
            verdicts = list(map(_classed_by_answer, scored, verdicts))
            errors = [verdict.error_class for verdict in verdicts if not verdict.correct]
            self.lacks_answers = 2 * errors.count(answer_class("")) > len(errors)
        return [
            Rollout(**vars(each.completion), text=each.text, reward=grade.reward, verdict=verdict)
            for each, grade, verdict in zip(scored, grades, verdicts, strict=True)
        ]


def _classed_by_answer(scored: Scored, verdict: Verdict) -> Verdict:
    if verdict.correct:
        return verdict
    return replace(verdict, error_class=answer_class(scored.text, scored.completion.finished))


def _problem(scored: Scored) -> Problem:
    """Return the completion's problem. Its prompt's bytes stand in for its tokens."""
    tokens = np.frombuffer(json.dumps(scored.prompt).encode(), np.uint8)
    return Problem(scored.prompt, None, tokens, domain="own")
