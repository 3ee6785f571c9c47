"""Time what each method and each allowed pair does itself, with sampling and learning left out."""

import contextlib
import time
from itertools import combinations

import numpy as np

from outrider import Group, InputError, Step
from outrider.algorithms.method import Method
from outrider.algorithms.registry import PARTS
from outrider.algorithms.settings import train_config
from outrider.types import Problem, Rollout, Verdict

PROMPTS, GROUP_SIZE, TOKENS, REPEATS = 16, 8, 192, 5


class InstantRollouts:
    """Hard problems with many kinds of error, which is where the methods have most to do."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def sample(self, requests, more=lambda group: 0):
        groups = [Group(request.problem, self.draw(request.rollouts)) for request in requests]
        return [Group(g.problem, g.rollouts + self.draw(more(g))) for g in groups]

    def draw(self, count):
        sampled = np.ones(TOKENS, int), np.zeros(TOKENS), np.zeros(TOKENS), True
        return [
            Rollout(
                *sampled, "", float(not n), Verdict("wrong", str(n)) if n else Verdict("correct")
            )
            for n in self.rng.integers(0, 20, count)
        ]


def milliseconds(name: str) -> float:
    method = Method(train_config(None, {"model": "-", "data": "-", "out": "-", "method": name}))
    problems = [Problem("", "", np.ones(100, int))] * PROMPTS
    step = Step(problems, InstantRollouts(), GROUP_SIZE, 0.0, lambda count: problems[:count])
    began = time.perf_counter()
    for _ in range(REPEATS):
        method.credit(method.explore(step))
    return 1000 * (time.perf_counter() - began) / REPEATS


if __name__ == "__main__":
    times = {}
    parts = [name for name, part in PARTS.items() if not part.does("start")]  # those need a model
    for name in [*parts, *map("+".join, combinations(parts, 2))]:
        with contextlib.suppress(InputError):
            times[name] = milliseconds(name)
    for name in sorted(times, key=times.get):
        print(f"{name:24}{times[name]:6.1f} ms")
