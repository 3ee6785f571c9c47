"""Tracking each strategy during training, and the problems that were unsolved at first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from outrider.algorithms.psra.repertoire import Strategy
from outrider.types import Ints

DECAY = 0.9
"""The decay of the moving averages in a step with FULL_STEP probes of an arm. Fewer count less."""
FULL_STEP = 64
LOST_BELOW, INTERNALISED_FROM = 0.5, 0.25
NONE = -1


class Tracker:
    """Follows how often the policy uses each strategy, and which unsolved problems it recovers.

    It updates `state` in place, and keeps only plain lists and dicts there so that JSON can hold
    it.
    """

    def __init__(self, strategies: Sequence[Strategy], state: dict[str, Any]) -> None:
        self.members = [strategy.components for strategy in strategies]
        self.certificates: list[Any] = [strategy.certificate for strategy in strategies]
        self.guided = state.setdefault("guided", [c.footprint_occupancy for c in self.certificates])
        self.unguided = state.setdefault(
            "unguided", [c.occupancy["unguided"] for c in self.certificates]
        )
        self.problems: dict[str, dict[str, Any]] = state.setdefault("problems", {})
        """A problem that was solved unguided at its first visit has an empty record."""

    @property
    def steerability(self) -> list[float]:
        """Each strategy's guided occupancy relative to that at certification, capped at 1."""
        pairs = zip(self.guided, self.certificates, strict=True)
        return [min(1.0, now / max(c.footprint_occupancy, 1e-9)) for now, c in pairs]

    def observe(self, by_arm: Sequence[Ints]) -> None:
        """Update the moving averages from the components of the step's probes, by arm."""
        for index, certificate in enumerate(self.certificates):
            _update_average(self.guided, index, np.isin(by_arm[index + 1], certificate.footprint))
            _update_average(self.unguided, index, np.isin(by_arm[0], self.members[index]))

    def status(self, index: int) -> str:
        """Return whether a strategy is `internalised`, `lost` or `steerable`.

        It is internalised once its unguided occupancy has gained INTERNALISED_FROM of what the
        instruction added at certification.
        """
        then = self.certificates[index].occupancy
        lift = then["instruction"] - then["unguided"]
        if self.unguided[index] - then["unguided"] >= INTERNALISED_FROM * lift:
            return "internalised"
        return "lost" if self.steerability[index] < LOST_BELOW else "steerable"

    def strategy_of(self, components: Sequence[int] | Ints) -> int:
        """Return the index of the strategy that holds most of these components, or NONE."""
        counts = [np.isin(components, members).sum() for members in self.members]
        return int(np.argmax(counts)) if any(counts) else NONE

    def awaits_solver(self, key: str, solved_unguided: bool) -> bool:
        """Whether the problem began unsolved, and no correct rollout's strategy is recorded yet."""
        if key not in self.problems:
            return not solved_unguided
        return bool(record := self.problems[key]) and record["solver"] is None

    def visit(self, key: str, solved_unguided: bool, habit: int, solver: int | None) -> None:
        """Record that a step has sampled a problem.

        `habit` is the strategy of its unguided probes, and `solver` that of a correct rollout.
        """
        fresh = {"habit": habit, "solver": None, "visits": 0, "recovered": False}
        if record := self.problems.setdefault(key, {} if solved_unguided else fresh):
            record["visits"] += 1
            record["recovered"] |= solved_unguided
            record["solver"] = solver if record["solver"] is None else record["solver"]

    def recovery(self) -> dict[str, int]:
        """Count the revisited problems that began unsolved, and those since solved unguided."""
        again = [record for record in self.problems.values() if record.get("visits", 0) > 1]
        recovered = [record for record in again if record["recovered"]]
        switched = sum(
            record["solver"] not in (None, NONE, record["habit"]) for record in recovered
        )
        return {
            "unsolved": len(again),
            "recovered": len(recovered),
            "recovered_by_switching": switched,
        }


def _update_average(averages: list[float], index: int, hits: Any) -> None:
    if len(hits):
        rate = (1 - DECAY) * min(1, len(hits) / FULL_STEP)
        averages[index] += rate * (float(hits.mean()) - averages[index])
