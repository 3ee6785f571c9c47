"""How the parts of a method work as one."""

import copy
import json
import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np

from outrider.algorithms.context import MethodContext
from outrider.algorithms.estimators import DrGrpo, Grpo
from outrider.algorithms.losses import Ppo
from outrider.algorithms.part import Part, Step
from outrider.algorithms.state import PrivateFields
from outrider.config.fields import Settings
from outrider.config.secrets import masked
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.rollouts.buckets import totals_by_accuracy
from outrider.types import Batch, Floats, Group, Metrics, Problem, Request, TrainingSample

logger = logging.getLogger(__name__)


def parts_of(config: TrainConfig) -> dict[str, Part]:
    """Return the parts of a run's method, by the names of their tables."""
    return {name: value for name, value in config if isinstance(value, Part)}


def estimator_of(parts: Collection[Part]) -> Part | None:
    """Return the estimator that the parts include, or else the first that one of them brings."""
    # Parts that explore come last, so another part's estimator wins over theirs.
    implied = (estimator for part in parts if (estimator := part.estimator()))
    return next(chain((part for part in parts if part.does("advantages")), implied), None)


class Method:
    """The parts that --method names, combined into one algorithm.

    `explore` samples a step's groups, and `credit` turns them into a batch for the learner. Where
    no part says otherwise, sampling is uniform, the advantages are GRPO's and the loss is PPO's.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.parts = parts_of(config)
        explorers, objectives = self._parts_with("explore"), self._parts_with("loss")
        self.explorer = explorers[0] if explorers else Uniform()
        self.objective = objectives[0] if objectives else Ppo()
        self.estimator = estimator_of(self.parts.values()) or Grpo()
        # Groups that a part has rewarded itself, such as SvS's syntheses, skip the hooks for
        # rewards, shaping and weights. They only need advantages on the same scale as the others.
        self.plain_estimator = DrGrpo() if isinstance(self.estimator, DrGrpo) else Grpo()
        self.states: dict[str, Part | PrivateFields] = dict(self.parts)
        """What saves and restores each part's state."""
        for name, part in self.parts.items():
            if not (part.does("state_dict") or type(part).__module__.startswith("outrider.")):
                self.states[name] = PrivateFields(part)

    def describe(self) -> str:
        """Return a summary for the console of which parts act at each stage of a step."""
        stages = {
            "sampling": [self.explorer, *self._parts_with("extend")],
            "rewards": self._parts_with("rewards"),
            "advantages": [self.estimator, *self._parts_with("shape")],
            "weights": self._parts_with("weigh") + self._parts_with("revise"),
            "loss": [self.objective],
        }
        shown: set[int] = set()

        def named(part: Part) -> str:
            settings = "" if id(part) in shown else _short_settings(part)
            shown.add(id(part))
            return f"{type(part).__name__}({settings})" if settings else type(part).__name__

        lines = {
            stage: ", then ".join(map(named, parts)) for stage, parts in stages.items() if parts
        }
        lines["loss"] += f" with {_short_settings(self.config.loss)}"
        return "\n".join(f"  {stage:<11}{text}" for stage, text in lines.items())

    def needing_verdicts(self) -> list[str]:
        """Return the names of the parts that must know which rollouts are correct."""
        return [name.replace("_", "-") for name, part in self.parts.items() if part.needs_verdicts]

    def check_domains(self, domains: set[str]) -> None:
        """Raise InputError if a part cannot train on one of these domains."""
        for name, part in self.parts.items():
            for domain in domains & part.refuses.keys():
                raise InputError(
                    f"{name} cannot train on {domain} problems: {part.refuses[domain]}."
                )

    def start(self, context: MethodContext) -> None:
        """Call each part's `start`."""
        self._warn_of_estimator()
        for part in self.parts.values():
            part.start(context)
        for state in self.states.values():
            if isinstance(state, PrivateFields):
                state.remember_start()

    def explore(self, step: Step) -> list[Group]:
        """Sample the step's groups, add those of the parts that extend it, and drop empty ones."""

        def solve(problems: list[Problem]) -> list[Group]:
            return self.explorer.explore(
                replace(step, problems=problems, more_problems=lambda _: [])
            )

        groups = [group for group in self.explorer.explore(step) if group.rollouts]
        for part in self._parts_with("extend"):
            groups += [group for group in part.extend(step, groups[:], solve) if group.rollouts]
        return groups

    def credit(self, groups: list[Group]) -> tuple[Batch, Metrics]:
        """Turn the step's groups into a batch with advantages and weights. Also return metrics."""
        credited = {group: self._advantages(group) for group in groups}
        kept = {group: a for group, a in credited.items() if self._keeps(group, a)}
        weights = np.ones(len(kept))
        # A group that is not `graded` got its rewards from a part, and is not weighted.
        is_graded = np.array([group.problem.graded for group in kept], dtype=bool)
        graded = list(compress(kept, is_graded))
        if graded:
            for part in self._parts_with("weigh"):
                weights[is_graded] *= _checked(part, "weigh", len(graded), graded)
        samples = list(map(self._samples, kept, kept.values(), weights))
        batch = Batch(samples, self._normaliser(list(kept)))
        for part in self._parts_with("revise"):
            revised = part.revise(batch)  # a part may build a new Batch of groups and divisor alone
            batch = replace(revised, minibatches=revised.minibatches or batch.minibatches)

        totals = [
            np.abs(a).sum() * weight for a, weight in zip(kept.values(), weights, strict=True)
        ]
        metrics = {
            "dropped_groups": len(groups) - len(kept),
            "rollouts_with_signal": sum(
                bool(s.advantage and s.weight) for each in samples for s in each
            ),
            "gated_groups": int((weights == 0).sum()),
            "advantage_by_accuracy": totals_by_accuracy(graded, list(compress(totals, is_graded))),
        }
        sampled = [group for group in groups if group.problem.graded]
        for name, part in self.parts.items():
            metrics |= {f"{name}/{key}": value for key, value in part.finish_step(sampled).items()}
        return batch, metrics

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of each part's state. It goes through JSON, so bad types fail at once."""
        try:
            return json.loads(json.dumps({n: each.state_dict() for n, each in self.states.items()}))
        except TypeError as error:
            raise InputError(
                f"A method's state_dict must hold JSON's types only: {error}"
            ) from error

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore each part's state."""
        for name, each in self.states.items():
            each.load_state_dict(copy.deepcopy(state[name]))

    def _warn_of_estimator(self) -> None:
        """Warn if the method names no estimator, and so gets GRPO's in place of the default."""
        if estimator_of(self.parts.values()) or self.config.uses("dapo"):  # DAPO is built on GRPO
            return
        method, default = self.config.method, TrainConfig.model_fields["method"].default
        logger.warning(
            f"--method {method} names no estimator, so it trains with the advantages of grpo, and "
            f"not with those of the default method, {default}. To choose, start a run with "
            f"--method grpo+{method} or --method {default}+{method}."
        )

    def _parts_with(self, hook: str) -> list[Part]:
        return [part for part in self.parts.values() if part.does(hook)]

    def _advantages(self, group: Group) -> Floats:
        if not group.problem.graded:
            return self.plain_estimator.advantages(group)
        for part in self._parts_with("rewards"):
            rewards = _checked(part, "rewards", len(group), group)
            pairs = zip(group.rollouts, rewards, strict=True)
            group = replace(group, rollouts=[replace(r, reward=reward) for r, reward in pairs])
        advantages = _checked(self.estimator, "advantages", len(group), group)
        for part in self._parts_with("shape"):
            advantages = _checked(part, "shape", len(group), group, advantages)
        return advantages

    def _keeps(self, group: Group, advantages: Floats) -> bool:
        parts = self.parts.values()
        if not any(part.drops_unmixed for part in parts) or group.mixed:
            return True
        return any(part.trains_unmixed for part in parts) and bool(advantages.any())

    def _samples(self, group: Group, advantages: Floats, weight: float) -> list[TrainingSample]:
        per_sequence = self.config.loss.average == "sequence"
        return [
            TrainingSample(group.prompt_of(r), r, a, weight / r.length if per_sequence else weight)
            for r, a in zip(group.rollouts, advantages.tolist(), strict=True)
        ]

    def _normaliser(self, groups: list[Group]) -> int:
        lengths = [rollout.length for group in groups for rollout in group.rollouts]
        return {
            "sequence": len(lengths),
            "token": sum(lengths),
            "max-length": len(lengths) * self.config.max_new_tokens,
        }[self.config.loss.average]


def _short_settings(settings: Settings) -> str:
    shown = masked(dict(settings))
    texts = (f"{name}={value!r}" for name, value in shown.items() if value not in (None, []))
    return ", ".join(text for text in texts if len(text) < 40)


def _checked(part: Part, hook: str, count: int, *arguments: Any) -> Floats:
    """Call a hook that must return `count` finite numbers."""
    values = getattr(part, hook)(*arguments)
    array = np.asarray(values, dtype=float)
    if array.shape != (count,) or not np.isfinite(array).all():
        name = f"{type(part).__name__}.{hook}"
        raise InputError(f"{name} must give {count} finite numbers here, and gave {values!r:.80}.")
    return array


class Uniform(Part):
    """The default sampling: the same number of rollouts for every problem."""

    def explore(self, step: Step) -> list[Group]:
        return step.rollouts.sample([Request(p, step.group_size) for p in step.problems])
