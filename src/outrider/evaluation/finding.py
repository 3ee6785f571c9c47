"""What a comparison means, in plain words."""

from typing import Literal, NamedTuple

from outrider.evaluation.comparison import Comparison

Name = Literal[
    "collapsing", "trade-off", "sharpening", "gaining", "no signal", "too few problems to tell"
]
WIDEST_MARGIN = 0.08
"""With a wider interval at the largest k, no change there is no evidence that reach was kept."""
CEILING = 0.97


class Finding(NamedTuple):
    name: Name
    meaning: str
    evidence: str


def judge(c: Comparison) -> Finding:
    shown = sorted({1, c.top, *c.fell[-1:]})
    evidence = "; ".join(describe_change(c, k) for k in shown) + f", on {c.problems:,} problems."
    name, meaning = _reading(c)
    return Finding(name, meaning, evidence)


def describe_change(c: Comparison, k: int) -> str:
    interval = f"{100 * c.change(k):+.1f} ± {100 * c.margin[k]:.1f} points"
    return f"pass@{k} went from {c.before[k]:.1%} to {c.after[k]:.1%} ({interval})"


def describe_boundary(c: Comparison) -> str:
    return (
        f"{len(c.entered):,} problems entered the boundary and {len(c.left):,} left it. Sampling "
        f"noise alone would move {c.entered_by_noise:,.1f} in and {c.left_by_noise:,.1f} out."
    )


def _reading(c: Comparison) -> tuple[Name, str]:
    surer = "It is right more often at the first try" if 1 in c.rose else None
    if c.fell and c.top in c.rose:
        tries = "at the first try" if 1 in c.fell else f"in {c.fell[-1]} tries"
        return "trade-off", f"It is right less often {tries}, and more often in {c.top} tries."
    if 1 in c.fell:
        return "collapsing", "It has become worse, even at the first try."
    if c.fell:
        return "collapsing", f"{surer or 'It is no surer'}, and it can solve fewer problems."
    if c.top == 1:
        return "too few problems to tell", "One sample of each problem says nothing of reach."
    if c.top in c.rose:
        return "gaining", "It can solve problems that it could not solve before."
    if c.margin[c.top] > WIDEST_MARGIN:
        unknown = "its reach may have grown or shrunk"
        return (
            "too few problems to tell",
            f"{surer}, but {unknown}." if surer else f"So far, {unknown}.",
        )
    if not c.rose:
        return "no signal", "Nothing has changed by more than noise."
    if c.before[c.top] > CEILING:
        return "sharpening", "It is surer and has kept its reach, which had no room to grow here."
    return "sharpening", "It is surer of the problems that it could solve, and solves no more."
