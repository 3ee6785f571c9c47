"""What a method is made of. A part's fields are its settings, and it overrides what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from outrider.config import Settings
from outrider.rollouts.stage import Rollouts
from outrider.types import Floats, Group, Problem


@dataclass(frozen=True)
class Step:
    """What exploration has to work with."""

    problems: list[Problem]
    rollouts: Rollouts
    group_size: int
    progress: float
    """0 at the run's first step and 1 at its last."""
    more_problems: Callable[[int], list[Problem]]


class Part(Settings):
    defaults: ClassVar[dict[str, Any]] = {}
    """Settings of the run that this part prefers. The user's own win."""

    def check(self, group_size: int) -> None:
        """Raise InputError if the part cannot work with the run's settings."""

    def explore(self, step: Step) -> list[Group]:
        """Sample, and return the groups to train on. At most one part of a method does this."""
        raise NotImplementedError

    def advantages(self, group: Group) -> Floats:
        """One per rollout. At most one part of a method does this."""
        raise NotImplementedError

    def estimator(self) -> "Part | None":
        """The part that gives the advantages when the method names none."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Whatever must survive a resume, as JSON can hold it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @classmethod
    def does(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Part, hook)
