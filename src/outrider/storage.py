"""Atomic writes of files and folders, JSONL and TOML readers, and the format version."""

import errno
import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from outrider import distributed
from outrider.errors import InputError, first_line

FORMAT_VERSION = 2
CONFIG_FILE = "config.toml"
LARGEST_SETTINGS_FILE, DEEPEST_SETTINGS = 4 << 20, 32
DEEP_KEY = re.compile(rf"""^[ \t\[]*+(?:[\w"'-]++ *+\. *+){{{DEEPEST_SETTINGS}}}""", re.M)
MODEL_FILES = ("model.safetensors*", "model-*-of-*.safetensors", "adapter_model.safetensors")
"""Weight files. A new save may shard them differently, so old ones are never carried over."""


def check_format(version: Any, path: Path) -> None:
    """Refuse a file whose format version this release cannot read."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this release reads 1 to "
            f"{FORMAT_VERSION}. Upgrade Outrider."
        )


def read_toml(path: Path) -> dict[str, Any]:
    """Read a settings file, without its format version."""
    return read_versioned_toml(path)[0]


def read_versioned_toml(path: Path) -> tuple[dict[str, Any], int | None]:
    """Return a settings file's values, and its format version if Outrider wrote it."""
    try:
        if path.stat().st_size > LARGEST_SETTINGS_FILE:
            raise ValueError(f"it is larger than the limit of {LARGEST_SETTINGS_FILE >> 20} MB.")
        text = path.read_text(encoding="utf-8-sig")
        if DEEP_KEY.search(text):  # tomllib takes quadratic time and memory on these
            raise RecursionError
        values = tomllib.loads(text)
        if _depth(values) > DEEPEST_SETTINGS:
            raise RecursionError
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings in {path}: {first_line(error)}") from error
    except RecursionError:
        raise InputError(
            f"The settings in {path} are nested past the limit of {DEEPEST_SETTINGS} levels."
        ) from None
    if (version := values.pop("format_version", None)) is not None:
        check_format(version, path)
    return values, version


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0)


def read_json(path: Path) -> Any:
    """Read a JSON file, and raise an `InputError` if that fails."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error


def lack_of_space(error: BaseException) -> str | None:
    """Return the system's message if the error means a full disk, quota or file size limit.

    It matches the text, because safetensors passes on the message but not the error number.
    """
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((cause for cause in causes if cause in str(error)), None)


def check_new_file(path: Path | None) -> None:
    """Refuse an output path that exists already or cannot be written to."""
    if not path:
        return
    if path.exists():
        raise InputError(f"{path} exists already. Choose another --out.")
    folder = next(parent for parent in path.parents if parent.exists())
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to {folder}.")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file for an atomic write: it appears at `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = _hidden(path, "partial")
    with staging.open("wb") as file:
        yield file
    _sync(staging)
    staging.replace(path)


def write_atomically(path: Path, text: str) -> None:
    """Write text to a file atomically."""
    with atomic_file(path) as file:
        file.write(text.encode())


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    """Write a JSONL file atomically."""
    with atomic_file(path) as file:
        file.writelines(map(as_line, rows))


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a staging folder, which is renamed to `path` once it is complete and on disk.

    If it replaces a folder, it keeps the files that a user had added there.
    """
    staging = _hidden(path, "partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        _carry_over(path, staging)
        for written in [*staging.rglob("*"), staging]:
            if not written.is_symlink():
                _sync(written)
        replaced = _hidden(path, "removed")
        shutil.rmtree(replaced, ignore_errors=True)
        if path.exists():
            path.rename(replaced)
        staging.rename(path)
        _sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    for file in old.glob("*"):
        # peft writes a blank model card, which must not replace one that was filled in.
        written_anew = (new / file.name).exists() and file.name != "README.md"
        if written_anew or any(map(file.match, MODEL_FILES)):
            continue
        if file.is_dir():
            shutil.copytree(file, new / file.name, symlinks=True)
        else:
            shutil.copy2(file, new / file.name, follow_symlinks=False)


@contextmanager
def shared_folder(path: Path) -> Iterator[Path]:
    """Yield a staging folder like `atomic_folder`, which all ranks fill together."""
    with ExitStack() as stack:
        yield distributed.once(lambda: stack.enter_context(atomic_folder(path)))()
        distributed.gather(None)  # a barrier: every rank has finished writing
        distributed.once(stack.close)()


def remove_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a crash leaves no half of it under its name."""
    removed = _hidden(path, "removed")
    shutil.rmtree(removed, ignore_errors=True)
    shutil.rmtree(path.rename(removed))


def as_line(row: Any) -> bytes:
    """Encode a row as one line of JSONL."""
    return json.dumps(row, default=_plain).encode() + b"\n"


def append_rows(path: Path, rows: Iterable[Any]) -> None:
    """Append rows to a JSONL file, and flush them to disk."""
    with path.open("ab") as file:
        file.writelines(map(as_line, rows))
    _sync(path)


def read_rows(path: Path, *keys: str) -> list[dict[str, Any]]:
    """Read a JSONL file whose rows must have `keys`. A missing file has no rows.

    A last line with no newline was cut short by a crash, and is left out.
    """
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [parse_row(line, path, n, *keys) for n, line in enumerate(lines, 1) if line.strip()]


def parse_row(line: bytes, path: Path, number: int, *keys: str) -> dict[str, Any]:
    """Parse line `number` of the JSONL file `path`, which must be an object with `keys`."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict) or not row.keys() >= set(keys):
        raise InputError(
            f"{path}, line {number} is not a row that Outrider wrote. Mend or remove that line."
        )
    return row


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _hidden(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
