"""Instances of `Part` in `method`, which stand for their class and a table of its settings."""

import re

from outrider.algorithms.part import Part
from outrider.algorithms.registry import PARTS, table_name
from outrider.config.values import Values, merge
from outrider.errors import InputError


def without_instances(keywords: Values) -> Values:
    """Return the keywords with each instance replaced. The run builds its own part from them."""
    method = keywords.get("method")
    items = list(method) if isinstance(method, list | tuple) else [method]
    if not any(isinstance(item, Part) for item in items):
        return keywords
    keywords, built_in = merge(keywords), {part: name for name, part in PARTS.items()}
    for index, part in enumerate(items):
        if not isinstance(part, Part):
            continue
        kind = type(part)
        table = table_name(built_in.get(kind, kind.__name__))
        if table in keywords:
            raise InputError(f"{table} has settings in two places. Give them all to its instance.")
        keywords[table] = {name: getattr(part, name) for name in part.model_fields_set}
        if _state(part) != _state(kind(**keywords[table])):
            raise InputError(
                f"The {kind.__name__} in `method` has state that its settings do not give, and a "
                f"run builds its parts from their settings. Set that state in `prepare` or `start`."
            )
        items[index] = built_in.get(kind, kind)
    return keywords | {"method": items}


def _state(part: Part) -> dict[str, str]:
    attributes = vars(part) | (part.__pydantic_private__ or {})
    private = (name for name in attributes if name.startswith("_"))
    return {name: re.sub(r" at 0x\w+", "", repr(attributes[name])) for name in private}
