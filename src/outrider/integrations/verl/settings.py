"""The settings under `algorithm.outrider` in verl's config. They are read without pydantic."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from outrider.errors import InputError, did_you_mean
from outrider.functional.allocation import BBG_POSITIVE
from outrider.integrations.limits import RAGGED

ESTIMATORS = (
    *("grpo", "dr-grpo", "rloo", "reinforce", "w-reinforce"),
    *("maxrl", "graded-maxrl", "pass-at-k"),
)
BY_REWARD = ESTIMATORS[:4]
"""The parts that need no verdicts."""
PARTS = (*ESTIMATORS, "edas", "bbg")
VERLS_OWN = {
    "dapo": "algorithm.filter_groups",
    "gspo": "actor_rollout_ref.actor.policy_loss.loss_mode=gspo",
    "cispo": "actor_rollout_ref.actor.policy_loss.loss_mode=cispo",
}
Rule = tuple[str, Callable[[float], bool]]
COUNT: Rule = "a whole number above 0", lambda x: isinstance(x, int) and x > 0
SHARE: Rule = "at least 0 and below 1", lambda x: 0 <= x < 1
SIZE: Rule = "at least 0", lambda x: x >= 0
OPTIONS: dict[str, dict[str, Rule]] = {
    "reinforce": {"decay": SHARE},
    "w_reinforce": {"positive": SIZE},
    "pass_at_k": {"k": COUNT},
    "edas": {"alpha": SIZE, "beta": SIZE, "kappa": ("above 1", lambda x: x > 1)},
    "bbg": {"k": COUNT, "threshold": SHARE, "positive": SIZE},
}


@dataclass(frozen=True)
class Settings:
    """A method's parts, the keywords of each part's function, and the lowest correct reward."""

    estimator: str
    options: dict[str, dict[str, Any]]
    """The keywords by part. Every part of the method has an entry."""
    threshold: float | None

    @property
    def needs_verdicts(self) -> bool:
        """Whether any part must know which responses are correct."""
        return any(part not in BY_REWARD for part in self.options)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        """Check the settings, and raise InputError for any that cannot be used."""
        values = dict(given)
        parts = _parts(str(values.pop("method", "graded-maxrl")))
        if (threshold := values.pop("verdict_threshold", None)) is not None:
            _check("verdict_threshold", threshold, ("a number", math.isfinite))
        tables = {part: part.replace("-", "_") for part in parts}
        options = {part: _options(name, values.pop(name, {})) for part, name in tables.items()}
        for name in values:
            known = ["method", "verdict_threshold", *(t for t in tables.values() if t in OPTIONS)]
            raise InputError(
                f"algorithm.outrider.{name} is not a setting of {'+'.join(parts)}. "
                f"Its settings are {', '.join(known)}."
            )
        named = [part for part in parts if part in ESTIMATORS]
        positive = options.get("bbg", {}).pop("positive", BBG_POSITIVE)
        if "bbg" in parts and not named:
            named, options["w-reinforce"] = ["w-reinforce"], {"positive": positive}
        if len(named) != 1:
            raise InputError(
                f"algorithm.outrider.method={'+'.join(parts)} must name exactly one of the "
                f"estimators {', '.join(ESTIMATORS)}."
            )
        return cls(named[0], options, threshold)


def _parts(method: str) -> list[str]:
    parts = list(dict.fromkeys(name.strip().lower() for name in method.split("+")))
    for name in parts:
        if name in VERLS_OWN:
            raise InputError(f"{name} is more than an advantage. Use verl's {VERLS_OWN[name]}.")
        if name in RAGGED:
            raise InputError(
                f"{name} cannot run inside verl: it {RAGGED[name]}, and an advantage estimator "
                f"cannot change what is sampled. Use outrider train."
            )
        if name not in PARTS:
            raise InputError(
                f"verl's plug-in has no method {name}.{did_you_mean(name, PARTS)} "
                f"It has {', '.join(PARTS)}."
            )
    return parts


def _options(table: str, given: Any) -> dict[str, Any]:
    rules = OPTIONS.get(table, {})
    if not isinstance(given, Mapping):
        raise InputError(f"algorithm.outrider.{table} is a table of settings, and not a value.")
    for key, value in given.items():
        if key not in rules:
            raise InputError(
                f"algorithm.outrider.{table}.{key} is not a setting.{did_you_mean(key, rules)}"
            )
        _check(f"{table}.{key}", value, rules[key])
    return dict(given)


def _check(name: str, value: Any, rule: Rule) -> None:
    wanted, holds = rule
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and holds(value)):
        raise InputError(f"algorithm.outrider.{name} must be {wanted}, and is {value!r}.")
