"""The state of a user's part that has no `state_dict`, so that a resume does not reset it."""

import json
import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from outrider.algorithms.part import Part
from outrider.config.secrets import is_secret

logger = logging.getLogger(__name__)


class PrivateFields:
    """Saves the fields of a part that start with `_` and that have changed during training.

    What `prepare` and `start` set is left out, because they set it again on a resume.
    """

    def __init__(self, part: Part) -> None:
        self.part, self.restored, self.warned = part, set[str](), set[str]()
        self.remember_start()

    def remember_start(self) -> None:
        """Take the present values as those that need no saving."""
        self.at_start = {name: _as_json(value) for name, value in self._fields().items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the changed fields, and warn of a container that JSON cannot hold."""
        state = {}
        for name, value in self._fields().items():
            if (text := _as_json(value)) is None:
                if isinstance(value, Collection) and name not in self.warned:
                    self.warned.add(name)
                    logger.warning(
                        f"{type(self.part).__name__}.{name} cannot be saved as JSON. If a resume "
                        f"should keep it, write state_dict and load_state_dict."
                    )
            elif name in self.restored or text != self.at_start.get(name):
                state[name] = value
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.restored = set(state)
        for name, value in state.items():
            setattr(self.part, name, value)

    def _fields(self) -> dict[str, Any]:
        fields = vars(self.part) | (self.part.__pydantic_private__ or {})
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in fields.items()
            if name.startswith("_") and not is_secret(name, value)
        }


def _as_json(value: Any) -> str | None:
    """Return the value as JSON, or None if it would not come back as it is."""
    try:
        text = json.dumps(value)
    except (TypeError, ValueError):
        return None
    restored = json.loads(text)
    if isinstance(value, float) or (isinstance(restored, type(value)) and restored == value):
        return text
    return None
