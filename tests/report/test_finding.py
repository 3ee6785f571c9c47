import re

import numpy as np
import pytest

from outrider.evaluation.comparison import Comparison, compare
from outrider.evaluation.counts import ProblemCounts
from outrider.evaluation.finding import judge


def comparison(changes, rose=(), fell=()):
    """`changes` has the change and the margin at each k, in points."""
    after = {k: 0.4 + change / 100 for k, (change, _) in changes.items()}
    margin = {k: margin / 100 for k, (_, margin) in changes.items()}
    return Comparison(99, dict.fromkeys(after, 0.4), after, margin, [*rose], [*fell], [], [], 0, 0)


@pytest.mark.parametrize(
    ("c", "headline"),
    [
        (
            comparison({1: (41, 9), 2: (-3, 12)}, rose=[1]),
            "pass@1 rose by 41 points; too few problems to tell about pass@2",
        ),
        (
            comparison({1: (0, 1), 2: (-9, 3)}, fell=[2]),
            "pass@2 fell by 9 points; no clear change in pass@1",
        ),
        (
            comparison({1: (0, 1), 2: (-3.3, 2.8)}),
            "pass@2 may have fallen by 3.3 points; no clear change in pass@1",
        ),
        (
            comparison({1: (0, 1), 2: (2.1, 2), 4: (0, 3)}),
            "pass@2 may have risen by 2.1 points; no clear change in pass@1 or pass@4",
        ),
        (comparison({1: (41, 9)}, rose=[1]), "pass@1 rose by 41 points"),
    ],
)
def test_the_headline_puts_what_is_certain_first(c, headline):
    assert judge(c).headline == headline


def test_no_headline_contradicts_an_interval_beside_it():
    rng, seen = np.random.default_rng(0), set()

    def counts(chances):
        correct = rng.binomial(8, chances).tolist()
        return ProblemCounts([str(n) for n in range(len(correct))], [8] * len(correct), correct)

    for _ in range(300):
        chances = rng.beta(0.5, 1, rng.choice([20, 300]))
        c = compare(counts(chances), counts(chances ** rng.uniform(0.8, 1.25)), looks=5)
        _, headline, _, evidence = judge(c)
        assert set(re.findall(r"@\d+", headline)) == set(re.findall(r"@\d+", evidence))
        for clause in headline.split("; "):
            up, down = re.search("rose|risen", clause), re.search("fell|fallen", clause)
            seen.add(re.sub(r"pass@\d+| by .*| or ", "", clause).strip())
            for k in map(int, re.findall(r"@(\d+)", clause)):
                assert bool(up) == (c.change(k) > c.margin[k])
                assert bool(down) == (c.change(k) < -c.margin[k])
    assert len(seen) == 6
