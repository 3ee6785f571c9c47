"""`--reward`: one or more verifiers, weighted and added up."""

import asyncio
import math
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any

from outrider import distributed, fingerprints
from outrider.config.fields import BUILT_IN_REWARDS
from outrider.config.grading import GradingConfig
from outrider.rewards.choice import ChoiceVerifier
from outrider.rewards.code import CodeVerifier
from outrider.rewards.countdown import CountdownVerifier
from outrider.rewards.function import RewardFunction, TrainerState
from outrider.rewards.gym import GymVerifier
from outrider.rewards.math_answers import MathVerifier
from outrider.rewards.ordered_lists import OrderedList, with_square_brackets
from outrider.rewards.text import TextVerifier
from outrider.rewards.verdicts import VerdictRule, reward_names, verdict_names
from outrider.rewards.verifier import Attempt, BuiltIn, Grade, Pending, Verifier
from outrider.types import Verdict

REVISION = 2
"""The version of the built-in verifiers. Raise it when a verdict may change, so none is reused."""
VERIFIERS: dict[str, Callable[[GradingConfig], BuiltIn]] = {
    "math": lambda config: MathVerifier(workers=config.grading_workers),
    "choice": lambda config: ChoiceVerifier(),
    "text": lambda config: TextVerifier(),
    "code": lambda config: CodeVerifier(config.code, config.grading_workers),
    "gym": lambda config: GymVerifier(config.code, config.grading_workers),
    "countdown": lambda config: CountdownVerifier(),
}


class ByDomain(BuiltIn):
    """Passes each attempt to the built-in verifier for its problem's domain."""

    def __init__(self, config: GradingConfig, domains: Collection[str]) -> None:
        super().__init__()
        self.verifiers = {domain: VERIFIERS[domain](config) for domain in domains}

    def start(self, attempt: Attempt) -> Pending:
        if isinstance(attempt.problem.checks, OrderedList):
            attempt = with_square_brackets(attempt)
        return self.verifiers[attempt.problem.domain].start(attempt)

    def close(self) -> None:
        for verifier in self.verifiers.values():
            verifier.close()


class Rewards(Verifier):
    """All of a run's rewards as one verifier.

    A response's reward is the weighted sum of the rewards that apply to it, and `rule` decides its
    verdict.
    """

    def __init__(
        self,
        config: GradingConfig,
        domains: Collection[str],
        columns: Collection[str],
    ) -> None:
        self.state = TrainerState()
        self.weights = config.reward_weights or [1.0] * len(config.reward)
        self.names = reward_names(config.reward)
        named, threshold = verdict_names(config), config.verdict_threshold
        self.rule = VerdictRule(self.names, self.weights, config.built_in, named, threshold)
        functions = [
            None if each in BUILT_IN_REWARDS else RewardFunction(each, config, columns, self.state)
            for each in config.reward
        ]
        self.functions = {name: f for name, f in zip(self.names, functions, strict=True) if f}
        self.built_in = ByDomain(config, domains) if config.built_in else None
        self.graders: list[Any] = [function or self.built_in for function in functions]
        self.grades_groups_alone = not any(functions)
        self.read_environments = any(f.reads_environments for f in self.functions.values())
        """Whether a reward may read environments, and so cannot grade a stored episode again."""
        self.conditions: dict[str, Any] = {
            "reward": self.names,
            "reward_weights": self.weights,
            "verdict_from": self.rule.named,
            "verdict_threshold": threshold,
            "reward_code": distributed.once(self._code_fingerprints)(),
        }
        """Everything that decides a grade, apart from the problem and the response."""
        if self.built_in:
            self.conditions["verifier_revision"] = REVISION
        if self.built_in and {"code", "gym"} & set(domains):
            limits = {"seconds", "memory_mb", "output_mb", "partial_credit", "python"}
            self.conditions["code"] = config.code.model_dump(include=limits)
        self.fingerprint = fingerprints.of_data(self.conditions)
        # One event loop serves the whole run, since a client that an async reward keeps between
        # calls is bound to its loop.
        self.loop: asyncio.AbstractEventLoop | None = None
        if any(function and function.is_async for function in functions):
            self.loop = asyncio.new_event_loop()
            threading.Thread(target=self.loop.run_forever, daemon=True).start()

    @classmethod
    def for_examples(cls, config: GradingConfig, examples: Sequence[Any]) -> "Rewards":
        """Build the rewards for the domains and the columns that these examples have."""
        columns = set(chain.from_iterable(example.columns for example in examples))
        if any(example.answer is not None for example in examples):
            columns.add("answer")
        return cls(config, {example.domain for example in examples}, columns)

    def begin(self, attempts: Sequence[Attempt]) -> None:
        if self.built_in:
            self.built_in.begin(attempts)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        running: dict[int, Future[Any]] = {
            index: asyncio.run_coroutine_threadsafe(grader.grade_async(attempts), self.loop)
            for index, grader in enumerate(self.graders)
            if self.loop and getattr(grader, "is_async", False)
        }
        try:
            columns = [
                running[index].result() if index in running else grader.grade(attempts)
                for index, grader in enumerate(self.graders)
            ]
        finally:
            for future in running.values():
                future.cancel()
        if self.graders == [self.built_in] and self.weights == [1]:
            return columns[0]
        return [self._total(grades) for grades in zip(*columns, strict=True)]

    def refuse_text_alone(self) -> None:
        """Raise InputError if a reward needs token ids, which responses from text do not have."""
        for function in self.functions.values():
            function.refuse_text_alone()

    def settle(self) -> bool:
        return self.rule.settle()

    def close(self) -> None:
        for function in self.functions.values():
            function.fingerprint.close()
        if self.built_in:
            self.built_in.close()
        if self.loop:
            self.loop.call_soon_threadsafe(self.loop.stop)

    def _code_fingerprints(self) -> dict[str, str]:
        return {name: function.fingerprint.value for name, function in self.functions.items()}

    def _total(self, grades: Sequence[Grade | None]) -> Grade:
        if not any(grades):
            return Grade(math.nan, Verdict("unscored"))
        total, extras = 0.0, {}
        for grade, name, weight in zip(grades, self.names, self.weights, strict=True):
            if not grade:
                continue
            total += weight * grade.reward if weight else 0.0
            if self.weights != [1]:  # otherwise it is the total
                extras[str(name)] = grade.reward
            extras |= {f"{name}/{key}": value for key, value in grade.extras.items()}
        return Grade(total, self.rule.verdict(grades), extras)
