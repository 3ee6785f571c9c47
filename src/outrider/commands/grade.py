"""`outrider grade`."""

import logging
import math
from collections import Counter
from contextlib import closing

from outrider.config.commands import GradeConfig
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset, read_tables
from outrider.data.files import Row
from outrider.data.responses import ResponseTable, read_matcher, unread_problem
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Grade
from outrider.storage import check_new_file, write_rows

logger = logging.getLogger(__name__)

UNSCORED = {"correct": False, "verdict": "unscored", "error_class": None, "reward": None}


def grade_responses(config: GradeConfig) -> list[Row]:
    """Grade existing responses, and return their rows with the results added."""
    check_new_file(config.out)
    problems = read_matcher(config.data, config) if config.data else None
    tables = read_tables(config.responses, "test", config, config.response_column)
    readers = [ResponseTable(table, config, problems) for table in tables]
    answered = [(reader, each) for reader in readers for each in reader]
    items = [each.example for _, each in answered if isinstance(each.example, RawExample)]
    attempts = []
    for _, each in answered:
        if isinstance(each.example, RawExample):
            attempts += each.attempts(unread_problem(each.example))
    with closing(Rewards.for_examples(config, items)) as rewards:
        grades = iter(rewards.grade(attempts) if attempts else [])
        has_verdicts = rewards.settle()

    rows, counts, noted = [], Counter[str](), LoadedDataset("", [])
    for reader, each in answered:
        if isinstance(each.example, RawExample):
            results = [_fields(next(grades), has_verdicts) for _ in each.texts]
        else:
            results = [UNSCORED] * max(len(each.texts), 1)
            noted.left_out[reader.table.name, each.example].append(each.number)
        if each.doubt:
            noted.flagged[reader.table.name, each.doubt].append(each.number)
        counts.update(str(result["verdict"] or "with no verdict") for result in results)
        # A list of responses gets lists of results. A list of chat messages is only one response.
        given, added = each.row.get(reader.response or ""), results[0]
        if len(results) > 1 or (isinstance(given, list) and given == each.texts):
            added = {key: [result.get(key) for result in results] for key in added}
        # An input column with the name of a result is kept under another name.
        theirs = {f"{key}_before": each.row[key] for key in added if key in each.row}
        rows.append({**each.row, **theirs, **added})
    for note in noted.notes(verb="could not grade"):
        logger.warning(note)
    total = counts.total()
    shares = (
        f"{verdict.replace('_', ' ')} {n:,} ({n / total:.1%})"
        for verdict, n in counts.most_common()
    )
    logger.info(f"{total:,} responses: {', '.join(shares)}")
    if config.out:
        write_rows(config.out, rows)
    return rows


def _fields(grade: Grade, has_verdicts: bool) -> Row:
    if not math.isfinite(grade.reward):
        return UNSCORED
    verdict = grade.verdict
    return {
        "correct": verdict.correct if has_verdicts else None,
        "verdict": verdict.outcome if has_verdicts else None,
        "error_class": verdict.error_class,
        "reward": grade.reward,
        **grade.extras,
    }
