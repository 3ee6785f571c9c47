"""Filling an evaluation: reuse the samples that still hold, ask for the rest, and grade them."""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple
from zlib import crc32

from outrider import distributed, fingerprints, storage
from outrider.config import SamplingConfig, TrainConfig
from outrider.console import Display
from outrider.data.column_mapping import RawExample
from outrider.data.responses import ScoreReader
from outrider.errors import InputError
from outrider.evaluation.counts import ProblemCounts, content_keys
from outrider.evaluation.eval_sets import EvalSet
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.samples import Row, SampleFile, group_row, stored_attempts
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.rollouts.step import graded, seeds
from outrider.runs.folder import RunFolder
from outrider.types import Group, Ints, Problem

EVALUATION = 1
"""Evaluations draw on random numbers of their own, so that they do not change a run."""
SAVE_SECONDS, SAVE_ROLLOUTS = 5.0, 8192
VOTING_DOMAINS = {"math", "choice", "text"}
Arrivals = Iterable[tuple[int, list[Attempt]]]
Respond = Callable[[dict[int, Ints]], Arrivals]
"""From seeds by the problem's place in its set, to as many attempts for each, in any order."""


class Responder(NamedTuple):
    """A model or a server, as it stands before one set of problems."""

    respond: Respond
    problems: Sequence[Problem]
    prompt: Callable[[int], Any]
    """All that it reads of the problem in that place, and whatever ends its response."""
    identity: dict[str, str]
    """Fingerprints of its `weights` as loaded, and of the `model`'s files or server."""
    caveats: Sequence[str] = ()
    """It may add to them as it responds."""


@dataclass
class Evaluator:
    """Makes one evaluation. Each stored row says what sampled it and what graded it."""

    config: SamplingConfig
    folder: RunFolder
    rewards: Rewards | ScoreReader
    display: Display
    file: SampleFile
    items: Sequence[RawExample]
    on_accepted: Callable[[], None] = field(default=lambda: None)
    """Called once the stored samples are known to be of this evaluation."""

    @cached_property
    def keys(self) -> list[str]:
        return content_keys(item.text for item in self.items)

    @cached_property
    def places(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self.keys)}

    @property
    def by_function(self) -> bool:
        return isinstance(self.rewards, Rewards) and bool(self.rewards.functions)

    def evaluate(self, eval_set: EvalSet, step: int, responder: Responder) -> Evaluation:
        conditions, wanted = eval_set.conditions(self.config), eval_set.protocol.samples or 0

        def origin(place: int) -> Row:
            asked = fingerprints.of_data(responder.prompt(place), conditions, self.config.seed)
            caveats = {"caveats": list(responder.caveats)} if responder.caveats else {}
            return responder.identity | {"asked": asked} | caveats

        stored, stale = self._stored(origin)
        self.on_accepted()
        if stale:
            self._regrade(responder.problems)
        if stored:
            again = ", and graded them again" if stale else ""
            self.display.say(f"{eval_set.name}: reused {stored.total():,} stored samples{again}")
        missing = {}
        for place, key in enumerate(self.keys):
            if stored[key] < wanted:
                stream = EVALUATION, step % 2**32, crc32(key.encode())
                missing[place] = seeds(self.config.seed, stream, wanted)[stored[key] :]
        if missing:
            total = sum(map(len, missing.values()))
            with self.display.activity(f"evaluating {eval_set.name}", total):
                if distributed.world_size() == 1:
                    self.store(responder.respond(missing), origin)
                else:
                    self._spread(missing, responder.respond, origin)
        caveats = [*eval_set.caveats, *eval_set.reading.caveats()]
        return self.conclude(eval_set.name, step, conditions, caveats)

    def regrade(self, eval_set: EvalSet, step: int, problems: Sequence[Problem]) -> None:
        """A finished evaluation, from its stored text."""
        self._regrade(problems)
        caveats = [*eval_set.caveats, *eval_set.reading.caveats()]
        self.conclude(eval_set.name, step, eval_set.conditions(self.config), caveats)

    def store(self, arrivals: Arrivals, origin: Callable[[int], Row]) -> None:
        for rows in self._rows(arrivals, origin):
            self.file.append(rows)
            self.rewards.settle()

    @distributed.once
    def conclude(
        self, name: str, step: int, protocol: dict[str, Any], caveats: Sequence[str]
    ) -> Evaluation:
        rule = self.rewards.rule
        votes = rule.by_built_in and all(item.domain in VOTING_DOMAINS for item in self.items)
        tally = self.file.finish(self.keys, has_verdicts=not rule.absent)
        evaluation = Evaluation.of(
            tally,
            votes,
            step=step,
            dataset=name,
            protocol=protocol | self.rewards.conditions,
            samples_file=self.file.name,
            caveats=[*caveats, *tally.caveats, *_caveats_of(tally)],
        )
        if not rule.by_built_in:
            evaluation = replace(evaluation, no_answer=None)
        self.folder.record_evaluation(evaluation)
        return evaluation

    @distributed.once
    def _stored(self, origin: Callable[[int], Row]) -> tuple[Counter[str], bool]:
        """How many samples each problem has, and whether they must be graded again."""
        counts = Counter[str]()
        # What a function reads from files or servers cannot be seen, so its verdicts on a
        # finished evaluation are never taken over.
        stale = self.rewards.rule.reopened or (self.by_function and bool(self.file.tally().keys))
        for row in self.file.rows():
            if change := self._other_origin(row, origin):
                if not isinstance(self.config, TrainConfig):
                    raise InputError(
                        f"Cannot add to {self.file.path}: the {change} changed. "
                        f"Choose another --out."
                    )
                self.file.discard()  # of a run that had trained nothing, and now starts anew
                return Counter(), False
            grading = self._grading(self.places[row["key"]])
            stale |= any(row.get(key) != value for key, value in grading.items())
            counts[row["key"]] += len(row["rollouts"])
        return counts, stale and bool(counts)

    def _other_origin(self, row: Row, origin: Callable[[int], Row]) -> str | None:
        if row["key"] not in self.places:
            return "problems have"
        ours = origin(self.places[row["key"]])
        for key, what in (
            ("weights", "model has"),
            ("model", "model has"),
            ("asked", "prompts have"),
        ):
            if row.get(key, ours[key]) != ours[key]:
                return what
        return None

    def _grading(self, place: int) -> Row:
        item = self.items[place]
        checks = getattr(item.checks, "job", item.checks)
        return {
            "graded_by": self.rewards.fingerprint,
            "answer": item.answer,
            "checks": fingerprints.of_data(checks) if checks else None,
            "columns": fingerprints.of_row(item.columns) if self.by_function else None,
        }

    def _regrade(self, problems: Sequence[Problem]) -> None:
        def renewed() -> Iterator[Row]:
            waiting: deque[Row] = deque()

            def arrivals() -> Arrivals:
                for row in self.file.rows():
                    waiting.append(row)
                    place = self.places[row["key"]]
                    yield place, stored_attempts(row, problems[place])

            for new in chain.from_iterable(self._rows(arrivals(), lambda _: {})):
                old = waiting.popleft()
                for rollout, earlier in zip(new["rollouts"], old["rollouts"], strict=True):
                    rollout |= {key: earlier[key] for key in ("tokens", "ids") if key in earlier}
                yield old | new

        with self.display.activity("grading stored samples"):
            distributed.once(storage.write_rows)(self.file.path, renewed())
        self.rewards.settle()

    def _spread(
        self, seeds: dict[int, Ints], respond: Respond, origin: Callable[[int], Row]
    ) -> None:
        """In waves, after each of which the first rank stores what all have sampled."""
        team, places = self.config.team, list(seeds)
        size = max(1, SAVE_ROLLOUTS // len(seeds[places[0]])) * distributed.world_size()
        for wave in (places[start : start + size] for start in range(0, len(places), size)):
            ours = distributed.share(wave, [len(seeds[place]) for place in wave], team)
            arrivals = respond({place: seeds[place] for place in ours})
            turns = islice(arrivals, distributed.rank() % team, None, team)
            ours_graded = chain.from_iterable(self._rows(turns, origin))
            rows: list[list[Row]] = distributed.each(partial(list, ours_graded))
            distributed.once(self.file.append)(chain.from_iterable(rows))
            self.rewards.settle()

    def _rows(self, arrivals: Arrivals, origin: Callable[[int], Row]) -> Iterator[list[Row]]:
        for batch in self._batches(arrivals):
            rollouts = graded([attempts for _, attempts in batch], self.rewards)
            yield [
                {"key": self.keys[place]}
                | origin(place)
                | self._grading(place)
                | group_row(Group(attempts[0].problem, each), with_ids=self.by_function)
                for (place, attempts), each in zip(batch, rollouts, strict=True)
            ]

    def _batches(self, arrivals: Arrivals) -> Iterator[list[tuple[int, list[Attempt]]]]:
        batch, size, began = [], 0, time.monotonic()
        try:
            for place, attempts in arrivals:
                self.rewards.begin(attempts)
                self.display.add_rollouts(len(attempts))
                batch.append((place, attempts))
                size += len(attempts)
                if size >= SAVE_ROLLOUTS or time.monotonic() - began > SAVE_SECONDS:
                    yield batch
                    batch, size, began = [], 0, time.monotonic()
        except (Exception, KeyboardInterrupt):
            yield batch  # what has been paid for is kept
            raise
        yield batch


def _caveats_of(tally: ProblemCounts) -> Iterator[str]:
    if not tally.has_verdicts:
        return
    total, fewest, most = sum(tally.samples), min(tally.samples), max(tally.samples)
    for name, why in ("unscored", "got no verdict"), ("timed_out", "ran out of time in grading"):
        if count := tally.failures[name]:
            yield f"{count:,} of the {total:,} samples {why}, and count as wrong."
    if fewest < most:
        usual = max(statistics.multimode(tally.samples))
        usual = most if usual == fewest else usual
        enough = tally.only([place for place, n in enumerate(tally.samples) if n >= usual])
        short = len(tally.keys) - len(enough.keys)
        yield (
            f"pass@k stops at k = {fewest}, because {short:,} of the {len(tally.keys):,} problems "
            f"have fewer than {usual} samples. On the other {len(enough.keys):,}, pass@{usual} is "
            f"{enough.pass_at([usual]).mean():.1%}; --samples {usual} evaluates those alone."
        )
