"""Reading the sample logs that lm-evaluation-harness writes with --log_samples."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from outrider import fingerprints
from outrider.data import columns
from outrider.data.columns import cell, find
from outrider.data.files import Row
from outrider.data.sources import Table
from outrider.errors import InputError

RESPONSES, TARGET, REQUEST = "resps", "target", "arguments.gen_args_0.arg_0"


def is_log(table: Table) -> bool:
    """Return whether the table is a sample log."""
    return "doc_id" in table.columns and bool({RESPONSES, "filter"} & set(table.columns))


def unpacked(table: Table) -> Table:
    """Return the log with the fields of each `doc`, the data set's own row, as columns.

    It refuses the log of a task that does not generate text.
    """
    rows = {}
    for number, row in table.rows.items():
        requests = row.get(RESPONSES)
        if isinstance(requests, list) and any(map(_is_likelihood, requests)):
            raise InputError(
                f"{table.name} logs log-likelihoods, and holds no response to grade. Give the log "
                f"of a generate_until task."
            )
        if isinstance(requests, list) and sum(isinstance(r, list) for r in requests) > 1:
            raise InputError(
                f"{table.name}, row {number} logs several requests for one problem. Their "
                f"responses are not samples of one prompt, so they cannot be graded as such."
            )
        doc = columns.structured(row.get("doc"))
        rows[number] = {**doc, **row} if isinstance(doc, Mapping) else row
    return replace(table, rows=rows)


def _is_likelihood(value: Any) -> bool:
    """Return whether a request's result is a log-likelihood, alone or paired with a flag."""
    if isinstance(value, list | tuple) and value:
        paired = len(value) == 2 and str(value[1]) in ("True", "False") and _is_negative(value[0])
        return paired or isinstance(value[0], list | tuple | float)
    return isinstance(value, float)


def _is_negative(value: Any) -> bool:
    try:
        return float(value) <= 0
    except (TypeError, ValueError):
        return False


def answer_column(table: Table) -> str | None:
    """Return `target`, unless it is a placeholder, as in tasks that have no reference answer."""
    if TARGET not in table.columns:
        return None
    rows = table.rows.values()
    others = [[name for name in tier if name != TARGET] for tier in columns.ANSWER]
    if {str(row.get(TARGET)) for row in rows} == {"0"} and not find(table, others):
        raise InputError(
            f"{table.name}: every target is 0, which tasks without reference answers log as a "
            f"placeholder. Give a --reward or a --score-column, or else --answer-column target."
        )
    return TARGET


def request_of(row: Row) -> str | None:
    """Return the whole prompt that the model was sent, in the newer or the older log format."""
    value = cell(row, REQUEST) or row.get("arguments")
    while isinstance(value, list) and value:
        value = value[0]
    return value if isinstance(value, str) else None


def document_of(row: Row) -> str:
    """Return what identifies the row's problem. `doc_id` alone repeats from task to task."""
    return fingerprints.of_data(row.get("doc_id"), row.get("doc_hash") or row.get("doc"))


def distinct_rows(table: Table, read: Sequence[str]) -> Iterator[tuple[int, Row]]:
    """Yield each response once, though it is logged once for each filter.

    The filters must agree on the `read` columns. A problem that is logged twice under one filter
    was sampled twice.
    """
    seen, firsts = Counter[tuple[str, ...]](), dict[tuple[Any, ...], Row]()
    for number, row in table.rows.items():
        problem = document_of(row), str(row.get("step"))
        seen[logged := (*problem, str(row.get("filter")))] += 1
        first = firsts.get(key := (*problem, seen[logged]))
        if first is None:
            firsts[key] = row
            yield number, row
        elif any(cell(first, column) != cell(row, column) for column in read):
            raise InputError(
                f"{table.name}, row {number}: one response is logged under the filters "
                f"{first.get('filter')} and {row.get('filter')}, which differ on it. Evaluate "
                f"each apart with --split-by filter."
            )
