"""Changes to one group's advantages or rewards: EDAS, and DAPO's length penalty."""

import math
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from outrider.errors import InputError
from outrider.functional.arrays import numbers, verdicts
from outrider.rewards.final_answer import final_answer
from outrider.rewards.notation import canonical
from outrider.types import Floats, surprisals

Branch = Literal["few_errors", "same_error", "diverse_errors"]


def answer_class(response: str, finished: bool = True) -> str:
    """Return the error class of a wrong response to a math problem: its canonical final answer."""
    answer = final_answer(response, finished)
    return "no answer" if answer is None else canonical(answer)


def edas_branch(errors: Sequence[Hashable]) -> Branch:
    """Return the case of EDAS for a group whose wrong rollouts have these error classes."""
    if len(errors) <= 1:
        return "few_errors"
    return "same_error" if len(set(errors)) == 1 else "diverse_errors"


def shape_advantages(
    advantages: ArrayLike,
    correct: ArrayLike,
    error_classes: Sequence[Hashable],
    alpha: float = 0.4,
    beta: float = 0.2,
    kappa: float = 2.0,
) -> Floats:
    """Return one group's advantages after EDAS. Correct rollouts' error classes are ignored."""
    shaped = numbers(advantages, "advantages").copy()
    if len(error_classes) != len(shaped):
        raise InputError(
            f"`error_classes` has {len(error_classes)} values, for a group of {len(shaped)}."
        )
    wrong = np.flatnonzero(~verdicts(correct, len(shaped)))
    errors = [error_classes[i] for i in wrong.tolist()]
    if (branch := edas_branch(errors)) == "few_errors":
        return shaped
    scale = np.abs(shaped[wrong]).mean()
    if branch == "diverse_errors":
        surprisal = surprisals(errors)
        delta = alpha * scale * (surprisal - surprisal.mean()) / math.log(len(wrong))
    else:
        delta = np.full(len(wrong), -beta * scale)
    limit = np.abs(shaped[wrong]) / kappa
    shaped[wrong] += delta.clip(-limit, limit)
    return shaped


def length_penalty(lengths: ArrayLike, limit: int, zone: float = 0.2) -> Floats:
    """Return what DAPO subtracts from each reward: up to 1, over the last `zone` of the limit."""
    room = limit - numbers(lengths, "lengths")
    return np.maximum(0, 1 - room / (zone * limit)) if zone else np.zeros(len(room))
