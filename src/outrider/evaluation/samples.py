"""The file of one evaluation's samples, and the counts that are kept beside it."""

import base64
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from outrider import storage
from outrider.errors import InputError
from outrider.evaluation.counts import ProblemCounts, answer_fingerprint
from outrider.rewards.verifier import Attempt
from outrider.types import Completion, Ints, Problem, Rollout

Row = dict[str, Any]


def rollouts_row(
    prompt: Any, answer: str | None, rollouts: list[Rollout], with_ids: bool = False
) -> Row:
    """The token ids are for a reward function that may have to grade the rollouts again."""
    entries = [
        {
            "text": rollout.text,
            "tokens": rollout.length or None,
            "finished": rollout.finished,
            "reward": rollout.reward if math.isfinite(rollout.reward) else None,
            "verdict": _verdict(rollout),
            "error_class": rollout.verdict.error_class,
            **({"extras": rollout.extras} if rollout.extras else {}),
            **({"ids": _packed(rollout.tokens)} if with_ids and len(rollout.tokens) else {}),
        }
        for rollout in rollouts
    ]
    return {"prompt": prompt, "answer": answer, "rollouts": entries}


def stored_attempts(row: Row, problem: Problem) -> list[Attempt]:
    """A row's responses, to be graded again."""
    attempts = []
    for rollout in row["rollouts"]:
        tokens = np.frombuffer(base64.b64decode(rollout.get("ids", "")), "<i4")
        completion = Completion(tokens, np.empty(0), np.empty(0), rollout["finished"])
        attempts.append(Attempt(problem, completion, rollout["text"]))
    return attempts


def without_verdicts(row: Row) -> Row:
    rollouts = [r if r["reward"] is None else r | {"verdict": None} for r in row["rollouts"]]
    return row | {"rollouts": rollouts}


def _verdict(rollout: Rollout) -> str | None:
    if not math.isfinite(rollout.reward):
        return "unscored"
    return None if rollout.verdict.outcome == "unknown" else rollout.verdict.outcome


def _packed(tokens: Ints) -> str:
    return base64.b64encode(tokens.astype("<i4").tobytes()).decode()


class SampleFile:
    """While it fills, rows stand in the order of their arrival, and a problem may have several."""

    def __init__(self, folder: PathLike[str], name: str) -> None:
        self.folder, self.name = folder, name

    @property
    def path(self) -> Path:
        return Path(self.folder, self.name)

    @property
    def tally_path(self) -> Path:
        """Not among the samples, which are large, and which a user may delete."""
        return Path(self.folder, "counts", f"{Path(self.name).stem}.json")

    def rows(self) -> Iterator[Row]:
        for number, (_, line) in enumerate(self._lines(), 1):
            yield storage.parse_row(line, self.path, number, "key", "weights", "rollouts")

    def append(self, rows: Iterable[Row]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        storage.append_rows(self.path, rows)

    def finish(self, keys: list[str], has_verdicts: bool) -> ProblemCounts:
        """Leave one row for each problem, in order."""
        offsets, tally = defaultdict(list), ProblemCounts(has_verdicts=has_verdicts)
        for offset, line in self._lines():
            offsets[line.split(b'"', 4)[3].decode()].append(offset)  # the key stands first
        with self.path.open("rb") as old, storage.whole_file(self.path) as new:
            for key in keys:
                lines = [_line_at(old, offset) for offset in offsets[key]]
                row, *later = map(json.loads, lines)
                row["rollouts"] += [rollout for each in later for rollout in each["rollouts"]]
                row = row if has_verdicts else without_verdicts(row)
                tally.add(row, new.tell())
                new.write(lines[0] if has_verdicts and not later else storage.as_line(row))
        storage.write_whole(self.tally_path, json.dumps(vars(tally)))
        self._old_tally_path().unlink(missing_ok=True)
        return tally

    def tally(self) -> ProblemCounts:
        """An empty one, if the counts have been deleted."""
        if self.tally_path.exists():
            return ProblemCounts(**storage.read_json(self.tally_path))
        if not self._old_tally_path().exists():
            return ProblemCounts()
        tally = ProblemCounts(**storage.read_json(self._old_tally_path()))
        if self.path.exists():
            tally.answers = [answer_fingerprint(self.row_at(at)["answer"]) for at in tally.offsets]
        return tally

    def row_at(self, offset: int) -> Row:
        with self.path.open("rb") as file:
            try:
                return json.loads(_line_at(file, offset))
            except ValueError:
                raise InputError(f"{self.path} has been edited since it was counted.") from None

    def discard(self) -> None:
        for path in self.path, self.tally_path, self._old_tally_path():
            path.unlink(missing_ok=True)

    def _old_tally_path(self) -> Path:
        """Where format version 1 kept the counts, which then lacked the answers."""
        return self.path.with_suffix(".counts.json")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """A last line that a crash has torn is cut off."""
        if self.path.exists():
            with self.path.open("r+b") as file:
                offset = 0
                for line in file:
                    if not line.endswith(b"\n"):
                        file.truncate(offset)
                        return
                    yield offset, line
                    offset += len(line)


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()
