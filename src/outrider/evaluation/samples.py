"""The samples file of one evaluation, and the file of per-problem counts that goes with it."""

import base64
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from outrider import storage
from outrider.errors import InputError
from outrider.evaluation.counts import ProblemCounts, answer_fingerprint
from outrider.rewards.verifier import Attempt
from outrider.types import Completion, Episode, Ints, Problem, Rollout

Row = dict[str, Any]
OF_AN_EPISODE = ("opening", "messages", "calls", "failures", "ending", "reward")


def rollouts_row(
    prompt: Any, answer: str | None, rollouts: list[Rollout], with_ids: bool = False
) -> Row:
    """Return one problem's rollouts as a row of the samples file.

    `with_ids` stores the token ids too, which a reward function may need to grade them again.
    """
    entries = []
    for rollout in rollouts:
        entry: Row = {
            "text": rollout.text,
            "tokens": rollout.length or None,
            "finished": rollout.finished,
            "reward": rollout.reward if math.isfinite(rollout.reward) else None,
            "verdict": _verdict(rollout),
            "error_class": rollout.verdict.error_class,
        }
        if rollout.episode:
            entry["episode"] = {name: getattr(rollout.episode, name) for name in OF_AN_EPISODE}
        if rollout.extras:
            entry["extras"] = rollout.extras
        if with_ids and len(rollout.tokens):
            entry["ids"] = _packed(rollout.tokens)
        entries.append(entry)
    return {"prompt": prompt, "answer": answer, "rollouts": entries}


def stored_attempts(row: Row, problem: Problem) -> list[Attempt]:
    """Rebuild a row's responses, so that they can be graded again."""
    attempts = []
    for rollout in row["rollouts"]:
        tokens = np.frombuffer(base64.b64decode(rollout.get("ids", "")), "<i4")
        episode = Episode(problem.tokens, **rollout["episode"]) if "episode" in rollout else None
        unknown = np.empty(0)
        completion = Completion(tokens, unknown, unknown, rollout["finished"], episode=episode)
        attempts.append(Attempt(problem, completion, rollout["text"]))
    return attempts


def transcript(episode: Mapping[str, Any]) -> str:
    """Return an episode's fields as text for a person, with each message under its role."""
    parts = [f"[environment]\n{episode['opening']}"] if episode["opening"] else []
    for message in episode["messages"]:
        texts = [message.get(key) for key in ("reasoning_content", "thinking", "content")]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            texts.append(f"→ {function['name']} {arguments}")
        role = " ".join(filter(None, [message["role"], message.get("name")]))
        parts.append("\n".join([f"[{role}]", *filter(None, texts)]))
    return "\n\n".join(parts)


def without_verdicts(row: Row) -> Row:
    """Return the row with the verdict of every scored rollout removed."""
    rollouts = [r if r["reward"] is None else r | {"verdict": None} for r in row["rollouts"]]
    return row | {"rollouts": rollouts}


def _verdict(rollout: Rollout) -> str | None:
    if not math.isfinite(rollout.reward):
        return "unscored"
    return None if rollout.verdict.outcome == "unknown" else rollout.verdict.outcome


def _packed(tokens: Ints) -> str:
    return base64.b64encode(tokens.astype("<i4").tobytes()).decode()


class SampleFile:
    """The JSONL file that holds one evaluation's samples.

    While the evaluation runs, rows are appended as they arrive, and a problem may have several.
    `finish` then leaves one row for each problem.
    """

    def __init__(self, folder: PathLike[str], name: str) -> None:
        self.folder, self.name = folder, name

    @property
    def path(self) -> Path:
        """The path of the samples file."""
        return Path(self.folder, self.name)

    @property
    def counts_path(self) -> Path:
        """The path of the counts, apart from the large samples, which a user may delete."""
        return Path(self.folder, "counts", f"{Path(self.name).stem}.json")

    def rows(self) -> Iterator[Row]:
        """Yield the stored rows, in file order."""
        for number, (_, line) in enumerate(self._lines(), 1):
            yield storage.parse_row(line, self.path, number, "key", "weights", "rollouts")

    def append(self, rows: Iterable[Row]) -> None:
        """Append rows to the file, and create it if needed."""
        self.path.parent.mkdir(exist_ok=True)
        storage.append_rows(self.path, rows)

    def finish(self, keys: list[str], has_verdicts: bool) -> ProblemCounts:
        """Rewrite the file with one row per problem, ordered as `keys`, and store the counts."""
        offsets, counts = defaultdict(list), ProblemCounts(has_verdicts=has_verdicts)
        for offset, line in self._lines():
            # The key is a row's first field, so it can be read without parsing the line.
            offsets[line.split(b'"', 4)[3].decode()].append(offset)
        with self.path.open("rb") as old, storage.atomic_file(self.path) as new:
            for key in keys:
                lines = [_line_at(old, offset) for offset in offsets[key]]
                row, *later = map(json.loads, lines)
                row["rollouts"] += [rollout for each in later for rollout in each["rollouts"]]
                row = row if has_verdicts else without_verdicts(row)
                counts.add(row, new.tell())
                new.write(lines[0] if has_verdicts and not later else storage.as_line(row))
        storage.write_atomically(self.counts_path, json.dumps(vars(counts)))
        self._old_counts_path().unlink(missing_ok=True)
        return counts

    def counts(self) -> ProblemCounts:
        """Read the per-problem counts. They are empty if their file is missing."""
        if self.counts_path.exists():
            return ProblemCounts(**storage.read_json(self.counts_path))
        if not self._old_counts_path().exists():
            return ProblemCounts()
        counts = ProblemCounts(**storage.read_json(self._old_counts_path()))
        if self.path.exists():
            counts.answers = [
                answer_fingerprint(self.row_at(at)["answer"]) for at in counts.offsets
            ]
        return counts

    def row_at(self, offset: int) -> Row:
        """Read the row that starts at this byte offset."""
        with self.path.open("rb") as file:
            try:
                return json.loads(_line_at(file, offset))
            except ValueError:
                raise InputError(f"{self.path} has been edited since it was counted.") from None

    def discard(self) -> None:
        """Delete the samples and their counts."""
        for path in self.path, self.counts_path, self._old_counts_path():
            path.unlink(missing_ok=True)

    def _old_counts_path(self) -> Path:
        """The path where format version 1 kept the counts, which had no answer fingerprints."""
        return self.path.with_suffix(".counts.json")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset. An incomplete last line, left by a crash, is removed."""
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
