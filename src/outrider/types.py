"""What the stages hand to each other. Nothing here knows of torch."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.errors import NoVerdicts

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Messages = list[dict[str, Any]]
Metrics = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Problem:
    prompt: str | Messages
    """As the user gave it, before any instruction or chat template."""
    answer: str | None
    tokens: Ints
    """What the model reads."""
    columns: dict[str, Any] = field(default_factory=dict)
    opens_thinking: bool = False
    """The prompt ends in `<think>`, so a response begins inside the think block."""
    domain: str = "math"
    """The built-in verifier that grades it, or "own" where only the user's functions do."""
    checks: Any = None
    """What that verifier needs beside the answer: options, tests, or all accepted answers."""
    kind: str = "original"
    """`original` for the user's problems. A method labels those that it poses as it likes."""
    graded: bool = True
    """False for a request whose responses the method rewards itself."""

    @property
    def accepted(self) -> tuple[str, ...]:
        return self.checks or (self.answer or "",)


def is_binary(rewards: Set[float]) -> bool:
    """Whether the rewards are only 0 and 1, or only −1 and 1."""
    return rewards <= {0, 1} or rewards <= {-1, 1}


class Request(NamedTuple):
    problem: Problem
    rollouts: int


@dataclass(frozen=True, eq=False)
class Completion:
    """A sampler's output. The arrays have one entry per response token, the end token included."""

    tokens: Ints
    logprobs: Floats
    entropies: Floats
    finished: bool
    """False when the length limit cut it off."""
    loss_mask: NDArray[np.bool_] | None = field(default=None, kw_only=True)
    """True for the tokens that the policy wrote, and False for others, such as a tool's result.
    None means that it wrote them all."""

    @property
    def written(self) -> NDArray[np.bool_]:
        """The loss mask, as an array also where it is None."""
        return np.ones(len(self.tokens), bool) if self.loss_mask is None else self.loss_mask

    @property
    def length(self) -> int:
        """The number of tokens that the policy wrote. Only these are trained on and counted."""
        return len(self.tokens) if self.loss_mask is None else int(self.loss_mask.sum())


@dataclass(frozen=True)
class Verdict:
    """Whether a response is correct. Its reward, which may be any number, is another matter."""

    outcome: Literal["correct", "wrong", "no_answer", "timed_out", "unscored", "unknown"]
    """`unscored` where the reward that gives verdicts did not apply, and `unknown` if none does."""
    error_class: str | None = None

    @property
    def correct(self) -> bool:
        if self.outcome == "unknown":
            raise NoVerdicts(
                "The method or a callback asks which responses are correct, and the rewards do "
                "not say. Name the reward that does with --verdict-from, and its lowest correct "
                "value with --verdict-threshold."
            )
        return self.outcome == "correct"


@dataclass(frozen=True, eq=False)
class Rollout(Completion):
    text: str
    reward: float
    verdict: Verdict
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the reward functions reported."""


@dataclass(eq=False)
class Group:
    """One prompt and any number of rollouts."""

    problem: Problem
    rollouts: list[Rollout]
    unscored: list[Rollout] = field(default_factory=list)
    """Rollouts whose reward was None, NaN or infinite. They are counted and never trained on."""

    def __len__(self) -> int:
        return len(self.rollouts)

    def extend(self, rollouts: list[Rollout]) -> "Group":
        # New lists, so that copies of the group stay as they were.
        self.rollouts = self.rollouts + [r for r in rollouts if math.isfinite(r.reward)]
        self.unscored = self.unscored + [r for r in rollouts if not math.isfinite(r.reward)]
        return self

    def forget_verdicts(self) -> None:
        def unjudged(rollouts: list[Rollout]) -> list[Rollout]:
            return [replace(r, verdict=Verdict("unknown", r.verdict.error_class)) for r in rollouts]

        self.rollouts, self.unscored = unjudged(self.rollouts), unjudged(self.unscored)

    @property
    def has_verdicts(self) -> bool:
        """Without them `correct`, `successes`, `error_classes` and `mixed` raise an error."""
        return all(rollout.verdict.outcome != "unknown" for rollout in self.rollouts)

    @property
    def kind(self) -> str:
        return self.problem.kind

    @property
    def rewards(self) -> Floats:
        return np.array([rollout.reward for rollout in self.rollouts])

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.array([rollout.verdict.correct for rollout in self.rollouts], dtype=bool)

    @property
    def successes(self) -> int:
        return sum(rollout.verdict.correct for rollout in self.rollouts)

    @property
    def error_classes(self) -> list[str | None]:
        """Of the wrong rollouts; empty if the verifier named none."""
        classes = [r.verdict.error_class for r in self.rollouts if not r.verdict.correct]
        return classes if any(each is not None for each in classes) else []

    @property
    def mixed(self) -> bool:
        return 0 < self.successes < len(self)


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """A sequence to learn from. `advantage` and `weight` are scalars or one value per token."""

    prompt: Ints
    completion: Completion
    advantage: float | Floats
    weight: float | Floats = 1.0
    """A factor on every term of the loss. The completion's loss mask applies on top of it."""
    sampled_under: Ints | None = None
    """The prompt that it was sampled under, if it is trained under another or in a later step."""
    old_logprobs: Floats | None = None
    """The ratio's denominator, in place of the old policy's log-probs under `prompt`."""


@dataclass(frozen=True)
class Batch:
    """The loss is the weighted sum over all tokens of all groups' examples, over `divisor`."""

    groups: list[list[TrainingSample]]
    divisor: float


def surprisals(error_classes: Sequence[Hashable]) -> Floats:
    """−ln(the share of its class) for each error. Their mean is the entropy of the classes."""
    sizes = Counter(error_classes)
    return np.log([len(error_classes) / sizes[each] for each in error_classes])
