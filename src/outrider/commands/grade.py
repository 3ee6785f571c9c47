"""`outrider grade`."""

import logging
import math
from collections import Counter, defaultdict
from contextlib import closing

from outrider.config.commands import GradeConfig
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset, read_tables
from outrider.data.files import Row
from outrider.data.responses import Problems, ResponseTable, text_attempt, unread_problem
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Grade
from outrider.storage import check_new_file, write_rows

logger = logging.getLogger(__name__)

UNSCORED = {"correct": False, "verdict": "unscored", "error_class": None, "reward": None}


def grade_responses(config: GradeConfig) -> list[Row]:
    check_new_file(config.out)
    problems = Problems(config.data, config) if config.data else None
    tables = read_tables(config.responses, "test", config, config.response_column)
    readers = [ResponseTable(table, config, problems) for table in tables]
    answered = [(reader, each) for reader in readers for each in reader]
    items = [each.item for _, each in answered if isinstance(each.item, RawExample)]
    attempts = [
        text_attempt(problem, text, finished)
        for _, each in answered
        if isinstance(each.item, RawExample)
        for problem in [unread_problem(each.item)]
        for text, finished in zip(each.texts, each.finished, strict=True)
    ]
    with closing(Rewards.for_items(config, items)) as rewards:
        grades = iter(rewards.grade(attempts) if attempts else [])
        judged = rewards.settle()

    rows, counts, ungraded = [], Counter[str](), defaultdict(list)
    for reader, each in answered:
        if isinstance(each.item, RawExample):
            results = [_fields(next(grades), judged) for _ in each.texts]
        else:
            results = [UNSCORED] * max(len(each.texts), 1)
            ungraded[reader.table.name, each.item].append(each.number)
        counts.update(str(result["verdict"] or "with no verdict") for result in results)
        several = len(results) > 1 or isinstance(each.row.get(reader.response or ""), list)
        chat = len(results) == 1 and several and each.row[reader.response or ""] != each.texts
        added = (
            {k: [r.get(k) for r in results] for k in results[0]}
            if several and not chat
            else results[0]
        )
        # A column of the user's own with one of these names is kept beside ours.
        theirs = {f"{key}_before": each.row[key] for key in added if key in each.row}
        rows.append({**each.row, **theirs, **added})
    for note in LoadedDataset("", [], left_out=ungraded).notes(verb="could not grade"):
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


def _fields(grade: Grade, judged: bool) -> Row:
    if not math.isfinite(grade.reward):
        return UNSCORED
    verdict = grade.verdict
    stated = (verdict.correct, verdict.outcome) if judged else (None, None)
    fields = *stated, verdict.error_class, grade.reward
    return dict(zip(UNSCORED, fields, strict=True)) | dict(grade.extras)
