"""Keep sampling a problem until it is solved once, and count how many that rescues.

outrider train ... --method examples/retry.py:Retry --retry.rounds 3
"""

from outrider import Group, Part, Request, Step


class Retry(Part):
    rounds: int = 3
    """The most rounds for a problem after its first."""

    _rescued: int = 0

    def explore(self, step: Step) -> list[Group]:
        groups = step.rollouts.sample([Request(p, step.group_size) for p in step.problems])
        for _ in range(self.rounds):
            unsolved = [i for i, group in enumerate(groups) if not group.successes]
            requests = [Request(groups[i].problem, step.group_size) for i in unsolved]
            for i, more in zip(unsolved, step.rollouts.sample(requests), strict=True):
                groups[i] = Group(more.problem, groups[i].rollouts + more.rollouts)
                self._rescued += int(more.successes > 0)
        return groups

    def finish_step(self, groups: list[Group]) -> dict:
        return self.state_dict()

    def state_dict(self) -> dict:
        return {"rescued": self._rescued}

    def load_state_dict(self, state: dict) -> None:
        self._rescued = state["rescued"]
