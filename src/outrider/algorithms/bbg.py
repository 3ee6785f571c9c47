"""BBG: Bayesian Boundary Gating.

From "Understanding Diversity Collapse in RLVR via the Lens of Overtraining". An update on a problem
that k tries already solve only sharpens the policy, so each problem is weighted by how much its
pass@k can still gain.
"""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PrivateAttr

from outrider import fingerprints
from outrider.algorithms.estimators import BY_TOKEN, WReinforce
from outrider.algorithms.part import Part
from outrider.config.fields import Count, Share
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.evaluation.history import Trend
from outrider.functional.allocation import BBG_POSITIVE, gate_weights
from outrider.report.methods import Panels, ReportTable
from outrider.types import Floats, Group, Metrics


class Bbg(Part):
    """BBG: train only on the problems whose pass@k can still rise."""

    k: Count = 16
    """The k of the pass@k to protect."""
    threshold: Share = 0.01
    """A problem gets a weight of 0 if its utility, the expected slope of its pass@k, is below this
    share of the sum over all numbers of successes."""
    positive: NonNegativeFloat = BBG_POSITIVE
    """A correct rollout's advantage in the W-REINFORCE base, if no estimator is named."""

    defaults: ClassVar[dict[str, Any]] = BY_TOKEN
    needs_verdicts: ClassVar[bool] = True
    trains_unmixed: ClassVar[bool] = True
    panels: ClassVar[Panels] = {
        "BBG: gated problems": ("groups", {"gated_groups": "gated"}),
        "BBG: training problems that ever entered the boundary": (
            "problems",
            {"bbg/began_outside": "all wrong when first drawn", "bbg/ever_entered": "solved since"},
        ),
    }

    _group_size: int = 0
    _began_inside: set[str] = PrivateAttr(default_factory=set)
    _began_outside: set[str] = PrivateAttr(default_factory=set)
    """The fingerprints of the training problems whose first group had a success, and had none."""
    _entered: set[str] = PrivateAttr(default_factory=set)
    """Those that began outside the boundary, and have had a success since."""

    def prepare(self, config: TrainConfig) -> None:
        if config.uses("dapo"):
            raise InputError(
                "dapo and bbg do not combine: dapo discards the all-wrong groups that bbg trains."
            )
        if not gate_weights([0], [config.group_size], self.k, self.threshold).any():
            raise InputError(f"--bbg.threshold {self.threshold} would gate every problem.")
        self._group_size = config.group_size

    def estimator(self) -> Part:
        return WReinforce(positive=self.positive)

    def weigh(self, groups: list[Group]) -> Floats:
        sizes = [len(group) for group in groups]
        weights = gate_weights([g.successes for g in groups], sizes, self.k, self.threshold)
        # Extra rollouts sharpen the posterior. They must not also multiply a group's weight.
        return weights * np.minimum(1, self._group_size / np.array(sizes))

    def finish_step(self, groups: list[Group]) -> Metrics:
        """Count the problems that were all wrong when first drawn, and those solved since."""
        solved: dict[str, bool] = {}
        for group in groups:
            if group.kind == "original":
                # A problem that is drawn twice in a step meets the same policy both times.
                key = fingerprints.of_data(group.problem.tokens)
                solved[key] = solved.get(key, False) or group.successes > 0
        for key, inside in solved.items():
            if key in self._began_outside:
                if inside:
                    self._entered.add(key)
            elif key not in self._began_inside:
                (self._began_inside if inside else self._began_outside).add(key)
        return {"began_outside": len(self._began_outside), "ever_entered": len(self._entered)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "began_inside": sorted(self._began_inside),
            "began_outside": sorted(self._began_outside),
            "entered": sorted(self._entered),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Format version 1 stored none of these, so such a run counts from its resume.
        self._began_inside = set(state.get("began_inside", ()))
        self._began_outside = set(state.get("began_outside", ()))
        self._entered = set(state.get("entered", ()))

    @classmethod
    def tables(
        cls, folder: Path, metrics: list[Metrics], trends: dict[str, Trend]
    ) -> list[ReportTable]:
        rows = []
        for name, trend in trends.items():
            entered = {key for each in trend.comparisons for key in each.entered}
            left = {key for each in trend.comparisons for key in each.left}
            last = trend.comparisons[-1]
            counts = map(len, (trend.later, entered, last.entered, left, last.left))
            rows.append([name, *(f"{count:,}" for count in counts)])
        headings = ["Set", "Evaluations after the first", "Ever entered", "Of those, in at the end"]
        headings += ["Ever left", "Of those, out at the end"]
        title = "BBG: held-out problems that ever entered or left the boundary, chance included"
        return [ReportTable(title, headings, rows)]
