"""A user's reward function, called as TRL calls it: once per round, on the main thread."""

import inspect
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from outrider.errors import InputError
from outrider.types import Problem, Verdict
from outrider.user_code import describe_object, load_object
from outrider.verifiers.verifier import Attempt, Grade, Verifier

OURS = ("prompts", "completions", "completion_ids")


class FunctionVerifier(Verifier):
    def __init__(self, reward: Any, problems: Sequence[Problem]) -> None:
        self.name = reward if isinstance(reward, str) else describe_object(reward)
        self.function = load_object(reward) if isinstance(reward, str) else reward
        if not callable(self.function) or inspect.iscoroutinefunction(self.function):
            raise InputError(f"The reward {self.name} is not a plain function.")
        columns = {name for problem in problems for name in problem.columns} - {"prompt"}
        if any(problem.answer is not None for problem in problems):
            columns.add("answer")
        self.arguments = self._accepted([*OURS, *sorted(columns - set(OURS))])

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade | None]:
        arguments = {name: [_argument(name, a) for a in attempts] for name in self.arguments}
        results: Any = self.function(**arguments)
        if not isinstance(results, Sized) or len(results) != len(attempts):
            got = len(results) if isinstance(results, Sized) else f"a {type(results).__name__}"
            raise InputError(
                f"The reward {self.name} must return a list with one result per completion. "
                f"For {len(attempts)} completions it returned {got}."
            )
        return list(map(self._read, results))  # type: ignore[call-overload]

    def _accepted(self, available: list[str]) -> list[str]:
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

    def _read(self, result: Any) -> Grade | None:
        fields = result if isinstance(result, Mapping) else {"score": result}
        try:
            if fields["score"] is None:
                return None
            score = float(fields["score"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The reward {self.name} returned {result!r:.80}. A result is a number, None, "
                f"or a dict with a `score`."
            ) from error
        if fields.get("correct", score >= 1):
            return Grade(score, Verdict("correct"))
        error_class = fields.get("error_class")
        return Grade(score, Verdict("wrong", None if error_class is None else str(error_class)))


def _argument(name: str, attempt: Attempt) -> Any:
    problem = attempt.problem
    if name == "prompts":
        return problem.prompt
    if name == "completions":
        chat = not isinstance(problem.prompt, str)
        return [{"role": "assistant", "content": attempt.text}] if chat else attempt.text
    if name == "completion_ids":
        return attempt.completion.tokens.tolist()
    return problem.columns.get(name, problem.answer if name == "answer" else None)
