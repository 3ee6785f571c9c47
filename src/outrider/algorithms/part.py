"""`Part`, the base class of every method, and the types that its hooks work with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import ConfigDict

from outrider.algorithms.context import MethodContext
from outrider.config.commands import Command
from outrider.config.fields import Settings
from outrider.config.training import LossConfig, TrainConfig
from outrider.evaluation.history import Trend
from outrider.report.methods import Panels, ReportTable
from outrider.rollouts.step import Rollouts
from outrider.types import Batch, Floats, Group, Metrics, Problem
from outrider.user_code.hooks import refuse_misspelt_hooks

if TYPE_CHECKING:
    from torch import Tensor

Solve = Callable[[list[Problem]], list[Group]]


@dataclass(frozen=True)
class Step:
    """A training step, as `Part.explore` and `Part.extend` see it."""

    problems: list[Problem]
    """The problems that were drawn for the step."""
    rollouts: Rollouts
    """Samples and grades: `step.rollouts.sample([Request(problem, 8), ...])`."""
    group_size: int
    progress: float
    """0 at the run's first step and 1 at its last."""
    more_problems: Callable[[int], list[Problem]]
    """Draws the given number of further problems from the training set."""


class Tokens(NamedTuple):
    """Some of a micro-batch's tokens, as `Part.loss` sees them, with one entry for each."""

    logprobs: "Tensor"
    """The log-probs under the current weights, with a gradient."""
    old_logprobs: "Tensor"
    """The log-probs under the weights that sampled the step's rollouts."""
    advantages: "Tensor"
    sequence_log_ratios: "Callable[[], Tensor]"
    """Gives the mean of `logprobs − old_logprobs` over each token's sequence, without gradient."""


class Part(Settings):
    """One part of a method. Its fields are its settings, and it overrides the hooks that it needs.

    The hooks run in the order in which they stand here. State belongs in attributes whose names
    begin with an underscore.

        class RareWins(Part):
            power: float = 1.0

            def shape(self, group, advantages):
                return advantages * (len(group) / max(group.successes, 1)) ** self.power
    """

    model_config = ConfigDict(frozen=False)  # `prepare` fills in settings that depend on the run's

    defaults: ClassVar[dict[str, Any]] = {}
    """Settings of the run that this part prefers. The user's own win."""
    needs_verdicts: ClassVar[bool] = False
    """Whether it must know which rollouts are correct. If the rewards do not say, the run stops."""
    drops_unmixed: ClassVar[bool] = False
    """Whether all-correct and all-wrong groups leave the batch and the loss normaliser."""
    trains_unmixed: ClassVar[bool] = False
    """Whether such groups stay if they have a non-zero advantage, despite `drops_unmixed`."""
    loss_needs_advantage: ClassVar[bool] = False
    """Whether `loss` is 0 wherever the advantage is, so the learner may skip those rollouts."""
    needs_base: ClassVar[bool] = False
    """Whether it embeds text with the base model, for which memory must then be set aside."""
    refuses: ClassVar[dict[str, str]] = {}
    """The domains of problems that it cannot work on, each with the reason. `multi-turn` stands
    for all problems of a run with tools or an environment."""
    helps_with: ClassVar[tuple[str, ...]] = ()
    """The symptoms for which warnings and the report suggest this part."""
    panels: ClassVar[Panels] = {}
    """Its charts in the report."""
    commands: ClassVar[dict[str, Command]] = {}
    """The CLI commands that it adds."""

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        refuse_misspelt_hooks(cls, Part)

    def prepare(self, config: TrainConfig) -> None:
        """Read the run's settings, and raise InputError if they do not suit this part."""

    def most_rollouts(self, group_size: int) -> float:
        """Return the most rollouts that one problem of a step can lead to, for --dry-run."""
        return group_size

    def start(self, context: MethodContext) -> None:
        """Receive the method context. Called once the model is loaded, also on a resume."""

    def explore(self, step: Step) -> list[Group]:
        """Sample, and return the groups to train on. At most one part of a method does this."""
        raise NotImplementedError

    def extend(self, step: Step, groups: list[Group], solve: Solve) -> list[Group]:
        """Return further groups to train on. `solve` explores problems as the step's own were."""
        raise NotImplementedError

    def rewards(self, group: Group) -> Floats:
        """Return the rewards that advantages are computed from. Verdicts stay as they are."""
        return group.rewards

    def advantages(self, group: Group) -> Floats:
        """Return an advantage for each rollout. At most one part of a method does this."""
        raise NotImplementedError

    def estimator(self) -> "Part | None":
        """Return the part that gives the advantages when the method names none."""
        return None

    def shape(self, group: Group, advantages: Floats) -> Floats:
        """Return the group's advantages, changed as this part sees fit."""
        return advantages

    def weigh(self, groups: list[Group]) -> Floats:
        """Return a factor on each group's loss. A group at 0 still counts in the normaliser."""
        raise NotImplementedError

    def revise(self, batch: Batch) -> Batch:
        """Return the batch to learn from, perhaps with per-token advantages, masks or additions."""
        return batch

    def finish_step(self, groups: list[Group]) -> Metrics:
        """Update any state from the step's groups, and return metrics to log as PART/NAME."""
        return {}

    def warning(self) -> str | None:
        """Return a warning for the user, or None. It is asked after each step, and shown once."""
        return None

    def loss(
        self, tokens: Tokens, config: LossConfig
    ) -> "Tensor | tuple[Tensor, dict[str, Tensor]]":
        """Return a loss for each token, in place of PPO's. At most one part of a method does this.

        It may also return a dict of per-token metrics, whose means are logged as loss/NAME.
        """
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return whatever must survive a resume, in types that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    @classmethod
    def tables(
        cls, folder: Path, metrics: list[Metrics], trends: dict[str, Trend]
    ) -> list[ReportTable]:
        """Return a built-in part's tables for the report of the run in `folder`."""
        return []

    @classmethod
    def does(cls, hook: str) -> bool:
        """Whether this part overrides the hook."""
        return getattr(cls, hook) is not getattr(Part, hook)
