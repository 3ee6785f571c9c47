"""Deciding which reward gives the verdict, that is, says whether a response is correct."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from outrider import distributed
from outrider.config.grading import GradingConfig
from outrider.errors import InputError, NoVerdicts, did_you_mean
from outrider.rewards.reward_model import reward_reference
from outrider.rewards.verifier import Grade
from outrider.types import Verdict, is_binary
from outrider.user_code.references import short_name

logger = logging.getLogger(__name__)

State = dict[str, Any]


def reward_names(rewards: Sequence[Any]) -> list[str]:
    """Return the rewards' names in metrics and --verdict-from. A second `score` is `score_2`."""
    seen, names = Counter[str](), []
    for reward in rewards:
        name = short_name(reward_reference(reward))
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


def verdict_names(config: GradingConfig, loaded: bool = True) -> list[str]:
    """Return --verdict-from as reward names. Its entries may also be written as in --reward."""
    names, chosen = reward_names(config.reward), []
    for each in config.verdict_from:
        name = names[config.reward.index(each)] if each in config.reward else each
        # An environment's own reward joins the others only once the environment is loaded.
        if name not in names and not (config.has_environment and not loaded):
            raise InputError(
                f"--verdict-from {name!s:.60} is not among the rewards, which are "
                f"{', '.join(names)}.{did_you_mean(str(name), names)} A reward with a weight of 0 "
                f"can give verdicts without being trained on."
            )
        chosen.append(name)
    return chosen


class VerdictRule:
    """Turns what the rewards returned for a response into its verdict.

    Unless the user names a reward, the rule depends on what the functions turn out to return.
    Verdicts are therefore provisional until `settle` has pooled what every rank has seen. If a
    reward that is read without a threshold returns anything but 0 or 1, the run has no verdicts
    from then on.
    """

    def __init__(
        self, names: list[str], weights: Sequence[float], built_in: str | None,
        named: list[str], threshold: float | None,
    ) -> None:  # fmt: skip
        self.names, self.built_in, self.threshold = names, built_in, threshold
        self.named = named
        if threshold is not None and not named:
            if len(names) > 1:
                raise InputError(f"--verdict-threshold needs --verdict-from: {_either(names)}.")
            self.named = names
        if threshold is not None and self.named == [built_in]:
            raise InputError(f"--verdict-threshold does not apply to the verifier {built_in}.")
        self.lone = len(names) == 1 and weights[0] > 0
        """Whether there is just one reward, with a positive weight. Its values are verdicts."""
        self.stated: set[str] = {built_in} if built_in else set()
        """The rewards that have given verdicts of their own."""
        self.values: dict[str, set[float]] = {}
        """Up to three values of each reward that was read without a threshold."""
        self.graded = self.absent = False
        self.reopened = False
        """Whether these rewards gave no verdicts when they last ran, so stored grades lack them."""
        self.needed_by: str | None = None
        """The name of whatever cannot go on without verdicts, for the error message."""
        self.on_change: list[Callable[[bool], None]] = []
        """Callbacks for the first rank. Their argument says if past verdicts are withdrawn."""
        self._announced: State | None = None
        self._shown: str | None = None

    @property
    def by_built_in(self) -> bool:
        """Whether the built-in verifier is the first source of verdicts."""
        return bool(self.built_in) and self.named[:1] in ([], [self.built_in])

    def verdict(self, grades: Sequence[Grade | None]) -> Verdict:
        """Return a response's verdict from its grades. A reward that does not apply has None."""
        given = {n: g for n, g in zip(self.names, grades, strict=True) if g}
        given = {n: g for n, g in given.items() if math.isfinite(g.reward)}
        self.graded |= bool(given)
        if self.named:
            sources = [name for name in self.named if name in given][:1]
        else:
            sources = [name for name, grade in given.items() if grade.verdict.outcome != "unknown"]
            if not sources and self.lone:
                sources = list(given)
        if len(sources) > 1:
            raise InputError(
                f"{' and '.join(sources)} each say which responses are correct. Choose one with "
                f"--verdict-from {_either(sources)}."
            )
        return self._verdict_of(sources[0], given[sources[0]]) if sources else Verdict("unscored")

    def settle(self) -> bool:
        """Pool what all ranks have seen, and return whether there are verdicts.

        Every rank must call this after each round of grading. It raises NoVerdicts if there are
        none and something needs them.
        """
        for state in distributed.gather(self.state_dict()):
            self.load_state_dict(state)
        unclear = [name for name, values in self.values.items() if not is_binary(values)]
        silent = self.graded and not (self.named or self.stated or self.values)
        self.absent |= bool(unclear or silent)
        distributed.once(self._announce)()
        if self.absent and (self.needed_by or self.named):
            who = self.needed_by or "--verdict-from"
            message = f"{who} needs to know which responses are correct. {self._advice()}"
            raise distributed.met_by_all(NoVerdicts(message))
        return not self.absent

    def describe(self) -> str | None:
        """Return a description of the rule for the user, or None until the rule is known."""
        if self.absent:
            return f"No accuracy or pass@k is reported. {self._advice()}"
        meanings = []
        for name in self.named or sorted(self.stated | self.values.keys()):
            if name == self.built_in:
                meanings.append(f"the built-in verifier ({name}) accepts it")
            elif name in self.stated:
                meanings.append(f"{name} says so in its `correct` or `acc` key")
            elif self.threshold is None:
                meanings.append(f"{name} gives it 1")
            else:
                meanings.append(f"{name} gives it {self.threshold:g} or more")
        if not meanings or not (self.graded or self.by_built_in):
            return None
        return f"A response is correct if {'; where that does not apply, if '.join(meanings)}."

    def state_dict(self) -> State:
        """Return what has been seen of the rewards, in a form that JSON can hold."""
        values = {name: sorted(seen) for name, seen in self.values.items()}
        flags = {"graded": self.graded, "absent": self.absent}
        return {"stated": sorted(self.stated), "values": values, **flags}

    def load_state_dict(self, state: State) -> None:
        """Merge `state` into what this rule has seen. Nothing is replaced."""
        self.stated |= set(state["stated"])
        for name, seen in state["values"].items():
            self.values.setdefault(name, set()).update(seen)
        self.graded, self.absent = self.graded or state["graded"], self.absent or state["absent"]

    def _verdict_of(self, name: str, grade: Grade) -> Verdict:
        if grade.verdict.outcome != "unknown":
            self.stated.add(name)
            return grade.verdict
        if self.threshold is None:
            seen = self.values.setdefault(name, set())
            if is_binary(seen):
                seen.add(grade.reward)
        correct = grade.reward >= (1 if self.threshold is None else self.threshold)
        return Verdict("correct") if correct else Verdict("wrong", grade.verdict.error_class)

    def _announce(self) -> None:
        before, self._announced = self._announced, self.state_dict()
        if before != self._announced:
            withdrawn = bool(self.absent and before and before["graded"] and not before["absent"])
            self._show(withdrawn)
            for listener in self.on_change:
                listener(withdrawn)

    def _show(self, withdrawn: bool) -> None:
        earlier, self._shown = self._shown, self.describe()
        if self._shown in (None, earlier):
            return
        if not self.absent:
            logger.info(self._shown)
        elif not (self.needed_by or self.named):  # otherwise `settle` raises an error
            logger.warning(
                f"{self._shown} Those so far are withdrawn." if withdrawn else self._shown
            )

    def _advice(self) -> str:
        for name, seen in self.values.items():
            if not is_binary(seen):
                return (
                    f"The values of {name} ({', '.join(f'{value:g}' for value in sorted(seen))}) "
                    f"are not just 0 and 1: name the lowest correct one with --verdict-threshold."
                )
        return (
            f"Name the reward that says what is correct with --verdict-from {_either(self.names)}, "
            f"and add --verdict-threshold unless it gives only 0 and 1."
        )


def _either(names: Sequence[str]) -> str:
    return " or ".join(names)
