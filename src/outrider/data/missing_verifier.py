"""The message for a table whose answers are records that no built-in verifier can grade."""

from collections.abc import Mapping, Sequence
from typing import Any

from outrider.data.columns import structured
from outrider.errors import InputError

REWARD = """\
def reward(completions, {argument}, **{rest}):
    given = [{text}.split("<answer>")[-1].split("</answer>")[0] for c in completions]
    return [g.split() == str({expected}).split() for g, row in zip(given, {rows})]"""


def refuse_records(source: str, column: str, values: Sequence[Any], is_chat: bool) -> None:
    """Raise InputError, with a reward to start from, if most of the answers are records."""
    parsed = map(structured, values) if column.endswith("ground_truth") else values
    records = [each for each in parsed if isinstance(each, Mapping) and each and "text" not in each]
    if 2 * len(records) <= len(values):
        return
    first = records[0]
    field = next((key for key in first if isinstance(first[key], str)), next(iter(first)))
    outer, *inner = column.split(".")
    expected = "row" + "".join(f'["{key}"]' for key in inner)
    if not any(isinstance(each, Mapping) for each in values):
        expected = f'__import__("json").loads({expected})'
    is_name = outer.isidentifier()
    reward = REWARD.format(
        argument=outer if is_name else "prompts",
        rest="_" if is_name else "columns",
        text='c[-1]["content"]' if is_chat else "c",
        expected=f'{expected}["{field}"]',
        rows=outer if is_name else f'columns["{outer}"]',
    )
    raise InputError(
        f"{source} needs a verifier that Outrider lacks: its {column} is a record with the fields "
        f"{', '.join(map(str, first)):.200}. Save this as reward.py, adapt the comparison to the "
        f"task, and add --reward reward.py:reward.\n\n{reward}\n"
    )
