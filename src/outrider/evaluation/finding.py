"""What a comparison means, in plain words."""

from typing import Literal, NamedTuple

from outrider.evaluation.comparison import Comparison
from outrider.evaluation.pass_at_k import doublings

Name = Literal[
    "collapsing", "trade-off", "sharpening", "gaining", "no signal", "too few problems to tell"
]
WIDEST_MARGIN = 0.08
"""An interval that holds 0, and is wider than ± this, is no evidence that pass@k was kept."""
CEILING = 0.97
"""Above this, pass@k has no room to rise."""


class Finding(NamedTuple):
    """A comparison in words: its verdict, what changed, what that means, and the numbers."""

    name: Name
    headline: str
    meaning: str
    evidence: str


def judge(c: Comparison) -> Finding:
    """The finding of a comparison. Its evidence has the interval of each k in its headline."""
    ks = {1, c.top, *c.fell[-1:]}
    if not ks & {*c.rose}:
        ks.update(c.rose[:1])
    # These 95% intervals exclude 0, but not once all the ks and evaluations are allowed for.
    hints = [k for k in doublings(c.top) if abs(c.change(k)) > c.margin[k]]
    hints = [k for k in hints if k not in c.rose + c.fell]
    if not (c.rose or c.fell or ks & {*hints}):
        ks.update(hints[:1])
    shown = sorted(ks)
    name, meaning = _verdict(c)
    if doubtful := [k for k in shown if k in hints]:
        meaning += (
            f" The 95% interval excludes 0 for {_listed(doubtful, 'and')}, which can happen by "
            f"chance when several k or evaluations are compared."
        )
    evidence = "; ".join(describe_change(c, k) for k in shown) + f", on {c.problems:,} problems."
    return Finding(name, _headline(c, shown, doubtful), meaning, evidence)


def describe_change(c: Comparison, k: int) -> str:
    """The change in pass@k, with its 95% interval."""
    interval = f"{100 * c.change(k):+.1f} ± {100 * c.margin[k]:.1f} points"
    return f"pass@{k} went from {c.before[k]:.1%} to {c.after[k]:.1%} ({interval})"


def describe_boundary(c: Comparison) -> str:
    """How many problems became solvable or unsolvable, and how many would by chance."""
    return (
        f"The boundary is the set of problems that at least one sample solves: "
        f"{len(c.entered):,} entered it and {len(c.left):,} left it. Sampling noise alone would "
        f"move {c.entered_by_noise:,.1f} in and {c.left_by_noise:,.1f} out."
    )


def _headline(c: Comparison, ks: list[int], doubtful: list[int]) -> str:
    """The changes that are certain, then the doubtful ones, then the ks that show none."""

    def moved(k: int, up: str, down: str) -> str:
        size = f"{100 * abs(c.change(k)):.1f}".removesuffix(".0")
        return f"pass@{k} {up if c.change(k) > 0 else down} by {size} points"

    certain = [k for k in ks if k in c.rose + c.fell]
    clauses = [moved(k, "rose", "fell") for k in certain]
    clauses += [moved(k, "may have risen", "may have fallen") for k in doubtful]
    rest = [k for k in ks if k not in certain + doubtful]
    if narrow := [k for k in rest if c.margin[k] <= WIDEST_MARGIN]:
        clauses.append(f"no clear change in {_listed(narrow, 'or')}")
    if wide := [k for k in rest if k not in narrow]:
        clauses.append(f"too few problems to tell about {_listed(wide, 'or')}")
    return "; ".join(clauses)


def _listed(ks: list[int], conjunction: str) -> str:
    return f" {conjunction} ".join(f"pass@{k}" for k in ks)


def _tries(k: int) -> str:
    return "at the first try" if k == 1 else f"in {k} tries"


def _verdict(c: Comparison) -> tuple[Name, str]:
    better = f"The model is right more often {_tries(c.rose[0])}" if c.rose else ""
    if c.fell and c.top in c.rose:
        worse = f"The model is right less often {_tries(c.fell[0])}"
        return "trade-off", f"{worse}, and more often {_tries(c.top)}."
    if 1 in c.fell:
        return "collapsing", "The model has become worse, even at the first try."
    if c.fell:
        subject = f"{better}, but" if better else "The model"
        return "collapsing", f"{subject} solves fewer problems {_tries(c.fell[-1])}."
    if c.top == 1:
        return "too few problems to tell", "One sample of each problem measures only pass@1."
    if c.top in c.rose:
        return "gaining", "The model solves problems that it could not solve before."
    if c.margin[c.top] > WIDEST_MARGIN:
        unknown = f"It is not certain whether it solves more or fewer problems {_tries(c.top)}."
        return "too few problems to tell", f"{better or 'No change is certain'}. {unknown}"
    if not c.rose:
        return "no signal", "No change is certain."
    if c.before[c.top] > CEILING:
        return "sharpening", f"{better}. pass@{c.top} had no room to rise on these problems."
    return "sharpening", f"{better}, with no certain gain {_tries(c.top)}."
