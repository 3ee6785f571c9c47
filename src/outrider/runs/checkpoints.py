"""Checkpoints: safetensors and JSON, so that loading one runs no code."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from outrider.errors import InputError, first_line
from outrider.runs.storage import FORMAT_VERSION, check_format, remove_folder, whole_folder

PROGRESS_FILE = "progress.json"


@dataclass(frozen=True)
class Progress:
    """All the state beside weights and optimiser. Random numbers derive from the seed and step."""

    step: int
    problems_drawn: int
    method: dict[str, Any]
    data_fingerprint: str


class Checkpoints:
    def __init__(self, run: Path, keep: int) -> None:
        self.path, self.keep = run / "checkpoints", keep

    def newest(self) -> Path | None:
        return next(reversed(self._oldest_first()), None)

    def save(self, progress: Progress, write_tensors: Callable[[Path], None]) -> Path | None:
        """The new checkpoint, or None if this step has one already."""
        folder = self.path / f"step-{progress.step:06d}"
        if folder.exists():
            return None
        for leftover in self.path.glob(".step-*"):
            shutil.rmtree(leftover)
        with whole_folder(folder) as staging:
            write_tensors(staging)
            state = {"format_version": FORMAT_VERSION, **asdict(progress)}
            (staging / PROGRESS_FILE).write_text(json.dumps(state, indent=2))
        for old in self._oldest_first()[: -self.keep]:
            remove_folder(old)
        return folder

    def read_progress(self, folder: Path) -> Progress:
        try:
            state = json.loads((folder / PROGRESS_FILE).read_text())
        except (OSError, ValueError) as error:
            raise InputError(
                f"{folder} is damaged: {first_line(error)}. "
                f"Move it away to resume from the checkpoint before it."
            ) from error
        check_format(state.pop("format_version"), folder)
        return Progress(**state)

    def _oldest_first(self) -> list[Path]:
        numbered = (path for path in self.path.glob("step-*") if path.name[5:].isdigit())
        return sorted(numbered, key=lambda path: int(path.name[5:]))
