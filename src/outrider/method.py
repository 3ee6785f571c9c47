"""`--method a+b`: parts, and how they work as one."""

from typing import Any

from outrider.config import TrainConfig
from outrider.credit.estimators import DrGrpo, Grpo
from outrider.errors import InputError, did_you_mean
from outrider.explore.dars import Dars
from outrider.explore.uniform import Uniform
from outrider.part import Part, Step
from outrider.types import Batch, Example, Group

PARTS: dict[str, type[Part]] = {"grpo": Grpo, "dr-grpo": DrGrpo, "dars": Dars}
EXCLUSIVE_HOOKS = {"explore": "decide which rollouts to sample", "advantages": "give advantages"}


def find_parts(method: str) -> dict[str, type[Part]]:
    """By the name of their settings table, with the part that explores last."""
    parts = {}
    for name in (name.strip() for name in method.split("+")):
        if name not in PARTS:
            known = ", ".join(PARTS)
            raise InputError(f"Unknown method {name}.{did_you_mean(name, PARTS)} Known: {known}.")
        parts[name.replace("-", "_")] = PARTS[name]
    for hook, duty in EXCLUSIVE_HOOKS.items():
        if len(rivals := [name for name, part in parts.items() if part.does(hook)]) > 1:
            raise InputError(f"{' and '.join(rivals)} do not combine: they both {duty}.")
    return dict(sorted(parts.items(), key=lambda item: item[1].does("explore")))


class Method:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.parts: dict[str, Part] = {n: getattr(config, n) for n in find_parts(config.method)}
        parts = list(self.parts.values())
        for part in parts:
            part.check(config.group_size)
        self.explorer = next((part for part in parts if part.does("explore")), Uniform())
        named = [part for part in parts if part.does("advantages")]
        implied = [estimator for part in parts if (estimator := part.estimator())]
        self.estimator = [*named, *implied, Grpo()][0]

    def explore(self, step: Step) -> list[Group]:
        return [group for group in self.explorer.explore(step) if group.rollouts]

    def credit(self, groups: list[Group]) -> Batch:
        lengths = [len(rollout.tokens) for group in groups for rollout in group.rollouts]
        divisor = {
            "sequence": len(lengths),
            "token": sum(lengths),
            "max-length": len(lengths) * self.config.max_new_tokens,
        }[self.config.loss.average]
        return Batch([self._examples(group) for group in groups], divisor)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            part.load_state_dict(state[name])

    def _examples(self, group: Group) -> list[Example]:
        per_sequence = self.config.loss.average == "sequence"
        pairs = zip(group.rollouts, self.estimator.advantages(group), strict=True)
        return [
            Example(group.problem.tokens, r, advantage, 1 / len(r.tokens) if per_sequence else 1.0)
            for r, advantage in pairs
        ]
