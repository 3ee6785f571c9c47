"""Step 11: what became of each strategy, and of the problems that were unsolved at first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from outrider.algorithms.psra.repertoire import Strategy
from outrider.types import Ints

MEMORY = 0.9
"""Of the moving averages, for a step with 64 or more probes of an arm. Fewer count for less."""
FULL_STEP = 64
LOST_BELOW, INTERNALISED_FROM = 0.5, 0.25
NONE = -1


class Tracker:
    """Its state is plain lists and dicts, as JSON can hold them."""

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
        pairs = zip(self.guided, self.certificates, strict=True)
        return [min(1.0, now / max(c.footprint_occupancy, 1e-9)) for now, c in pairs]

    def observe(self, by_arm: Sequence[Ints]) -> None:
        """The components of the step's probes."""
        for place, certificate in enumerate(self.certificates):
            _move(self.guided, place, np.isin(by_arm[place + 1], certificate.footprint))
            _move(self.unguided, place, np.isin(by_arm[0], self.members[place]))

    def status(self, place: int) -> str:
        """Internalised once the unguided model has come part of the way that guidance led."""
        then = self.certificates[place].occupancy
        if self.unguided[place] - then["unguided"] >= INTERNALISED_FROM * (
            then["instruction"] - then["unguided"]
        ):
            return "internalised"
        return "lost" if self.steerability[place] < LOST_BELOW else "steerable"

    def strategy_of(self, components: Sequence[int] | Ints) -> int:
        """The one that holds most of them."""
        counts = [np.isin(components, members).sum() for members in self.members]
        return int(np.argmax(counts)) if any(counts) else NONE

    def awaits_solver(self, key: str, solved_unguided: bool) -> bool:
        if key not in self.problems:
            return not solved_unguided
        return bool(record := self.problems[key]) and record["solver"] is None

    def visit(self, key: str, solved_unguided: bool, habit: int, solver: int | None) -> None:
        """`habit` is its unguided probes' strategy, and `solver` a correct rollout's."""
        fresh = {"habit": habit, "solver": None, "visits": 0, "recovered": False}
        if record := self.problems.setdefault(key, {} if solved_unguided else fresh):
            record["visits"] += 1
            record["recovered"] |= solved_unguided
            record["solver"] = solver if record["solver"] is None else record["solver"]

    def recovery(self) -> dict[str, int]:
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


def _move(averages: list[float], place: int, hits: Any) -> None:
    if len(hits):
        rate = (1 - MEMORY) * min(1, len(hits) / FULL_STEP)
        averages[place] += rate * (float(hits.mean()) - averages[place])
