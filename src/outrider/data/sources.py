"""Reading tables of rows from files, folders, tasks, the Hub and in-memory datasets."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from outrider.config.grading import GradingConfig
from outrider.data.files import SUFFIXES, Rows, format_of, read_file
from outrider.data.frames import is_frame, rows_of_frame
from outrider.data.splits import NoTrainingSplit, files_of_split, splits_named
from outrider.data.tasks import read_task
from outrider.errors import InputError

HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([\w.-]+))?(?::(.+))?")
SHARD = re.compile(r"-\d+-of-\d+.*")
SAVED_DATASET = ("dataset_dict.json", "state.json")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "metadata.json")


@dataclass
class Table:
    """The rows of one file or dataset, by row number. `from_sheet` marks CSV and TSV files."""

    name: str
    rows: Rows
    from_sheet: bool = False
    label: str = ""
    """A short name, which the shards of one dataset share."""
    other_splits: dict[str, list[int]] = field(default_factory=dict)
    """The numbers of the rows that were dropped because they name another split, by reason."""

    def __post_init__(self) -> None:
        self.label = self.label or self.name
        if not self.rows:
            raise InputError(f"{self.name} holds no rows.")
        for number, row in self.rows.items():
            if type(row) is not dict and not isinstance(row, Mapping):
                kind = type(row).__name__
                raise InputError(
                    f"{self.name}, row {number}: expected named fields, found a {kind}."
                )

    @cached_property
    def columns(self) -> list[str]:
        """The column names. A nested field is named `outer.inner`."""
        nested = (
            f"{name}.{inner}"
            for row in islice(self.rows.values(), 100)
            for name, value in row.items()
            if isinstance(value, Mapping)
            for inner in value
        )
        return list(map(str, dict.fromkeys(chain(chain.from_iterable(self.rows.values()), nested))))


def read_source(
    source: Any, split: str, config: GradingConfig, known_columns: Collection[str]
) -> list[Table]:
    """Read one source into tables, one for each file.

    `split` is used where the source has several splits and does not name one.
    """
    if not isinstance(source, str):
        return [_from_memory(source, split)]
    if source.startswith("task:"):
        name, rows = read_task(source, split, config)
        return [Table(name, dict(enumerate(rows, 1)))]
    path = Path(source).expanduser()
    if any((path / name).is_file() for name in SAVED_DATASET):
        import datasets

        return [_from_memory(datasets.load_from_disk(path), split, source, path.name)]
    if path.is_dir():
        if not (files := data_files(path)):
            raise InputError(f"{path} holds no file of problems ({', '.join(SUFFIXES)}).")
        files = files_of_split(path, files, split)
    elif path.exists():
        files = [path]
    elif files := sorted(map(Path, glob.glob(str(path)))):  # noqa: PTH207
        files = files_of_split(Path(os.path.commonpath([f.parent for f in files])), files, split)
    if files:
        return [_from_file(file, split, known_columns) for file in files]
    hub = HUB_NAME.fullmatch(source)
    if not hub or format_of(path) in SUFFIXES or Path(path.parts[0]).exists():
        raise InputError(
            f"{source} is not a file or folder. Problems come from those, from task:NAME, or from "
            f"the Hub as OWNER/NAME[/CONFIG][:SPLIT]."
        )
    return [_from_hub(source, hub[1], hub[2], hub[3], split)]


def _from_file(path: Path, split: str, known_columns: Collection[str]) -> Table:
    label = SHARD.sub("", Path(path.name.removesuffix(".gz")).stem)
    rows = read_file(path, split, known_columns)
    return Table(str(path), rows, format_of(path) in (".csv", ".tsv"), label)


def data_files(folder: Path) -> list[Path]:
    """Return the data files under a folder, without metadata and hidden files."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and format_of(path) in SUFFIXES and path.name not in NOT_DATA
        if not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    ]


def _choose_split(name: str, splits: list[str], wanted: str) -> str:
    if wanted in splits:
        return wanted
    if wanted == "train" and all(splits_named(split) - {"train"} for split in splits):
        raise NoTrainingSplit(
            f"{name} has nothing that is for training: {', '.join(splits)}. Name the split to use."
        )
    if len(splits) == 1:
        return splits[0]
    if wanted == "test" and "validation" in splits:
        return "validation"
    raise InputError(f"{name} has no {wanted} split. Name one of {', '.join(splits)}.")


def _from_memory(rows: Any, split: str, name: str = "data", label: str = "") -> Table:
    return Table(name, dict(enumerate(rows_in_memory(rows, split, name), 1)), label=label)


def rows_in_memory(rows: Any, split: str, name: str = "data") -> Iterable[Any]:
    """Return the rows of a list of dicts, a DataFrame, a `Dataset`, or a `DatasetDict`'s split."""
    if is_frame(rows):
        return rows_of_frame(rows)
    if type(rows).__name__ == "DatasetDict":
        rows = rows[_choose_split(name, list(rows), split)]
    if hasattr(rows, "to_list") and hasattr(rows, "features"):  # far faster than iterating
        rows = rows.to_list()
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"Problems must be a file, a list of dicts, a DataFrame or a Dataset, not a "
            f"{type(rows).__name__}."
        )
    return rows


def _from_hub(
    source: str, name: str, subset: str | None, split: str | None, default_split: str
) -> Table:
    import datasets

    try:
        loaded = datasets.load_dataset(name, subset, split=split)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{source} is no file, and as OWNER/NAME[/CONFIG][:SPLIT] on the Hub it fails: "
            f"{' '.join(str(error).split()):.300}"
        ) from error
    return _from_memory(loaded, default_split, source)
