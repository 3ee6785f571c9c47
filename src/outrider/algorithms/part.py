"""What a method is made of. A part's fields are its settings, and it overrides what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from outrider.config import LossConfig, Settings, TrainConfig
from outrider.rollouts.step import Rollouts
from outrider.types import Batch, Floats, Group, Metrics, Problem

if TYPE_CHECKING:
    from torch import Tensor

    from outrider.algorithms.context import MethodContext

Solve = Callable[[list[Problem]], list[Group]]
Panels = dict[str, tuple[str, dict[str, str]]]


@dataclass(frozen=True)
class Step:
    """What exploration has to work with."""

    problems: list[Problem]
    rollouts: Rollouts
    group_size: int
    progress: float
    """0 at the run's first step and 1 at its last."""
    more_problems: Callable[[int], list[Problem]]


class Tokens(NamedTuple):
    """What a loss has to work with: one entry per token, for some of a micro-batch's tokens."""

    logprobs: "Tensor"
    old_logprobs: "Tensor"
    """Under the weights that sampled the step."""
    advantages: "Tensor"
    sequence_log_ratios: "Callable[[], Tensor]"
    """The mean of `logprobs − old_logprobs` over each token's sequence, without gradient."""


class Part(Settings):
    """The hooks run in the order in which they stand here."""

    defaults: ClassVar[dict[str, Any]] = {}
    """Settings of the run that this part prefers. The user's own win."""
    needs_verdicts: ClassVar[bool] = False
    """It asks which rollouts are correct, so a run stops once the rewards prove not to say."""
    drops_unmixed: ClassVar[bool] = False
    """Groups that are all right or all wrong leave the batch and its divisor."""
    trains_unmixed: ClassVar[bool] = False
    """Such groups stay after all, if they have any advantage."""
    loss_needs_advantage: ClassVar[bool] = False
    """`loss` is 0 wherever the advantage is, so the learner may skip those rollouts."""
    needs_base: ClassVar[bool] = False
    """It embeds with the frozen base, which takes memory."""
    refuses: ClassVar[dict[str, str]] = {}
    """The domains of problems that it cannot work on, and why."""
    panels: ClassVar[Panels] = {}
    """For the report: by title, the y axis and a name for each metric that it draws."""

    def prepare(self, config: TrainConfig) -> None:
        """See the run's settings, and raise InputError if they do not suit."""

    def most_rollouts(self, group_size: int) -> float:
        """For --dry-run: how many a problem of the step can lead to."""
        return group_size

    def start(self, context: "MethodContext") -> None:
        """Once the model is loaded, and again on a resume: the means to pose new problems."""

    def explore(self, step: Step) -> list[Group]:
        """Sample, and return the groups to train on. At most one part of a method does this."""
        raise NotImplementedError

    def extend(self, step: Step, groups: list[Group], solve: Solve) -> list[Group]:
        """Further groups to train on. `solve` explores problems as the step's own were."""
        raise NotImplementedError

    def rewards(self, group: Group) -> Floats:
        """The rewards that advantages are computed from. Verdicts stay as they are."""
        return group.rewards

    def advantages(self, group: Group) -> Floats:
        """One per rollout. At most one part of a method does this."""
        raise NotImplementedError

    def estimator(self) -> "Part | None":
        """The part that gives the advantages when the method names none."""
        return None

    def shape(self, group: Group, advantages: Floats) -> Floats:
        return advantages

    def weigh(self, groups: list[Group]) -> Floats:
        """A factor on each group's loss. At 0 a group costs nothing, and stays in the divisor."""
        raise NotImplementedError

    def revise(self, batch: Batch) -> Batch:
        """The last word before learning: per-token advantages, masks, another divisor."""
        return batch

    def finish_step(self, groups: list[Group]) -> Metrics:
        """Update any state from the step's groups, and return what to log."""
        return {}

    def warning(self) -> str | None:
        """Asked after each step. The same text is shown once."""
        return None

    def loss(self, tokens: Tokens, config: LossConfig) -> "Tensor":
        """One per token, in place of PPO's. At most one part of a method does this."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Whatever must survive a resume, as JSON can hold it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @classmethod
    def does(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Part, hook)
