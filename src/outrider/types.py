"""The types that sampling, grading, methods and the learner share. None depends on torch."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.errors import NoVerdicts

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Messages = list[dict[str, Any]]
Metrics = dict[str, Any]
Markers = tuple[str, str]
"""The texts that open and close a block of reasoning."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A tokenised prompt, with what is needed to grade responses to it."""

    prompt: str | Messages
    """The prompt as the user gave it, before any instruction or chat template is applied."""
    answer: str | None
    tokens: Ints
    """The token ids of the full prompt, which the model reads."""
    columns: dict[str, Any] = field(default_factory=dict)
    opens_thinking: bool = False
    """The prompt leaves a block of reasoning open, so a response begins inside it."""
    domain: str = "math"
    """The built-in verifier that grades it, or "own" where only the user's functions do."""
    checks: Any = None
    """What that verifier needs beside the answer: options, tests, or all accepted answers."""
    kind: str = "original"
    """`original` for the user's problems. A method chooses the label of those that it adds."""
    graded: bool = True
    """False if the reward functions skip its responses, because the method rewards them itself."""
    thinking_markers: tuple[Markers, ...] = ()
    """The markers of the block that the prompt leaves open, if any, and then the model's own."""

    @property
    def accepted(self) -> tuple[str, ...]:
        """All the answers that count as correct, in domains that compare answers."""
        return self.checks or (self.answer or "",)


def with_opening(prompt: str | Messages, opening: str) -> str | Messages:
    """Return the prompt with what an environment's `reset` returned after its last message."""
    if isinstance(prompt, str):
        return prompt + opening
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + opening}]


def is_binary(rewards: Set[float]) -> bool:
    """Whether the rewards are only 0 and 1, or only −1 and 1."""
    return rewards <= {0, 1} or rewards <= {-1, 1}


class Request(NamedTuple):
    """A method's request for a number of rollouts of one problem."""

    problem: Problem
    rollouts: int


@dataclass(eq=False)
class Episode:
    """What happened in a rollout that had tools or an environment."""

    prompt: Ints
    """The tokens before the first reply: the problem's, with the `opening` if there is one."""
    opening: str = ""
    """What the environment's `reset` added to the problem's last message."""
    messages: Messages = field(default_factory=list)
    """The model's replies and the answers to them, as chat messages. The last is a reply."""
    calls: int = 0
    """The number of tool calls, and of replies that the environment's `on_reply` answered."""
    failures: int = 0
    """The number of those calls that were malformed, raised an error or ran out of time."""
    ending: Literal["reply", "environment", "turns", "tokens", "observations"] = "reply"
    """What ended it: a reply that got no answer, the environment, or one of the three limits."""
    reward: Any = None
    """What the environment's `get_reward` returned, by the name of the environment's class."""
    environment: Any = None
    """The environment's instance, until the episode has been graded."""
    on_graded: Callable[[], None] | None = None

    @property
    def turns(self) -> int:
        """The number of the model's replies."""
        return sum(message["role"] == "assistant" for message in self.messages)

    def graded(self) -> None:
        """Give the environment back, for another episode to use."""
        if self.on_graded:
            self.on_graded()
        self.environment = self.on_graded = None


@dataclass(frozen=True, eq=False)
class Completion:
    """A sampler's output. The arrays have one entry per response token, the end token included."""

    tokens: Ints
    logprobs: Floats
    entropies: Floats
    finished: bool
    """False if the response was truncated at the length limit."""
    loss_mask: NDArray[np.bool_] | None = field(default=None, kw_only=True)
    """True for the tokens that the policy wrote, and False for others, such as a tool's result.
    None means that it wrote them all."""
    episode: Episode | None = field(default=None, kw_only=True)
    """The turns that the tokens make up, in a run with tools or an environment."""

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
    """Whether a response is correct. This is separate from its reward, which may be any number."""

    outcome: Literal["correct", "wrong", "no_answer", "timed_out", "unscored", "unknown"]
    """`unscored` if the reward that decides correctness did not apply to this response, and
    `unknown` if the run has no such reward."""
    error_class: str | None = None

    @property
    def correct(self) -> bool:
        """Whether the outcome is `correct`. Raises NoVerdicts if it is `unknown`."""
        if self.outcome == "unknown":
            raise NoVerdicts(
                "The method or a callback asks which responses are correct, and the rewards do "
                "not say. Name the reward that does with --verdict-from, and its lowest correct "
                "value with --verdict-threshold."
            )
        return self.outcome == "correct"


@dataclass(frozen=True, eq=False)
class Rollout(Completion):
    """A completion with its decoded text, its reward and its verdict."""

    text: str
    """The response without its end token. Of an episode, this is the model's last reply."""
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
        """Add rollouts and return the group. Those without a finite reward go to `unscored`."""
        # New lists, so that copies of the group stay as they were.
        self.rollouts = self.rollouts + [r for r in rollouts if math.isfinite(r.reward)]
        self.unscored = self.unscored + [r for r in rollouts if not math.isfinite(r.reward)]
        return self

    def prompt_of(self, rollout: Rollout) -> Ints:
        """Return the tokens before a rollout: the problem's, unless an environment added some."""
        return rollout.episode.prompt if rollout.episode else self.problem.tokens

    def forget_verdicts(self) -> None:
        """Set every outcome to `unknown`, for a run whose rewards do not say what is correct."""

        def as_unknown(rollouts: list[Rollout]) -> list[Rollout]:
            return [replace(r, verdict=Verdict("unknown", r.verdict.error_class)) for r in rollouts]

        self.rollouts, self.unscored = as_unknown(self.rollouts), as_unknown(self.unscored)

    @property
    def has_verdicts(self) -> bool:
        """Whether it is known which rollouts are correct.

        If not, `correct`, `successes`, `error_classes` and `mixed` raise NoVerdicts.
        """
        return all(rollout.verdict.outcome != "unknown" for rollout in self.rollouts)

    @property
    def kind(self) -> str:
        """The problem's kind: `original`, or the label that a method gave it."""
        return self.problem.kind

    @property
    def rewards(self) -> Floats:
        """The reward of each rollout."""
        return np.array([rollout.reward for rollout in self.rollouts])

    @property
    def correct(self) -> NDArray[np.bool_]:
        """Whether each rollout is correct."""
        return np.array([rollout.verdict.correct for rollout in self.rollouts], dtype=bool)

    @property
    def successes(self) -> int:
        """The number of correct rollouts."""
        return sum(rollout.verdict.correct for rollout in self.rollouts)

    @property
    def error_classes(self) -> list[str | None]:
        """The error class of each wrong rollout, or an empty list if the verifier named none."""
        classes = [r.verdict.error_class for r in self.rollouts if not r.verdict.correct]
        return classes if any(each is not None for each in classes) else []

    @property
    def mixed(self) -> bool:
        """Whether the group has both correct and wrong rollouts."""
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
    """If given, these replace the old policy's log-probs under `prompt` in the importance ratio."""


@dataclass(frozen=True)
class Batch:
    """The training samples of one step, by group.

    The loss is the weighted sum over all tokens of all samples, divided by the loss normaliser
    `divisor`.
    """

    groups: list[list[TrainingSample]]
    divisor: float
    minibatches: int | None = None  # if a method sets it, it replaces --minibatches in this step


def surprisals(error_classes: Sequence[Hashable]) -> Floats:
    """Return −ln(the share of its class) for each error. The mean is the classes' entropy."""
    sizes = Counter(error_classes)
    return np.log([len(error_classes) / sizes[each] for each in error_classes])
