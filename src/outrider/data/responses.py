"""Reading existing responses: the user's own rows, a benchmark's samples, TRL and verl dumps."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from outrider import fingerprints
from outrider.config.grading import ResponsesConfig
from outrider.data import code_tasks, columns
from outrider.data.column_mapping import ColumnMapping, RawExample, prompt_of, text_of
from outrider.data.columns import cell, find, missing
from outrider.data.dataset import read_tables
from outrider.data.files import Row
from outrider.data.overlap import Index
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.rewards.verdicts import VerdictRule
from outrider.rewards.verifier import Attempt, Grade, Verifier
from outrider.types import Completion, Problem, Verdict

IDS = ("task_id", "unique_id", "problem_id", "question_id", "id")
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


def unread_problem(example: RawExample) -> Problem:
    """Return the example as a `Problem` without tokens, for grading text from elsewhere."""
    thinking = isinstance(example.prompt, str) and example.prompt.rstrip().endswith("<think>")
    return Problem(
        example.prompt,
        example.answer,
        NOTHING,
        example.columns,
        thinking,
        example.domain,
        example.checks,
    )


def text_attempt(problem: Problem, text: str, finished: bool) -> Attempt:
    """Return an `Attempt` for a response that is only text, with no token ids."""
    return Attempt(problem, Completion(NOTHING, NOTHING, NOTHING, finished), text)  # type: ignore[arg-type]


class Problems:
    """The problems of --data, in which responses without a reference answer look theirs up."""

    def __init__(self, sources: list[Any], config: ResponsesConfig) -> None:
        self.tables = read_tables(sources, "test", config)
        self.items: list[RawExample] = []
        for table in self.tables:
            mapping = ColumnMapping(table, config)
            read = (mapping.read(number, row) for number, row in table.rows.items())
            self.items += [example for example in read if isinstance(example, RawExample)]
        self.by_text = Index(self.items)
        self.by_id: dict[tuple[str, str], RawExample | None] = {}
        for example in self.items:
            for key in _ids(example.columns):
                # An id that several problems share identifies none of them.
                self.by_id[key] = None if key in self.by_id else example

    def find(self, row: Row, prompt: Any) -> RawExample | str:
        """Return a row's problem, or the reason why there is none.

        The longest problem that the prompt contains wins. Failing that, the row is matched by id.
        """
        found = self.by_text.within(text_of(prompt)) if prompt else []
        by_id = (self.by_id.get(key) for key in _ids(row))
        longest = max(found, key=lambda example: len(example.text), default=None)
        return longest or next(filter(None, by_id), "that match no problem of --data")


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
        problems: Problems | None,
        score_column: str | None = None,
        may_trust_scores: bool = False,
    ) -> None:
        self.table, self.problems = table, problems
        self.response = find(table, columns.RESPONSE, config.response_column, "--response-column")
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
        self.mapping = (
            None if problems or self.score else ColumnMapping(rest, config, needs_prompt=False)
        )

    def __iter__(self) -> Iterator[Answered]:
        assert self.response
        last: tuple[Any, RawExample | str] = (None, "")
        for number, row in self._distinct_rows():
            texts = _texts(cell(row, self.response))
            # The responses to a problem are usually consecutive, so it is parsed once for them all.
            if (rest := {**row, self.response: None}) != last[0]:
                last = rest, self._example(number, row)
            reasons = _per_response(row.get("finish_reason"), len(texts))
            finished = [
                reason != "length" and row.get("finished") is not False for reason in reasons
            ]
            scores = _per_response(cell(row, self.score), len(texts)) if self.score else None
            example = last[1] if texts else f"with no text in {self.response}"
            yield Answered(row, number, example, texts, finished, scores)

    def _distinct_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each response once, though lm-evaluation-harness logs it once per filter."""
        if not {"doc_id", "filter"} <= set(self.table.columns):
            yield from self.table.rows.items()
            return
        firsts: dict[str, Row] = {}
        for number, row in self.table.rows.items():
            first = firsts.setdefault(str((row.get("doc_id"), row.get("doc_hash"))), row)
            if first.get("filter") == row.get("filter"):
                yield number, row
            elif any(cell(first, c) != cell(row, c) for c in (self.response, self.score) if c):
                raise InputError(
                    f"{self.table.name}, row {number}: one response is logged under the filters "
                    f"{first.get('filter')} and {row.get('filter')}, which differ on it. Evaluate "
                    f"each apart with --split-by filter."
                )

    def _example(self, number: int, row: Row) -> RawExample | str:
        if self.mapping:
            example = self.mapping.read(number, row)
            if isinstance(example, str) or example.prompt:
                return example
            return example._replace(prompt=_stand_in_prompt(row))
        prompt = prompt_of(cell(row, self.prompt)) if self.prompt else None
        if self.problems:
            return self.problems.find(row, prompt)
        return RawExample(
            prompt or _stand_in_prompt(row), None, row, "own", None, self.table.name, number
        )


def _ids(row: Row) -> list[tuple[str, str]]:
    return [(name, str(row[name])) for name in IDS if row.get(name) is not None]


def _stand_in_prompt(row: Row) -> str:
    """Return the row's id, which stands in for the prompt in a row that has none."""
    return next((f"{name} {value}" for name, value in _ids(row)), "")


def _texts(value: Any) -> list[str]:
    if isinstance(value, list):
        if value and isinstance(value[-1], dict):  # one response, as chat messages
            return [str(value[-1].get("content") or "")]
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
