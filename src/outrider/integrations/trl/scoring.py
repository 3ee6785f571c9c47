"""Reading what a `GRPOTrainer` samples and how its rewards score it, from all of its processes."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from accelerate.utils import gather_object

from outrider.errors import InputError, NoVerdicts, did_you_mean
from outrider.rewards.verdicts import VerdictRule, reward_names
from outrider.rewards.verifier import Grade
from outrider.types import Completion, Messages, Verdict

ERROR_CLASS = "error_class"
"""The column in which a reward function gives error classes, through TRL's `log_extra`."""


class Scored(NamedTuple):
    """One completion, with the value of each reward function. NaN means that one did not apply."""

    prompt: str | Messages
    completion: Completion
    """Its log-probs and entropies are NaN, as TRL does not keep them."""
    text: str
    error_class: str | None
    values: list[float]


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of an object while inside the context."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


@contextmanager
def recording(trainer: Any) -> Iterator[list[Scored]]:
    """Collect every completion that the trainer scores, in the order of its gathered rewards.

    Every process gets them all, because a group can straddle processes.
    """
    calculate, scored = trainer._calculate_rewards, list[Scored]()
    ends = {*trainer.eos_token_ids, trainer._tokenizer.pad_token_id}

    def calculate_and_record(inputs: Any, prompts: Any, completions: Any, token_ids: Any) -> Any:
        rewards = calculate(inputs, prompts, completions, token_ids)
        classes = trainer._pending_extra_logs.get(ERROR_CLASS) or [None] * len(prompts)
        local = [
            (plain_prompt(prompt), ids, _reply(completion))
            for prompt, ids, completion in zip(prompts, token_ids, completions, strict=True)
        ]
        rows, classes = gather_object(local), gather_object(list(classes))
        if len(classes) != len(rows):
            raise InputError(
                f"log_extra gave {len(classes)} values of {ERROR_CLASS} for {len(rows)} "
                f"completions. Only one reward function may give it, with one value for each."
            )
        for (prompt, ids, text), error, values in zip(rows, classes, rewards.tolist(), strict=True):
            unknown = np.full(len(ids), np.nan)
            completion = Completion(np.array(ids), unknown, unknown, ids[-1] in ends)
            error_class = None if error is None else str(error)
            scored.append(Scored(prompt, completion, text, error_class, values))
        return rewards

    with replaced(trainer, _calculate_rewards=calculate_and_record):
        yield scored


class SilentRule(VerdictRule):
    """A rule that does not announce itself, as every process has one and they take no flags."""

    def describe(self) -> None:
        return None


class Grader:
    """Turns the values of a trainer's reward functions into a reward and a verdict."""

    def __init__(
        self, trainer: Any, verdict_from: Any, threshold: float | None, needed_by: str | None
    ) -> None:
        # A dot in a reward model's name would be read as that of a module.
        self.names = reward_names([name.replace(".", "_") for name in trainer.reward_func_names])
        self.weights: list[float] = trainer.reward_weights.tolist()
        sources = verdict_from if isinstance(verdict_from, list | tuple) else [verdict_from]
        named = [self._name_of(each, trainer.reward_funcs) for each in sources if each is not None]
        # TRL's rewards are float32, in which 0.7 is just below the float64 0.7.
        rounded = None if threshold is None else float(np.float32(threshold))
        with as_keywords():
            self.rule = SilentRule(self.names, self.weights, None, named, rounded)
        self.rule.needed_by = needed_by
        if needed_by and not (self.rule.named or self.rule.lone):
            raise NoVerdicts(
                f"{needed_by} needs to know which responses are correct. Name the reward that says "
                f"so with verdict_from: {' or '.join(self.names)}."
            )
        self.has_verdicts = True
        self.conditions = {
            "reward": self.names,
            "reward_weights": self.weights,
            "verdict_from": self.rule.named,
            "verdict_threshold": threshold,
        }

    def grade(self, scored: Sequence[Scored]) -> list[Grade]:
        """Return the grades. Raises NoVerdicts if verdicts are needed and the rewards give none."""
        grades = list(map(self._grade, scored))
        with as_keywords():
            self.has_verdicts = self.rule.settle()
        return grades

    def _grade(self, scored: Scored) -> Grade:
        unknown = Verdict("unknown", scored.error_class)
        parts = [None if math.isnan(value) else Grade(value, unknown) for value in scored.values]
        if not any(parts):
            return Grade(math.nan, Verdict("unscored"))
        total = sum(w * part.reward for w, part in zip(self.weights, parts, strict=True) if part)
        return Grade(total, self.rule.verdict(parts))

    def _name_of(self, source: Any, functions: list[Any]) -> str:
        if source in functions:
            return self.names[functions.index(source)]
        if source not in self.names:
            raise InputError(
                f"verdict_from={source!r:.60} is not among the trainer's rewards, which are "
                f"{', '.join(self.names)}.{did_you_mean(str(source), self.names)}"
            )
        return source


@contextmanager
def as_keywords() -> Iterator[None]:
    """Reword errors that name flags, such as --verdict-from, for a caller who passes keywords."""
    try:
        yield
    except InputError as error:
        text = re.sub(r"--([a-z][\w.-]*)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise type(error)(text.replace("group_size", "num_generations")) from None


def plain_prompt(prompt: str | Messages) -> str | Messages:
    """Return a prompt whose messages hold only their role and their text."""
    if isinstance(prompt, str):
        return prompt
    return [{"role": message["role"], "content": _text(message)} for message in prompt]


def _reply(completion: str | Messages) -> str:
    if isinstance(completion, str):
        return completion
    return "\n".join(_text(each) for each in completion if each.get("role") != "tool")


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text") or "" for p in content)
