"""Reading existing responses: the user's own rows, a benchmark's samples, TRL and verl dumps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from outrider import fingerprints
from outrider.config.grading import ResponsesConfig
from outrider.data import code_tasks, columns, lm_eval
from outrider.data.chat_markup import thinking_of
from outrider.data.column_mapping import ColumnMapping, RawExample
from outrider.data.columns import cell, find, missing
from outrider.data.dataset import read_tables
from outrider.data.files import Row
from outrider.data.matching import Match, Matcher, ids_of
from outrider.data.messages import prompt_of
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.rewards.verdicts import VerdictRule
from outrider.rewards.verifier import Attempt, Grade, Verifier
from outrider.types import Completion, Messages, Problem, Verdict

OTHERS = ("tool", "ipython", "function", "user")
"""The roles in a response's chat whose messages the model did not write."""
SCORES = (("correct", "is_correct", "acc", "passed"), ("score", "reward"))
NOTHING = np.empty(0, np.int32)


class Answered(NamedTuple):
    """One row of a response file: its problem and the responses to it."""

    row: Row
    number: int
    example: RawExample | str
    """The problem, or the reason why the row has none."""
    texts: list[str]
    finished: list[bool]
    scores: list[Any] | None
    doubt: str | None = None
    """Why the row's problem may not be the one that it answers."""
    document: str | None = None
    """What tells the problem from others with the same text, if anything does."""
    asked: str | Messages | None = None
    """The prompt that the row says the model was sent, which may differ from the problem's."""

    def attempts(self, problem: Problem) -> list[Attempt]:
        """Return the responses as attempts at `problem`, inside any reasoning that was opened."""
        assert isinstance(self.example, RawExample)
        if self.asked and self.asked != problem.prompt:
            sent = unread_problem(self.example._replace(prompt=self.asked))
            if sent.opens_thinking or self.asked == self.example.prompt:
                problem = replace(sent, prompt=problem.prompt, columns=problem.columns)
        replies = zip(self.texts, self.finished, strict=True)
        return [text_attempt(problem, *reply) for reply in replies]


def unread_problem(example: RawExample) -> Problem:
    """Return the example as a `Problem` without tokens, for grading text from elsewhere."""
    thinking, markers = thinking_of(example.prompt)
    return Problem(
        example.prompt,
        example.answer,
        NOTHING,
        example.columns,
        thinking,
        example.domain,
        example.checks,
        thinking_markers=markers,
    )


def text_attempt(problem: Problem, text: str, finished: bool) -> Attempt:
    """Return an `Attempt` for a response that is only text, with no token ids."""
    return Attempt(problem, Completion(NOTHING, NOTHING, NOTHING, finished), text)  # type: ignore[arg-type]


def read_matcher(sources: list[Any], config: ResponsesConfig) -> Matcher:
    """Read the problems of --data, in which responses look theirs up."""
    examples, unread = [], []
    for table in read_tables(sources, "test", config):
        mapping = ColumnMapping(table, config)
        for number, row in table.rows.items():
            if isinstance(example := mapping.read(number, row), RawExample):
                examples.append(example)
            else:
                prompt = prompt_of(cell(row, mapping.prompt)) if mapping.prompt else None
                unread.append(RawExample(prompt or "", None, row, "own", None, table.name, number))
    return Matcher(examples, unread, [name.lower() for name in config.ignore_columns])


class ResponseTable:
    """A table of responses. Iterating over it yields an `Answered` for each row.

    The reference answers come from `problems`, or else from the table's own columns. Stored scores
    are used if `score_column` is given, or if `may_trust_scores` is set and there is nothing to
    grade against.
    """

    def __init__(
        self,
        table: Table,
        config: ResponsesConfig,
        problems: Matcher | None,
        score_column: str | None = None,
        may_trust_scores: bool = False,
    ) -> None:
        self.given, self.is_log = table, lm_eval.is_log(table)
        named = config.response_column
        if self.is_log:
            table = lm_eval.unpacked(table)
            named = named or find(table, [[lm_eval.RESPONSES]])
        self.table, self.problems = table, problems
        self.response = find(table, columns.RESPONSE, named, "--response-column")
        if not self.response:
            raise missing(table, "response", "Name it with --response-column.")
        self.prompt = find(table, columns.PROMPT, config.prompt_column)
        # Hide the response column, whose name (such as `solution`) could be taken for the answer's.
        rest = Table(table.name, table.rows, table.from_sheet)
        rest.columns = [column for column in table.columns if column != self.response]
        gradable = (
            problems
            or not config.built_in
            or find(rest, columns.ANSWER, config.answer_column)
            or find(rest, columns.OPTIONS, config.options_column)
            or code_tasks.test_columns(rest, config.tests_column)
        )
        trusts = score_column or (may_trust_scores and not gradable)
        self.score = _score_column(table, score_column) if trusts else None
        if not (gradable or self.score):
            raise missing(table, "answer", "Name it with --answer-column, or give the --data.")
        self.mapping = None
        if not (problems or self.score):
            if self.is_log and config.built_in and not config.answer_column:
                config = config.model_copy(update={"answer_column": lm_eval.answer_column(rest)})
            self.mapping = ColumnMapping(rest, config, needs_prompt=False)
        if problems:
            problems.learn_templates(map(self._prompt, table.rows.values()))

    def __iter__(self) -> Iterator[Answered]:
        assert self.response
        last: tuple[Any, Match] = (None, Match(""))
        rows: Iterable[tuple[int, Row]] = self.table.rows.items()
        if self.is_log:
            rows = lm_eval.distinct_rows(self.table, [c for c in (self.response, self.score) if c])
        for number, row in rows:
            texts = _texts(cell(row, self.response))
            # The responses to a problem are usually consecutive, so it is parsed once for them all.
            if (rest := {**row, self.response: None}) != last[0]:
                last = rest, self._match(number, row)
            reasons = _per_response(row.get("finish_reason"), len(texts))
            finished = [
                reason != "length" and row.get("finished") is not False for reason in reasons
            ]
            scores = _per_response(cell(row, self.score), len(texts)) if self.score else None
            example, doubt = last[1] if texts else Match(f"with no text in {self.response}")
            document = lm_eval.document_of(row) if self.is_log else None
            given = self.given.rows[number]
            asked = (self.is_log and lm_eval.request_of(row)) or self._prompt(row)
            yield Answered(given, number, example, texts, finished, scores, doubt, document, asked)

    def _prompt(self, row: Row) -> str | Messages | None:
        prompt = prompt_of(cell(row, self.prompt)) if self.prompt else None
        return prompt or (lm_eval.request_of(row) if self.is_log else None)

    def _match(self, number: int, row: Row) -> Match:
        name = self.table.name
        if self.problems:
            return self.problems.match(row, self._prompt(row), f"{name}, row {number}")
        if self.mapping:
            example = self.mapping.read(number, row)
        else:
            example = RawExample(self._prompt(row) or "", None, row, "own", None, name, number)
        if isinstance(example, str) or example.prompt:
            return Match(example)
        return Match(example._replace(prompt=self._stand_in_prompt(row)))

    def _stand_in_prompt(self, row: Row) -> str:
        """Return what stands in for the prompt in a row that has none, which is usually its id."""
        if self.is_log:
            return lm_eval.request_of(row) or f"doc {lm_eval.document_of(row)}"
        return next((f"{name} {value}" for name, value in ids_of(row)), "")


def _texts(value: Any) -> list[str]:
    if isinstance(value, list):
        if value and isinstance(value[-1], dict):  # one response, as chat messages
            own = (
                m for m in reversed(value) if isinstance(m, dict) and m.get("role") not in OTHERS
            )
            return [str(next(own, {}).get("content") or "")]
        return [text for each in value for text in _texts(each) or [""]]
    return [] if value is None or isinstance(value, dict) else [str(value)]


def _per_response(value: Any, count: int) -> list[Any]:
    if isinstance(value, list) and len(value) == count:
        return value
    return [value if count == 1 else None] * count


def _score_column(table: Table, named: str | None) -> str:
    if column := find(table, SCORES, named):
        return column
    # TRL logs a column for each reward function, under that function's name.
    first = next(iter(table.rows.values()))
    numeric = [name for name, value in first.items() if isinstance(value, float)]
    rewards = [name for name in numeric if name != "advantage"] if "advantage" in first else []
    if len(rewards) != 1:
        candidates = f": {' or '.join(rewards)}" if rewards else ""
        raise InputError(
            f"{table.name} has no answers. Give the problems with --data, or name the column that "
            f"says what is correct with --score-column{candidates}."
        )
    return rewards[0]


class ScoreReader(Verifier):
    """A verifier that gives each response the score that was stored with it."""

    def __init__(self, column: str, threshold: float | None) -> None:
        self.scores: dict[Completion, Any] = {}
        self.rule = VerdictRule([f"the column {column}"], [1.0], None, [], threshold)
        self.conditions = {"score_column": column, "verdict_threshold": threshold}
        self.fingerprint = fingerprints.of_data(self.conditions)

    def settle(self) -> bool:
        return self.rule.settle()

    def expect(self, attempts: list[Attempt], scores: list[Any]) -> None:
        """Register the stored scores of attempts that `grade` will be called with."""
        self.scores.update(zip((attempt.completion for attempt in attempts), scores, strict=True))

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        scores = (_as_number(self.scores.pop(attempt.completion)) for attempt in attempts)
        grades = (Grade(score, Verdict("unknown")) for score in scores)
        return [grade._replace(verdict=self.rule.verdict([grade])) for grade in grades]


def _as_number(score: Any) -> float:
    words = {"true": "1", "false": "0", "none": "nan", "": "nan"}
    try:
        return float(words.get(str(score).lower(), score))
    except (TypeError, ValueError):
        raise InputError(
            f"The score {score!r:.60} is not a number. Check --score-column."
        ) from None
