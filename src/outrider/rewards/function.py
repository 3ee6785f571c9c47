"""A user's reward function, called as TRL or verl would call it."""

import asyncio
import copy
import inspect
import logging
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, cast

import numpy as np

from outrider import console
from outrider.config.grading import GradingConfig
from outrider.errors import InputError
from outrider.rewards.reward_model import ModelScorer, as_reward_model, reward_reference
from outrider.rewards.verifier import Attempt, Grade
from outrider.types import Verdict, with_opening
from outrider.user_code.fingerprint import CodeFingerprint
from outrider.user_code.references import load_object, short_name

logger = logging.getLogger(__name__)

TRL_LISTS = ("prompts", "completions", "completion_ids")
TRL_HELPERS = ("trainer_state", "log_extra", "log_metric")
OF_EPISODES = ("episodes", "environments")
"""The further lists in a run with tools, and in one with an environment."""
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
RETRY_SECONDS = (0.1, 1.0, 4.0)
MOST_CALLS_AT_ONCE = 64
PATIENCE_SECONDS = 10.0
"""A call is reported if it takes this long, and three times as long as any before it."""


@dataclass
class TrainerState:
    """The fields of transformers' class of this name that a reward can depend on."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


class RewardFunction:
    """Wraps a user's reward function, and calls it with the arguments that it asks for.

    A function with a `solution_str` parameter follows verl's convention, and is called once per
    response. Any other follows TRL's, and is called with lists. A call that raises is retried.
    """

    def __init__(
        self, reward: Any, config: GradingConfig, columns: Collection[str], state: TrainerState
    ) -> None:
        self.name = reward if isinstance(reward, str) else short_name(reward_reference(reward))
        self.function: Any = reward
        if model := as_reward_model(reward):
            self.function = ModelScorer(model, config)
        elif isinstance(reward, str):
            self.function = load_object(reward)
        if not callable(self.function):
            raise InputError(f"The reward {self.name} is not a function.")
        self.state, self.longest_seconds = state, 0.0
        self.fingerprint = CodeFingerprint(self.function.fingerprint if model else self.function)
        calls = self.function, type(self.function).__call__
        self.is_async = any(map(inspect.iscoroutinefunction, calls))
        parameters = inspect.signature(self.function).parameters
        self.for_verl = "solution_str" in parameters
        self.needs_token_ids = "completion_ids" in parameters
        own = [*TRL_LISTS, *TRL_HELPERS]
        if getattr(config, "has_episodes", False):
            own += OF_EPISODES if config.has_environment else OF_EPISODES[:1]
        others = sorted({*columns} - {*own, "prompt"})
        self.keywords = self._keywords_to_pass(VERL if self.for_verl else [*own, *others])
        self.reads_environments = config.has_environment and "environments" in self.keywords

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade | None]:
        """Return a grade for each attempt, or None where the function returned None."""
        calls, logged = self._calls(attempts)
        with self._warning_if_slow():
            results = [_retried(call) for call in calls]
        return self._grades(results, logged, len(attempts))

    async def grade_async(self, attempts: Sequence[Attempt]) -> list[Grade | None]:
        """Grade with an async function, running up to MOST_CALLS_AT_ONCE calls concurrently."""
        calls, logged = self._calls(attempts)
        semaphore = asyncio.Semaphore(MOST_CALLS_AT_ONCE)
        with self._warning_if_slow():
            results = await asyncio.gather(*(_retried_async(call, semaphore) for call in calls))
        return self._grades(results, logged, len(attempts))

    def refuse_text_alone(self) -> None:
        """Raise InputError if the function needs token ids, which responses from text lack."""
        if self.needs_token_ids:
            raise InputError(
                f"The reward {self.name} takes `completion_ids`, and these responses are text "
                f"alone. Evaluate the model itself with --model, in a new --out."
            )

    @contextmanager
    def _warning_if_slow(self) -> Iterator[None]:
        """Warn if the function seems to hang. It is not stopped, as an LLM judge may be slow."""
        began, done, caller = time.monotonic(), threading.Event(), threading.get_ident()

        def watch(wait: float) -> None:
            while not done.wait(wait):
                frame, seconds = sys._current_frames().get(caller), time.monotonic() - began
                where = ""
                if frame and not self.is_async:
                    where = f", and is at line {frame.f_lineno} of {frame.f_code.co_filename}"
                logger.warning(
                    f"The reward {self.name} has not returned after {seconds:.0f} seconds{where}. "
                    f"Ctrl-C stops here and keeps what is finished.",
                    extra=console.FROM_ANY_RANK,
                )
                wait *= 3

        first_wait = max(PATIENCE_SECONDS, 3 * self.longest_seconds)
        threading.Thread(target=watch, args=[first_wait], daemon=True).start()
        try:
            yield
        finally:
            done.set()
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)

    def _calls(self, attempts: Sequence[Attempt]) -> tuple[list[Any], dict[str, list[Any]]]:
        """Return the calls to make, and the dict that collects what they log.

        A verl function takes one response per call, and a TRL function takes them all in one.
        """
        logged: dict[str, list[Any]] = defaultdict(list)
        if self.for_verl:
            return [partial(self._call_as_verl, attempt) for attempt in attempts], logged
        keywords = self.keywords
        if not all(len(attempt.completion.tokens) for attempt in attempts):
            self.refuse_text_alone()
            keywords = [name for name in keywords if name != "completion_ids"]
        helpers = {
            "trainer_state": replace(self.state),
            "log_extra": lambda column, values: logged[column].extend(values),
            "log_metric": lambda name, value: logged.update({name: [value] * len(attempts)}),
        }

        def call() -> Any:
            logged.clear()
            lists = {
                name: [_for_trl(name, attempt) for attempt in attempts]
                for name in keywords
                if name not in helpers
            }
            wanted_helpers = {name: helpers[name] for name in keywords if name in helpers}
            return self.function(**lists, **wanted_helpers)

        return [call], logged

    def _call_as_verl(self, attempt: Attempt) -> Any:
        return self.function(**{name: _copied(_for_verl(name, attempt)) for name in self.keywords})

    def _grades(
        self, returned: list[Any], logged: dict[str, list[Any]], count: int
    ) -> list[Grade | None]:
        results: Any = returned if self.for_verl else returned[0]
        listed = isinstance(results, Sized) and not isinstance(results, Mapping | str | bytes | set)
        if not listed or getattr(results, "ndim", 1) == 0 or len(results) != count:
            got = len(results) if isinstance(results, list) else f"a {type(results).__name__}"
            raise InputError(
                f"The reward {self.name} must return a list with one result per completion. "
                f"For {count} completions it returned {got}."
            )
        grades = []
        for i, result in enumerate(cast(list[Any], results)):
            extras = {key: values[i] for key, values in logged.items() if i < len(values)}
            grades.append(self._grade_of(result, extras))
        return grades

    def _keywords_to_pass(self, available: Sequence[str]) -> list[str]:
        parameters = inspect.signature(self.function).parameters
        for name, parameter in parameters.items():
            collects = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not collects and parameter.default is parameter.empty and name not in available:
                raise InputError(
                    f"The reward {self.name} takes `{name}`, which is not a column of the data. "
                    f"It can take {', '.join(available)}."
                )
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        return [name for name in available if takes_all or name in parameters]

    def _grade_of(self, result: Any, logged: dict[str, Any]) -> Grade | None:
        fields = dict(result) if isinstance(result, Mapping) else {"score": result}
        try:
            if (score := fields.pop("score")) is None:
                return None
            if isinstance(score, str | bytes):
                raise TypeError(score)
            score = float(score)
        except (KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"The reward {self.name} returned {result!r:.80}. A result is a number, None, "
                f"or a dict with a `score`."
            ) from error
        correct, error_class = fields.pop("correct", None), fields.pop("error_class", None)
        if correct is not None and (np.ndim(correct) or correct not in (True, False)):
            raise InputError(
                f"The reward {self.name} returned `correct`: {correct!r:.60}. It is True or False."
            )
        # verl reports accuracy as `acc`, beside a score that may be shaped.
        accuracy = fields.get("acc")
        if correct is None and isinstance(accuracy, Real | np.bool_) and 0 <= float(accuracy) <= 1:
            correct = accuracy == 1
        if correct:
            return Grade(score, Verdict("correct"), logged | fields)
        error_class = None if error_class is None else str(error_class)
        verdict = Verdict("unknown" if correct is None else "wrong", error_class)
        return Grade(score, verdict, logged | fields)


def _copied(value: Any) -> Any:
    """Copy an argument, so that a function that mutates it does not change the problem."""
    if isinstance(value, dict):
        return {key: _copied(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(each if type(each) in (str, int) else _copied(each) for each in value)
    return copy.deepcopy(value) if isinstance(value, set | bytearray | np.ndarray) else value


def _retried(call: Any) -> Any:
    for seconds in RETRY_SECONDS:
        try:
            return call()
        except Exception:
            time.sleep(seconds)
    return call()


async def _retried_async(call: Any, semaphore: asyncio.Semaphore) -> Any:
    async with semaphore:
        for seconds in RETRY_SECONDS:
            try:
                return await call()
            except Exception:
                await asyncio.sleep(seconds)
        return await call()


def _for_trl(name: str, attempt: Attempt) -> Any:
    problem, episode = attempt.problem, attempt.completion.episode
    if name == "prompts":
        return _copied(with_opening(problem.prompt, episode.opening if episode else ""))
    if name == "completions":
        if isinstance(problem.prompt, str):
            return attempt.text
        reply = [{"role": "assistant", "content": attempt.text}]
        return _copied(episode.messages) if episode else reply
    if episode and name == "episodes":
        return episode
    if episode and name == "environments" and episode.environment is not None:
        return episode.environment
    if name == "completion_ids":
        return attempt.completion.tokens.tolist()
    return _copied(problem.columns.get(name, problem.answer if name == "answer" else None))


def _for_verl(name: str, attempt: Attempt) -> Any:
    columns = attempt.problem.columns
    if name == "solution_str":
        return attempt.text
    if name == "ground_truth":
        return (columns.get("reward_model") or {}).get(name, attempt.problem.answer)
    return dict(columns.get(name) or {}) if name == "extra_info" else columns.get(name)
