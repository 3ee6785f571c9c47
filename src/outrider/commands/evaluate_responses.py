"""`outrider eval --responses`: evaluating responses that exist already."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from outrider import console
from outrider.config.commands import EvalConfig
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset, bulk_allocation, read_tables
from outrider.data.matching import identity
from outrider.data.responses import (
    Answered,
    ResponseTable,
    ScoreReader,
    read_matcher,
    unread_problem,
)
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.evaluation.eval_sets import split
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.evaluator import Evaluator
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def evaluate_responses(config: EvalConfig, folder: RunFolder) -> Iterator[Evaluation]:
    """Grade the responses, or read their scores, and yield an evaluation per step and set."""
    with bulk_allocation():
        found, score_column, caveats = _responses_by_evaluation(config)
    names = list(dict.fromkeys(name for _, name in found))
    rewards: Rewards | ScoreReader
    if score_column:
        rewards = ScoreReader(score_column, config.verdict_threshold)
    else:
        firsts = [rows[0].example for problems in found.values() for rows in problems.values()]
        rewards = Rewards.for_examples(config, firsts)
    with closing(rewards):
        if isinstance(rewards, Rewards):
            rewards.refuse_text_alone()
        folder.write_config(config)
        folder.keep_verdict_rule(rewards.rule, rewards.fingerprint)
        for (step, name), by_problem in sorted(found.items(), key=lambda pair: pair[0][0]):
            problems, short = _with_enough_samples(list(by_problem.values()), config)
            items = [
                rows[0].example for rows in problems if isinstance(rows[0].example, RawExample)
            ]
            file = folder.sample_file(step, names.index(name))
            evaluator = Evaluator(config, rewards, file, items)
            with console.activity(f"grading {name}"):
                evaluator.store(_attempts(problems, rewards))
            yield evaluator.conclude(name, step, {}, [*caveats, *short])


def _with_enough_samples(
    problems: list[list[Answered]], config: EvalConfig
) -> tuple[list[list[Answered]], list[str]]:
    """Return the problems to evaluate, and a caveat if --samples has left some out."""
    least = config.samples if "samples" in config.model_fields_set else 1
    problems = problems[: config.limit]
    kept = [rows for rows in problems if sum(len(row.texts) for row in rows) >= least]
    if not kept:
        raise InputError(f"No problem has {least} responses. Lower --samples, or leave it out.")
    if short := len(problems) - len(kept):
        return kept, [f"{short:,} problems have fewer than {least} samples, and were left out."]
    return kept, []


def _responses_by_evaluation(
    config: EvalConfig,
) -> tuple[dict[tuple[int, str], dict[Any, list[Answered]]], str | None, list[str]]:
    """Read the responses, and group them by (step, set name) and then by problem.

    It also returns the column that holds their scores, if one is used, and the caveats.
    """
    problems = read_matcher(config.data, config) if config.data else None
    found: dict[tuple[int, str], dict[Any, list[Answered]]] = defaultdict(lambda: defaultdict(list))
    unread, score_columns = LoadedDataset("", []), set[str | None]()
    tables = read_tables(config.responses, "test", config, config.response_column)
    for table in tables:
        if _is_dump(table, among_others=len(tables) > 1):
            table.label = Path(table.name).resolve().parent.name
    # Every reader is made before any is read, since a template may show only across files.
    readers = [
        (name, ResponseTable(part, config, problems, config.score_column, may_trust_scores=True))
        for table in tables
        for name, part in split(table, config).items()
    ]
    for name, reader in readers:
        table = reader.table
        score_columns.add(reader.score)
        if len(score_columns) > 1:
            raise InputError(
                f"{table.name} would be graded in another way than the files before it. "
                f"Evaluate them apart, or give --data or --score-column for all."
            )
        for each in reader:
            if not isinstance(each.example, RawExample):
                unread.left_out[table.name, each.example].append(each.number)
                continue
            if not each.example.prompt:
                raise InputError(
                    f"{table.name}, row {each.number} has neither a prompt nor an id, so the "
                    f"samples of its problem cannot be told. Name one with --prompt-column."
                )
            if each.doubt:
                unread.flagged[table.name, each.doubt].append(each.number)
            # A user's reward may read any column of --data, so each of its rows stays apart.
            by_row = problems and config.reward != [config.built_in]
            origin = (each.example.source, each.example.number) if by_row else each.document
            problem = identity(each.example), origin
            found[_step_of(each, table.name), name][problem].append(each)
    for note in unread.notes():
        logger.warning(note)
    if not found:
        raise InputError("No response is left.")
    return found, score_columns.pop(), unread.caveats()


def _is_dump(table: Table, among_others: bool) -> bool:
    """Return whether the table is a file of one training step, whose folder then names the set."""
    path = Path(table.name)
    if "step" not in table.columns or not (path.suffix and path.is_file()):
        return False
    steps = {str(row.get("step")) for row in table.rows.values()}
    return len(steps) == 1 and (among_others or bool(re.search(r"\d$", table.label)))


def _step_of(answered: Answered, source: str) -> int:
    """Return a row's training step. Different steps are different models, and are not pooled."""
    value = answered.row.get("step")
    if found := re.fullmatch(r"(?:[A-Za-z_]+-?)?(\d+)(?:\.0*)?", str(value or 0).strip()):
        return int(found[1])
    raise InputError(
        f"{source}, row {answered.number}: its step is {value!r:.40}. That column is read as the "
        f"training step, so make it a whole number, or rename it."
    )


def _attempts(
    problems: list[list[Answered]], rewards: Rewards | ScoreReader
) -> Iterator[list[Attempt]]:
    for rows in problems:
        assert isinstance(rows[0].example, RawExample)
        problem = unread_problem(rows[0].example)
        attempts = [attempt for row in rows for attempt in row.attempts(problem)]
        if isinstance(rewards, ScoreReader):
            rewards.expect(attempts, [score for row in rows for score in row.scores or ()])
        yield attempts
