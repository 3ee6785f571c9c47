"""Paired comparison of two evaluations, problem by problem."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from outrider.evaluation.counts import ProblemCounts
from outrider.evaluation.intervals import paired_margin
from outrider.evaluation.pass_at_k import doublings
from outrider.types import Floats, Ints


@dataclass(frozen=True)
class Comparison:
    """The change in pass@k between two evaluations, on the problems that they share."""

    problems: int
    """The number of shared problems. All other fields describe only these."""
    before: dict[int, float]
    after: dict[int, float]
    margin: dict[int, float]
    """For each k, the half-width of the 95% interval of the change."""
    rose: list[int]
    fell: list[int]
    """`rose` and `fell` list the ks whose change is significant, after a Bonferroni correction for
    all the ks and comparisons that were tested."""
    entered: list[str]
    left: list[str]
    """`entered` has the keys of the problems that only the second evaluation solves in any of its
    samples, and `left` has those that only the first solves."""
    entered_by_noise: float
    left_by_noise: float
    """The expected lengths of `entered` and `left` if both evaluations sampled the same model."""
    caveats: list[str] = field(default_factory=list)
    """Sentences that qualify the comparison."""

    @property
    def top(self) -> int:
        """The largest k that was compared."""
        return max(self.before)

    def change(self, k: int) -> float:
        """Return the second evaluation's pass@k minus the first's."""
        return self.after[k] - self.before[k]

    @property
    def crossing(self) -> int | None:
        """The k from which the curve that led at first stays behind, or None if there is none."""
        signs = {k: np.sign(round(self.change(k), 12)) for k in self.before}
        moved = [k for k, sign in signs.items() if sign]
        if not moved or signs[moved[0]] == signs[moved[-1]]:
            return None
        last_lead = max(k for k in moved if signs[k] == signs[moved[0]])
        return min(k for k in moved if k > last_lead)


def same_text(a: ProblemCounts, b: ProblemCounts) -> list[tuple[int, int]]:
    """Return the index in `a` and in `b` of each problem whose text is in both."""
    in_b: dict[str, list[int]] = defaultdict(list)
    for j, key in enumerate(b.keys):
        in_b[key.partition("-")[0]].append(j)
    found: dict[int, int] = {}
    # Problems with one text are numbered in file order, so their fingerprints pair them instead.
    prints = (a.answers, b.answers), (a.checks, b.checks), (a.columns, b.columns)
    for alike in prints, prints[:2], ():
        for i, key in enumerate(a.keys):
            if i not in found and (free := in_b.get(key.partition("-")[0])):
                fitting = (j for j in free if not any(differ(*each, i, j) for each in alike))
                if (partner := next(fitting, None)) is not None:
                    found[i] = partner
                    free.remove(partner)
    return sorted(found.items())


def differ(ours: list[str | None], theirs: list[str | None], i: int, j: int) -> bool:
    """Whether the fingerprints `ours[i]` and `theirs[j]` are both known and are different."""
    return bool(ours and theirs and ours[i] and theirs[j] and ours[i] != theirs[j])


def pair(a: ProblemCounts, b: ProblemCounts) -> tuple[Ints, Ints]:
    """Return the indices in `a` and in `b` of the problems with equal text, answer and tests."""
    indices = [
        (i, j)
        for i, j in same_text(a, b)
        if not (differ(a.answers, b.answers, i, j) or differ(a.checks, b.checks, i, j))
    ]
    first, second = np.array(indices, dtype=int).reshape(-1, 2).T
    return first, second


def on_shared_problems(all_counts: Sequence[ProblemCounts]) -> list[ProblemCounts]:
    """Restrict each of the counts to the problems that all share, in the same order."""
    common = all_counts[0]
    for other in all_counts[1:]:
        common = common.only(pair(common, other)[0])
    return [each.only(pair(common, each)[1]) for each in all_counts]


def compare(a: ProblemCounts, b: ProblemCounts, looks: int = 1, every_k: bool = True) -> Comparison:
    """Compare two evaluations on their shared problems.

    `looks` is the number of comparisons that share one 5% chance of a false positive. Without
    `every_k`, only the powers of two and the largest k are computed.
    """
    in_a, in_b = pair(a, b)
    a, b = a.only(in_a), b.only(in_b)
    top = min(*a.samples, *b.samples)
    tested = doublings(top)
    ks = list(range(1, top + 1)) if every_k else tested
    before, after = a.pass_at(ks), b.pass_at(ks)
    differences, steps = after - before, np.array(ks) / top
    columns = [ks.index(k) for k in tested]
    change = differences[:, columns].mean(0)
    noise = paired_margin(differences[:, columns], steps[columns], 0.05 / (len(tested) * looks))

    n_a, c_a, n_b, c_b = map(np.array, (a.samples, a.correct, b.samples, b.correct))
    return Comparison(
        problems=len(in_a),
        before=dict(zip(ks, before.mean(0).tolist(), strict=True)),
        after=dict(zip(ks, after.mean(0).tolist(), strict=True)),
        margin=dict(zip(ks, paired_margin(differences, steps).tolist(), strict=True)),
        rose=np.array(tested)[change > noise].tolist(),
        fell=np.array(tested)[change < -noise].tolist(),
        entered=[a.keys[i] for i in np.flatnonzero((c_a == 0) & (c_b > 0))],
        left=[a.keys[i] for i in np.flatnonzero((c_a > 0) & (c_b == 0))],
        entered_by_noise=float(_all_on_one_side(c_a + c_b, n_b, n_a).sum()),
        left_by_noise=float(_all_on_one_side(c_a + c_b, n_a, n_b).sum()),
    )


def _all_on_one_side(correct: Ints, ours: Ints, theirs: Ints) -> Floats:
    """Return the chance that a shuffle of the pooled samples gives our side every correct one."""
    from scipy.special import gammaln

    c = np.minimum(correct, ours)

    def log_ways(n: Ints) -> Floats:
        return gammaln(n + 1) - gammaln(n - c + 1)

    return np.exp(log_ways(ours) - log_ways(ours + theirs)) * ((correct > 0) & (correct <= ours))
