"""The order of training problems: a new shuffle for every pass."""

from collections.abc import Sequence

import numpy as np

from outrider.types import Problem


class ProblemOrder:
    def __init__(self, problems: Sequence[Problem], seed: int, drawn: int = 0) -> None:
        self.problems, self.seed = problems, seed
        self.drawn = drawn
        """All the state there is."""

    def take(self, count: int) -> list[Problem]:
        taken: list[Problem] = []
        while len(taken) < count:
            epoch, start = divmod(self.drawn, len(self.problems))
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.problems))
            indices = order[start : start + count - len(taken)]
            taken += [self.problems[i] for i in indices]
            self.drawn += len(indices)
        return taken
