"""The columns that TRL adds to a prompt beside its text: media, tools and template arguments."""

import math
from collections.abc import Collection
from typing import Any

from outrider.data.columns import structured
from outrider.data.files import Row
from outrider.errors import InputError

MEDIA_COLUMNS = (
    *("image", "images", "image_url", "image_path", "picture"),
    *("video", "videos", "audio", "audios"),
)
TEMPLATE_COLUMNS = {"tools": list, "chat_template_kwargs": dict}
PROMPT_COLUMNS = (*MEDIA_COLUMNS, *TEMPLATE_COLUMNS)


def is_filled(cell: Any) -> bool:
    """Return whether a cell holds anything but a blank, a null, NaN or an empty container."""
    if isinstance(cell, str):
        return cell.strip().lower() not in ("", "none", "null", "nan", "[]", "{}")
    if isinstance(cell, list | tuple | dict):
        return any(map(is_filled, cell.values() if isinstance(cell, dict) else cell))
    return not math.isnan(cell) if isinstance(cell, float) else cell is not None


def template_variables(row: Row, ignored: Collection[str]) -> dict[str, Any]:
    """Return the chat template variables from a row's `tools` and `chat_template_kwargs`."""
    found = {}
    for name, kind in TEMPLATE_COLUMNS.items():
        if name in row and name not in ignored and is_filled(row[name]):
            found[name] = structured(row[name])
            if not isinstance(found[name], kind):
                raise InputError(
                    f"The column {name} goes to the chat template, so it must hold a "
                    f"{kind.__name__}, and not {row[name]!r:.60}. {without(name)}"
                )
    return found.pop("chat_template_kwargs", {}) | found


def without(column: str) -> str:
    """Return the sentence that tells the user how to ignore a column."""
    return f"To pose the problems without it, add --ignore-columns {column}."
