"""Per-problem counts of an evaluation's samples, from which all statistics are computed."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from outrider import fingerprints
from outrider.evaluation.pass_at_k import pass_at_k
from outrider.rewards.notation import canonical
from outrider.types import Floats, Ints

FAILURES = ("no_answer", "cut_off", "timed_out", "unscored")
BY_PROBLEM = (
    *("keys", "samples", "correct", "majority", "error_entropy", "offsets"),
    *("rewards", "answers", "checks", "columns"),
)


def content_keys(texts: Iterable[str]) -> list[str]:
    """Return a key for each problem's text, by which it is found in other evaluations.

    Whitespace is normalised first. A repeated text gets a numbered suffix.
    """
    seen, keys = Counter[str](), []
    for text in texts:
        key = hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:16]
        keys.append(f"{key}-{seen[key]}" if seen[key] else key)
        seen[key] += 1
    return keys


def answer_fingerprint(answer: str | None) -> str | None:
    """Fingerprint an answer's canonical form, so that 1,000 and 1000 give the same result."""
    return None if answer is None else fingerprints.of_data(canonical(answer))


@dataclass
class ProblemCounts:
    """The per-problem counts of one evaluation. Each list but `caveats` is indexed by problem."""

    keys: list[str] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    correct: list[int] = field(default_factory=list)
    majority: list[float] = field(default_factory=list)
    """1 if the most common answer is correct, and 1/n if it is correct in an n-way tie."""
    error_entropy: list[float | None] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """The byte offset of the problem's row in the samples file."""
    failures: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAILURES, 0))
    rewards: list[float | None] = field(default_factory=list)
    """The mean reward of the problem's samples."""
    answers: list[str | None] = field(default_factory=list)
    checks: list[str | None] = field(default_factory=list)
    columns: list[str | None] = field(default_factory=list)
    """`answers`, `checks` and `columns` hold fingerprints of the reference answer, of the tests or
    options, and of the columns that a reward function may read."""
    has_verdicts: bool = True
    caveats: list[str] = field(default_factory=list)
    """The caveats that were stored with the samples."""

    def add(self, row: dict[str, Any], offset: int) -> None:
        """Count one problem's row, which starts at byte `offset` of the samples file."""
        rollouts = row["rollouts"]
        verdicts = Counter(rollout["verdict"] for rollout in rollouts)
        votes = Counter(r["error_class"] for r in rollouts if r["verdict"] == "wrong")
        right, most = verdicts["correct"], max(votes.values(), default=0)
        rivals = sum(count == right for count in votes.values())
        errors = [*votes.values(), *filter(None, [verdicts["no_answer"], verdicts["timed_out"]])]
        total = sum(errors)
        self.keys.append(row["key"])
        self.samples.append(len(rollouts))
        self.correct.append(right)
        self.majority.append(1 / (1 + rivals) if right and right >= most else 0.0)
        entropy = round(sum(n / total * math.log(total / n) for n in errors), 4)
        self.error_entropy.append(entropy if total > 1 and None not in votes else None)
        self.offsets.append(offset)
        rewards = [r["reward"] for r in rollouts if r.get("reward") is not None]
        self.rewards.append(sum(rewards) / len(rewards) if rewards else None)
        self.answers.append(answer_fingerprint(row.get("answer")))
        self.checks.append(row.get("checks"))
        self.columns.append(row.get("columns"))
        self.caveats += [text for text in row.get("caveats", ()) if text not in self.caveats]
        verdicts["cut_off"] = sum(not rollout["finished"] for rollout in rollouts)
        self.failures = {name: self.failures[name] + verdicts[name] for name in FAILURES}

    def only(self, places: Sequence[int] | Ints) -> "ProblemCounts":
        """Return the counts of the problems at these indices. `failures` still covers all."""
        filled = (name for name in BY_PROBLEM if getattr(self, name))
        lists: dict[str, Any] = {n: [getattr(self, n)[index] for index in places] for n in filled}
        return replace(self, **lists)

    def pass_at(self, ks: list[int] | None = None) -> Floats:
        """Return pass@k with a row for each problem and a column for each k.

        By default it covers every k for which all problems have enough samples.
        """
        # Many problems have the same two counts, so each distinct pair is computed only once.
        outcomes = np.array(self.samples) << 32 | np.array(self.correct)
        distinct, index = np.unique(outcomes, return_inverse=True)
        table = pass_at_k(distinct & 0xFFFFFFFF, distinct >> 32)
        return (table if ks is None else table[:, np.array(ks) - 1])[index]
