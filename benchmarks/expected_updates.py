"""Each method's expected update on a one-logit policy, by enumeration. Run it to draw the plot.

A problem is solved with probability p = sigmoid(θ), so a rollout's ∂log π/∂θ is 1 − p if it is
correct and −p if not. Nothing here calls Outrider: the tests hold the trainer to it.
"""

from collections.abc import Iterator
from math import comb, gamma, sqrt
from pathlib import Path

import numpy as np

N = 8
EXTRA = {"dars-et": [24, 11, 3, 1], "dars-hw": [56, 24, 8, 3]}
METHODS = ["grpo", "dars-et", "dars-hw", "bbg"]


def binomial(n: int, p: float) -> Iterator[tuple[int, float]]:
    return ((c, comb(n, c) * p**c * (1 - p) ** (n - c)) for c in range(n + 1))


def outcomes(method: str, p: float) -> Iterator[tuple[float, float, float]]:
    """Of each way that a problem can go: its chance, its update, and its part of the divisor."""
    for c, chance in binomial(N, p):
        if method == "grpo":
            std = sqrt(c * (N - c) / N / (N - 1))
            yield chance, c * (N - c) / N / (std + 1e-6), N
        elif method == "bbg":
            utility = 16 * gamma(N - c + 16) * gamma(N + 2) / gamma(N - c + 1) / gamma(N + 17)
            utility *= utility >= 0.01 * (N + 1)
            yield chance, utility * (0.3 * c * (1 - p) + (N - c) * p), utility * N
        else:
            extra = EXTRA[method][c] if c < N / 2 else 0
            for more, second_chance in binomial(extra, p):
                right, n = c + more, N + extra
                yield chance * second_chance, right * (n - right) / n, n * (0 < right < n)


def main() -> None:
    from matplotlib import pyplot

    ps = np.geomspace(0.005, 0.99, 200)
    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for method in METHODS:
        updates = np.array([sum(q * update for q, update, _ in outcomes(method, p)) for p in ps])
        axes.plot(ps, updates / updates.max(), label=method.upper())
    axes.set(xlabel="The problem's success rate", ylabel="Expected update, over its peak")
    axes.set(xlim=(0, 1), ylim=(0, 1.05))
    figure.legend(loc="outside upper center", ncols=len(METHODS), frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "updates.png", dpi=120)


if __name__ == "__main__":
    main()
