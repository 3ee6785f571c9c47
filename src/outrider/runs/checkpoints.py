"""Checkpoints: safetensors and JSON, so that loading one runs no code."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from outrider import distributed
from outrider.errors import InputError
from outrider.storage import FORMAT_VERSION, check_format, remove_folder, shared_folder

logger = logging.getLogger(__name__)

PROGRESS_FILE, SUMS_FILE = "progress.json", "checksums.json"


@dataclass(frozen=True)
class Progress:
    """All the state beside weights and optimiser. Random numbers derive from the seed and step."""

    step: int
    problems_drawn: int
    method: dict[str, Any]
    data_fingerprint: str
    tokens: int = 0
    """Generated so far, evaluations aside."""
    tokens_before: int = 0
    """The same before the last step."""


class Checkpoints:
    def __init__(self, run: PathLike[str], keep: int) -> None:
        self.run, self.keep = run, keep

    @property
    def path(self) -> Path:
        return Path(self.run, "checkpoints")

    def newest(self) -> Path | None:
        return next(reversed(self._oldest_first()), None)

    def newest_whole(self) -> Path | None:
        """Damaged ones after it are set aside, and not deleted."""
        damaged: dict[Path, str] = {}
        for folder in reversed(self._oldest_first()):
            if not (fault := damage(folder)):
                for each, what in damaged.items():
                    logger.warning(
                        f"{each} is damaged ({what}), and is now {self._set_aside(each).name}."
                    )
                return folder
            damaged[folder] = fault
        for folder, fault in damaged.items():
            raise InputError(f"{folder} is damaged ({fault}), and no earlier checkpoint is whole.")
        return None

    def save(self, progress: Progress, write_tensors: Callable[[Path], None]) -> Path | None:
        """The new checkpoint, or None if this step has one already."""
        folder = self.path / f"step-{progress.step:06d}"
        if folder.name in (each.name for each in self._oldest_first()):
            return None
        self._tidy()
        state = {"format_version": FORMAT_VERSION, **asdict(progress)}
        with shared_folder(folder) as staging:
            write_tensors(staging)
            distributed.once((staging / PROGRESS_FILE).write_text)(json.dumps(state))
            distributed.once((staging / SUMS_FILE).write_text)(
                json.dumps(_checksums(staging), indent=2)
            )
        self._tidy()
        return folder

    @distributed.once
    def read_progress(self, folder: Path) -> Progress:
        state = json.loads((folder / PROGRESS_FILE).read_text())
        check_format(state.pop("format_version"), folder)
        return Progress(**state)

    @distributed.once
    def _tidy(self) -> None:
        for leftover in self.path.glob(".step-*"):
            shutil.rmtree(leftover)
        for old in self._oldest_first()[: -self.keep]:
            remove_folder(old)

    @distributed.once
    def _set_aside(self, folder: Path) -> Path:
        number = len(list(self.path.glob("damaged-*"))) + 1
        return folder.rename(folder.with_name(f"damaged-{number}-{folder.name}"))

    @distributed.once
    def _oldest_first(self) -> list[Path]:
        numbered = (path for path in self.path.glob("step-*") if path.name[5:].isdigit())
        return sorted(numbered, key=lambda path: int(path.name[5:]))


def damage(folder: Path) -> str | None:
    try:
        expected = json.loads(distributed.once((folder / SUMS_FILE).read_bytes)())
    except (OSError, ValueError):
        return f"{SUMS_FILE} cannot be read"
    found = _checksums(folder)
    changed = (name for name in expected if found.get(name) != expected[name])
    return next((f"{name} has changed or is missing" for name in changed), None)


def _checksums(folder: Path) -> dict[str, str]:
    def sizes() -> dict[Path, int]:
        return {path: path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}

    def digest(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return str(path.relative_to(folder)), hashlib.file_digest(file, "sha256").hexdigest()

    files = distributed.once(sizes)()
    ours = distributed.share(list(files), [size + 1 for size in files.values()])
    return dict(
        pair for pairs in distributed.each(lambda: list(map(digest, ours))) for pair in pairs
    )
