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
    """The training state apart from the weights and the optimiser.

    It holds no random state, because random numbers derive from the seed and the step.
    """

    step: int
    problems_drawn: int
    method: dict[str, Any]
    data_fingerprint: str
    tokens: int = 0
    """The number of tokens generated so far, not counting evaluations."""
    tokens_before: int = 0
    """The value of `tokens` before the last step."""


class Checkpoints:
    """A run's checkpoints, of which the newest `keep` are kept. All ranks must call its methods."""

    def __init__(self, run: PathLike[str], keep: int) -> None:
        self.run, self.keep = run, keep

    @property
    def path(self) -> Path:
        """The folder that holds the checkpoints."""
        return Path(self.run, "checkpoints")

    def newest(self) -> Path | None:
        """Return the newest checkpoint without verifying it, or None if there is none."""
        return next(reversed(self._oldest_first()), None)

    def newest_intact(self) -> Path | None:
        """Return the newest checkpoint that is intact, or None if there are no checkpoints.

        Damaged ones after it are renamed, and not deleted. If all are damaged, this raises
        InputError.
        """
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
        """Write a checkpoint atomically, and return its folder, or None if the step has one."""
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
        """Read the training state that a checkpoint holds."""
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
    """Verify a checkpoint's checksums, and return what is wrong, or None if it is intact."""
    try:
        expected = json.loads(distributed.once((folder / SUMS_FILE).read_bytes)())
    except (OSError, ValueError):
        return f"{SUMS_FILE} cannot be read"
    found = _checksums(folder)
    for name in expected:
        if found.get(name) != expected[name]:
            return f"{name} has changed or is missing"
    return None


def _checksums(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in the folder. The ranks share the work."""

    def sizes() -> dict[Path, int]:
        return {path: path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}

    def digest(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return str(path.relative_to(folder)), hashlib.file_digest(file, "sha256").hexdigest()

    files = distributed.once(sizes)()
    ours = distributed.share(list(files), [size + 1 for size in files.values()])
    by_rank = distributed.each(lambda: list(map(digest, ours)))
    return dict(pair for pairs in by_rank for pair in pairs)
