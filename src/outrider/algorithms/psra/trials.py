"""Discovery's rollouts, cached on disk by request so that a rerun does not sample them again."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outrider import console, distributed, fingerprints
from outrider.algorithms.context import MethodContext
from outrider.models.hidden_states import HiddenStates
from outrider.rewards.verifier import Attempt
from outrider.rollouts.generator import RolloutGenerator
from outrider.storage import read_json, write_atomically
from outrider.types import Completion, Ints, Problem, Request

DISCOVERY = 2
"""The key of discovery's random stream, which keeps it independent of training and evaluation."""
ROLLOUTS_PER_FILE = 1024


class Trials(NamedTuple):
    """The rollouts of several problems, one problem after another."""

    tokens: list[Ints]
    texts: list[str]
    correct: Ints


class TrialStore:
    """Samples rollouts for discovery, and caches them in the repertoire's folder."""

    def __init__(self, context: MethodContext, folder: Path) -> None:
        self.context, self.folder = context, folder / "samples"
        self.tokens = 0
        """The response tokens of all requests so far, including those served from the cache."""
        runtime = context.runtime
        runtime.rewards.rule.needed_by = runtime.rewards.rule.needed_by or "Finding strategies"
        sampling = runtime.config.model_dump(include={"seed", "temperature", "max_new_tokens"})
        if context.params.stop:
            sampling["stop"] = context.params.stop
        self.sampled_by = fingerprints.of_data(context.base.fingerprint(), sampling)

    def sample(self, what: str, problems: Sequence[Problem], count: int) -> Trials:
        """Return `count` rollouts of each problem. `what` labels the progress bar."""
        rows, size = [], max(1, ROLLOUTS_PER_FILE // count)
        with console.activity(what, len(problems) * count):
            for start in range(0, len(problems), size):
                rows += self._stored(problems[start : start + size], count)
        self.tokens += sum(len(tokens) for tokens, _, _ in rows)
        tokens, texts, correct = zip(*rows, strict=True)
        return Trials([np.array(each, np.int32) for each in tokens], list(texts), np.array(correct))

    def embed(self, problems: Sequence[Problem], trials: Trials) -> HiddenStates:
        """Return the base model's hidden states for the rollouts.

        Pass the unguided problems, so that guidance shows only through its effect on the response.
        """
        count = len(trials.tokens) // len(problems)
        pairs = [(problems[i // count].tokens, tokens) for i, tokens in enumerate(trials.tokens)]
        return self.context.base.embed(pairs)

    def _stored(self, problems: Sequence[Problem], count: int) -> list[Any]:
        asked = [count, *((problem.tokens.tolist(), problem.answer) for problem in problems)]
        name = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
        path = self.folder / f"{name}.json"
        checks = [getattr(problem.checks, "job", problem.checks) for problem in problems]
        columns = [fingerprints.of_row(problem.columns) for problem in problems]
        graded_by = fingerprints.of_data(self.context.runtime.rewards.fingerprint, checks, columns)
        stored: Any = distributed.once(lambda: read_json(path) if path.exists() else {})()
        if isinstance(stored, list):  # format version 1 did not say how they were graded
            stored = {"sampled_by": self.sampled_by, "graded_by": None, "rows": stored}
        if stored.get("sampled_by") != self.sampled_by:
            rows = self._sampled(problems, count, int(name, 16))
        elif stored["graded_by"] != graded_by:
            rows = distributed.once(self._graded_again)(problems, stored["rows"])
            self.context.runtime.rewards.settle()
        else:
            return stored["rows"]
        stored = {"sampled_by": self.sampled_by, "graded_by": graded_by, "rows": rows}
        distributed.once(write_atomically)(path, json.dumps(stored))
        return rows

    def _sampled(self, problems: Sequence[Problem], count: int, key: int) -> list[Any]:
        with self.context.sampling(DISCOVERY, key) as rollouts:
            groups = rollouts.sample([Request(problem, count) for problem in problems])
        return [
            (r.tokens.tolist(), r.text, int(r.verdict.correct))
            for group in groups
            for r in group.rollouts + group.unscored
        ]

    def _graded_again(self, problems: Sequence[Problem], rows: list[Any]) -> list[Any]:
        runtime, count, attempts = self.context.runtime, len(rows) // len(problems), []
        for index, (tokens, text, _) in enumerate(rows):
            written = runtime.source.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            stopped = any(string in written for string in self.context.params.stop)
            finished = stopped or tokens[-1] in runtime.source.end_tokens
            completion = Completion(np.array(tokens), np.empty(0), np.empty(0), finished)
            attempts.append(Attempt(problems[index // count], completion, text))
        (batch,) = RolloutGenerator(runtime.rewards).grade([((), attempts, False)])
        return [(r.tokens.tolist(), r.text, int(r.verdict.correct)) for r in batch[()]]
