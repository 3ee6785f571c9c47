"""Which of a source's files or rows are for training, and which are held out."""

import re
from collections.abc import Sequence
from pathlib import Path

from outrider.errors import InputError

SPLIT_COLUMNS = ("split", "extra_info.split", "partition")
SPLIT_WORDS = {
    "train": r"train",
    "validation": r"(?:train)?(?:val|valid|validation|dev)",
    "test": r"test|eval|evaluation|(?:held|hold)[\W_]?out",
}
BENCHMARKS = re.compile(r"math[\W_]?500|aime|amc\d|gpqa|humaneval|olympiad|minerva|bench", re.I)
"""Names of benchmarks. A file so named, among other files, is probably a test set."""
MOST_LISTED = 20


class NoTrainingSplit(InputError):
    """Raised when everything in a source is marked as held out."""


def splits_named(name: str) -> set[str]:
    """Return the splits that a path or label names, as `Train`, `testset` and `gsm8kVal` do."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    pattern = r"(?<![a-z])(?:{})(?:ing)?(?:s|set|data|split|mini)?(?![a-z])"
    found = {split for split, word in SPLIT_WORDS.items() if re.search(pattern.format(word), words)}
    return found | ({"train"} if "trainval" in words else set())


def choose(source: str, names: Sequence[str], wanted: str, advice: str) -> list[str]:
    """Return the names that belong to the wanted split, which is `train` or `test`.

    If it is unclear which names are for training, this raises an InputError that ends in `advice`.
    """
    splits = {name: splits_named(name) for name in names}
    training = [name for name in names if "train" in splits[name]]
    unmarked = [name for name in names if not splits[name]]
    held_out = [name for name in names if splits[name] - {"train"}]
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    listed = ", ".join(name or "nothing" for name in names[:MOST_LISTED]) + more

    ambiguous = bool(training and unmarked) or not set(training).isdisjoint(held_out)
    if wanted == "train" and unmarked and len(names) > 1:
        ambiguous |= bool(held_out) or any(map(BENCHMARKS.search, unmarked))
    if ambiguous:
        raise InputError(f"{source} leaves in doubt what is for training: {listed}. {advice}")
    if wanted == "train" and not (training or unmarked):
        raise NoTrainingSplit(f"{source} has nothing that is for training: {listed}. {advice}")
    if wanted == "train":
        return training or unmarked
    tests = [name for name in held_out if "validation" not in splits[name]]
    chosen = {*(tests or held_out or training), *unmarked}
    return [name for name in names if name in chosen]


def files_of_split(folder: Path, files: Sequence[Path], wanted: str) -> list[Path]:
    """Return the files of the wanted split, going by their paths relative to `folder`."""
    names = [str(file.relative_to(folder)) for file in files]
    return [folder / name for name in choose(str(folder), names, wanted, "Name the files to use.")]
