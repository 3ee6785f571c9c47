"""The order in which training problems are sampled."""

from collections.abc import Sequence

import numpy as np

from outrider.types import Problem


class ProblemOrder:
    """An endless stream of problems, shuffled anew for every epoch."""

    def __init__(self, problems: Sequence[Problem], seed: int, drawn: int = 0) -> None:
        self.problems, self.seed = problems, seed
        self.drawn = drawn
        """The number of problems taken so far. It is the only state that a resume needs."""

    def take(self, count: int) -> list[Problem]:
        """Return the next `count` problems, continuing into the next epoch if needed."""
        taken: list[Problem] = []
        while len(taken) < count:
            epoch, start = divmod(self.drawn, len(self.problems))
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.problems))
            indices = order[start : start + count - len(taken)]
            taken += [self.problems[i] for i in indices]
            self.drawn += len(indices)
        return taken
