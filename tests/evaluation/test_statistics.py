"""Estimators against enumeration, and intervals and alarms against simulation."""

from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest

from outrider.evaluation.comparison import compare
from outrider.evaluation.counts import ProblemCounts
from outrider.evaluation.finding import judge
from outrider.evaluation.intervals import share_interval

SHAPES = {"spread": (0.4, 0.8), "hard": (0.1, 3.0), "easy": (3.0, 0.4)}


def tally(correct, n):
    samples = np.broadcast_to(n, len(correct)).tolist()
    return ProblemCounts(
        [str(i) for i in range(len(correct))], samples, np.asarray(correct).tolist()
    )


def sampled(rng, chances, n=32):
    return tally(rng.binomial(n, chances), n)


def true_curve(chances, ks):
    return (1 - (1 - chances[:, None]) ** np.array(ks)).mean(0)


def test_pass_at_k_with_uneven_counts_equals_enumeration():
    correct, samples = [0, 1, 3, 7, 2], [4, 5, 6, 7, 9]
    expected = [
        [np.mean([min(drawn) < c for drawn in combinations(range(n), k)]) for k in range(1, 5)]
        for c, n in zip(correct, samples, strict=True)
    ]
    np.testing.assert_allclose(tally(correct, samples).pass_at(), expected)


def test_the_vote_equals_enumeration():
    for answers in product(["right", "a", "b", None], repeat=4):
        verdicts = ["correct" if a == "right" else "wrong" if a else "no_answer" for a in answers]
        rollouts = [
            {"verdict": verdict, "error_class": answer, "finished": True}
            for verdict, answer in zip(verdicts, answers, strict=True)
        ]
        counted = ProblemCounts()
        counted.add({"key": "", "rollouts": rollouts}, 0)
        votes = Counter(filter(None, answers))
        winners = [answer for answer in votes if votes[answer] == max(votes.values())]
        assert counted.majority == [winners.count("right") / max(len(winners), 1)]


def test_flips_by_noise_equal_enumeration():
    for c_a, c_b in product(range(4), range(6)):
        pooled = [1] * (c_a + c_b) + [0] * (8 - c_a - c_b)
        shares = [sum(pooled[i] for i in ours) for ours in combinations(range(8), 3)]
        result = compare(tally([c_a], 3), tally([c_b], 5))
        assert result.entered_by_noise == pytest.approx(
            np.mean([s == 0 < c_a + c_b for s in shares])
        )
        assert result.left_by_noise == pytest.approx(np.mean([s == c_a + c_b > 0 for s in shares]))
        assert (bool(result.entered), bool(result.left)) == (c_a == 0 < c_b, c_b == 0 < c_a)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("problems", [30, 300])
def test_intervals_cover_at_their_rate(shape, problems):
    rng, ks, trials = np.random.default_rng(0), [1, 4, 32], 600
    population = rng.beta(*SHAPES[shape], 200_000)
    sharper = population**2 / (population**2 + 0.5 * (1 - population) ** 2)
    level, gain = true_curve(population, ks), true_curve(sharper, ks) - true_curve(population, ks)
    covered = np.zeros((2, len(ks)))
    for _ in range(trials):
        drawn = rng.integers(len(population), size=problems)
        before, after = sampled(rng, population[drawn]), sampled(rng, sharper[drawn])
        low, high = share_interval(before.pass_at(ks))
        c = compare(before, after, every_k=False)
        covered[0] += (low <= level) & (level <= high) | (level > 1 - 1e-3)
        covered[1] += [abs(c.change(k) - g) <= c.margin[k] for k, g in zip(ks, gain, strict=True)]
    # Three standard errors below 95%. Near 0 or 1 few outcomes are possible, and they cover more.
    assert covered.min() / trials > 0.923
    assert shape != "spread" or covered.max() / trials < 0.985


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("problems", [30, 300])
def test_one_model_raises_few_alarms_over_all_k_and_ten_looks(shape, problems):
    rng, alarms = np.random.default_rng(1), 0
    for _ in range(150):
        chances = rng.beta(*SHAPES[shape], problems)
        first = sampled(rng, chances)
        looks = (compare(first, sampled(rng, chances), looks=10, every_k=False) for _ in range(10))
        alarms += any(c.rose or c.fell for c in looks)
    assert alarms <= 0.05 * 150


@pytest.mark.parametrize(
    ("change", "problems", "name"),
    [
        (lambda p: p > 0.15, 500, "collapsing"),
        (lambda p: p / 2, 500, "collapsing"),
        (lambda p: np.where(p > 0.3, 0.95, p), 500, "sharpening"),
        (lambda p: 0.1 + 0.9 * p, 500, "gaining"),
        (lambda p: p, 500, "no signal"),
        (lambda p: p, 12, "too few problems to tell"),
    ],
)
def test_verdicts(change, problems, name):
    rng = np.random.default_rng(2)
    chances = rng.beta(0.4, 0.8, problems)
    assert judge(compare(sampled(rng, chances), sampled(rng, change(chances)))).name == name


def test_the_crossing_is_where_the_early_leader_falls_behind():
    wide, narrow = tally([2, 2], 8), tally([8, 0], 8)
    # Two right in eight gives 0.25, 0.46 and 0.64 for k = 1, 2, 3, against a flat 0.5.
    assert compare(wide, narrow).crossing == compare(narrow, wide).crossing == 3
    assert compare(wide, tally([3, 3], 8)).crossing is compare(wide, wide).crossing is None
