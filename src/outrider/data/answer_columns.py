"""Finding the column that holds a table's reference answers."""

from typing import Any

from outrider.config.grading import GradingConfig
from outrider.data import columns
from outrider.data.columns import cell, find, is_blank, matching
from outrider.data.references import reference_of
from outrider.data.sources import Table
from outrider.rewards.notation import canonical


def answer_columns(
    table: Table, config: GradingConfig, prompt: str | None, has_options: bool
) -> tuple[str | None, str | None]:
    """Return the answer's column, and the one that holds the answer where that column is blank.

    A column that is blank in every row is passed over. `prompt` names the prompt's column.
    """
    flag = "--answer-column" if config.built_in else None
    tiers = [*columns.ANSWER]
    if has_options:
        tiers.insert(2, ("correct",))
        flag = None  # some datasets give both the letter and the index, which differ as text
    if prompt and prompt.lower() in columns.CHATS:
        tiers.append((prompt.lower(),))
    rows = table.rows.values()
    filled = {
        columns.plain(column): column
        for column in matching(table, [name for tier in tiers for name in tier])
        if not all(is_blank(cell(row, column)) for row in rows)
    }
    usable = [[name for name in tier if name in filled] for tier in tiers] if filled else tiers
    found = find(table, usable, config.answer_column, flag, _value)
    for other in filled.values() if found and not config.answer_column else ():
        # Two columns that are never both filled share the work, as in AGIEval.
        if all(is_blank(cell(row, found or "")) or is_blank(cell(row, other)) for row in rows):
            return found, other
    return found, None


def _value(held: Any) -> str | None:
    return (reference := reference_of(held)) and canonical(reference)
