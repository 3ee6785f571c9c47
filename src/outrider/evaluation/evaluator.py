"""Making an evaluation: reuse the samples that still hold, ask for the rest, and grade them."""

import logging
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

from outrider import console, distributed, fingerprints, storage
from outrider.config.engine import RunConfig
from outrider.data.column_mapping import RawExample
from outrider.data.responses import ScoreReader
from outrider.errors import InputError
from outrider.evaluation.counts import ProblemCounts, content_keys
from outrider.evaluation.eval_sets import EvalSet
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.samples import Row, SampleFile, rollouts_row, stored_attempts
from outrider.inference.base import derive_seeds
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.rollouts.generator import Respond, Responses, RolloutGenerator, RolloutJob
from outrider.types import Problem, Rollout

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from outrider.rollouts.runtime import Runtime

EVALUATION = 1
"""Evaluations draw on random numbers of their own, so that they do not change a run."""
SAVE_SECONDS, SAVE_ROLLOUTS = 5.0, 8192
VOTING_DOMAINS = {"math", "choice", "text"}


class Responder(NamedTuple):
    """A model or a server, together with the problems of one set as it will read them."""

    respond: Respond
    problems: Sequence[Problem]
    prompt: Callable[[int], Any]
    """All that it reads of the problem in that place, and whatever ends its response."""
    identity: dict[str, str]
    """Fingerprints of its `weights` as loaded, and of the `model`'s files or server."""
    caveats: Sequence[str] = ()
    """It may add to them as it responds."""

    @classmethod
    def of_model(
        cls, runtime: "Runtime", problems: Sequence[Problem], weights: str, model: str
    ) -> "Responder":
        """The responder of the model whose weights the runtime's sampler has."""
        ends, identity = sorted(runtime.source.end_tokens), {"weights": weights, "model": model}
        return cls(
            runtime.respond, problems, lambda place: (problems[place].tokens, ends), identity
        )


@dataclass
class Evaluator:
    """Makes one evaluation. Each row that it stores says what sampled it and what graded it."""

    config: RunConfig
    rewards: Rewards | ScoreReader
    file: SampleFile
    items: Sequence[RawExample]

    def __post_init__(self) -> None:
        self.keys = content_keys(item.text for item in self.items)
        self.places = {key: place for place, key in enumerate(self.keys)}
        self.by_function = isinstance(self.rewards, Rewards) and bool(self.rewards.functions)
        self.generator = RolloutGenerator(
            self.rewards, self.config.team, SAVE_ROLLOUTS, SAVE_SECONDS
        )

    def evaluate(
        self,
        eval_set: EvalSet,
        step: int,
        responder: Responder,
        on_accepted: Callable[[], None] | None = None,
    ) -> Evaluation:
        """Sample what the file lacks, and count all of it.

        Stored samples of another model or prompt are refused, and `on_accepted` is called if there
        are none. Without `on_accepted` they are discarded.
        """
        conditions, wanted = eval_set.conditions(self.config), eval_set.params.samples

        def origin(place: int) -> Row:
            asked = fingerprints.of_data(responder.prompt(place), conditions, self.config.seed)
            caveats = {"caveats": list(responder.caveats)} if responder.caveats else {}
            return responder.identity | {"asked": asked} | caveats

        stored, stale = self._stored(origin, may_discard=not on_accepted)
        if on_accepted:
            on_accepted()
        if stale:
            self.regrade(responder.problems)
        if stored:
            again = ", and graded them again" if stale else ""
            logger.info(f"{eval_set.name}: reused {stored.total():,} stored samples{again}")
        queue = deque[RolloutJob]()
        for place, key in enumerate(self.keys):
            if stored[key] < wanted:
                stream, problem = (
                    (EVALUATION, step % 2**32, crc32(key.encode())),
                    responder.problems[place],
                )
                seeds = derive_seeds(self.config.seed, stream, wanted)[stored[key] :]
                queue.append(RolloutJob(problem.tokens, seeds, problem, (place,)))
        with console.activity(f"evaluating {eval_set.name}", sum(len(job.seeds) for job in queue)):
            for batch in self.generator.run(responder.respond, queue):
                rows = (self._row(place, origin(place), each) for (place,), each in batch.items())
                distributed.once(self.file.append)(rows)
        return self.conclude(eval_set.name, step, conditions, eval_set.all_caveats())

    def store(self, responses: Iterable[list[Attempt]]) -> None:
        """Grade and store responses that exist already, given for each problem in turn."""
        numbered = (((place,), attempts, False) for place, attempts in enumerate(responses))
        for batch in self.generator.grade(numbered):
            self.file.append(self._row(p, {"weights": ""}, each) for (p,), each in batch.items())
            self.rewards.settle()

    def regrade(self, problems: Sequence[Problem]) -> None:
        """Grade the stored text again."""
        waiting: dict[int, Row] = {}

        def responses() -> Responses:
            for number, row in enumerate(self.file.rows()):
                waiting[number] = row
                yield (number,), stored_attempts(row, problems[self.places[row["key"]]]), False

        def renewed() -> Iterator[Row]:
            for batch in self.generator.grade(responses()):
                for (number,), rollouts in batch.items():
                    old = waiting.pop(number)
                    new = self._row(self.places[old["key"]], {}, rollouts)
                    for rollout, earlier in zip(new["rollouts"], old["rollouts"], strict=True):
                        rollout |= {k: earlier[k] for k in ("tokens", "ids") if k in earlier}
                    yield old | new

        with console.activity("grading stored samples"):
            distributed.once(storage.write_rows)(self.file.path, renewed())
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
        return evaluation

    @distributed.once
    def _stored(self, origin: Callable[[int], Row], may_discard: bool) -> tuple[Counter[str], bool]:
        """How many samples each problem has, and whether they must be graded again."""
        counts = Counter[str]()
        # What a function reads from files or servers cannot be seen, so its verdicts on a
        # finished evaluation are never taken over.
        stale = self.rewards.rule.reopened or (self.by_function and bool(self.file.tally().keys))
        for row in self.file.rows():
            if change := self._other_origin(row, origin):
                if not may_discard:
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

    def _row(self, place: int, origin: Row, rollouts: list[Rollout]) -> Row:
        content = rollouts_row(
            self.items[place].prompt, self.items[place].answer, rollouts, self.by_function
        )
        return {"key": self.keys[place]} | origin | self._grading(place) | content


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
