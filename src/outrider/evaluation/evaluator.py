"""Running an evaluation: reuse the stored samples that are still valid, sample the rest, grade."""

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
"""The random stream of evaluations. It is separate, so that evaluating does not change a run."""
SAVE_SECONDS, SAVE_ROLLOUTS = 5.0, 8192
OTHER_TASKS = (
    "The environment began the samples of a problem with different texts. If those are different "
    "tasks, pass@k is not that of one task: make the task follow from the `seed` of `reset`."
)
VOTING_DOMAINS = {"math", "choice", "text"}


class Responder(NamedTuple):
    """A model or an endpoint to evaluate, with one set's problems in the form that it reads."""

    respond: Respond
    problems: Sequence[Problem]
    prompt: Callable[[int], Any]
    """Maps a problem's index to the model's full input and to whatever ends its response."""
    identity: dict[str, str]
    """Fingerprints of the loaded weights (`weights`) and of the files or server (`model`)."""
    caveats: Sequence[str] = ()
    """Caveats of the responses. An endpoint may add to them while it responds."""

    @classmethod
    def of_model(
        cls, runtime: "Runtime", problems: Sequence[Problem], weights: str, model: str
    ) -> "Responder":
        """Return the responder for the weights that the runtime's sampler currently holds."""
        ends, identity = sorted(runtime.source.end_tokens), {"weights": weights, "model": model}
        tools = [runtime.toolbox.fingerprint] if runtime.toolbox else []
        return cls(
            runtime.respond, problems, lambda i: (problems[i].tokens, ends, *tools), identity
        )


@dataclass
class Evaluator:
    """Evaluates one model on one set, and stores the samples.

    Each stored row has fingerprints of what sampled it and of what graded it, so that a later call
    can tell whether to reuse it, grade it again or refuse it.
    """

    config: RunConfig
    rewards: Rewards | ScoreReader
    file: SampleFile
    items: Sequence[RawExample]

    def __post_init__(self) -> None:
        self.keys = content_keys(example.text for example in self.items)
        self.indices = {key: index for index, key in enumerate(self.keys)}
        self.has_reward_function = isinstance(self.rewards, Rewards) and bool(
            self.rewards.functions
        )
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
        """Sample and grade what the samples file lacks, and return the evaluation of all of it.

        With `on_accepted`, stored samples from another model or prompt raise an InputError, and
        `on_accepted` is called once it is clear that there are none. Without it they are discarded.
        """
        conditions, wanted = eval_set.conditions(self.config), eval_set.params.samples

        def origin(index: int) -> Row:
            asked = fingerprints.of_data(responder.prompt(index), conditions, self.config.seed)
            row: Row = {**responder.identity, "asked": asked}
            if responder.caveats:
                row["caveats"] = list(responder.caveats)
            return row

        stored, stale = self._stored(origin, may_discard=not on_accepted)
        if on_accepted:
            on_accepted()
        if stale and isinstance(self.rewards, Rewards) and self.rewards.read_environments:
            logger.info(f"{eval_set.name}: playing again, as the rewards read the environments")
            distributed.once(self.file.discard)()
            stored.clear()
        elif stale:
            self.regrade(responder.problems)
        if stored:
            again = ", and graded them again" if stale else ""
            logger.info(f"{eval_set.name}: reused {stored.total():,} stored samples{again}")
        queue = deque[RolloutJob]()
        for index, key in enumerate(self.keys):
            if stored[key] < wanted:
                stream = EVALUATION, step % 2**32, crc32(key.encode())
                problem = responder.problems[index]
                seeds = derive_seeds(self.config.seed, stream, wanted)[stored[key] :]
                # The task's seed leaves out the step, so that every evaluation has the same tasks.
                queue.append(RolloutJob(problem.tokens, seeds, problem, (index,), False, stream[2]))
        with console.activity(f"evaluating {eval_set.name}", sum(len(job.seeds) for job in queue)):
            for batch in self.generator.run(responder.respond, queue):
                rows = (self._row(index, origin(index), each) for (index,), each in batch.items())
                distributed.once(self.file.append)(rows)
        return self.conclude(eval_set.name, step, conditions, eval_set.all_caveats())

    def store(self, responses: Iterable[list[Attempt]]) -> None:
        """Grade and store existing responses, given as one list for each problem, in order."""
        numbered = (((index,), attempts, False) for index, attempts in enumerate(responses))
        for batch in self.generator.grade(numbered):
            self.file.append(self._row(p, {"weights": ""}, each) for (p,), each in batch.items())
            self.rewards.settle()

    def regrade(self, problems: Sequence[Problem]) -> None:
        """Grade the stored responses again, and rewrite the samples file."""
        waiting: dict[int, Row] = {}

        def responses() -> Responses:
            for number, row in enumerate(self.file.rows()):
                waiting[number] = row
                yield (number,), stored_attempts(row, problems[self.indices[row["key"]]]), False

        def renewed() -> Iterator[Row]:
            for batch in self.generator.grade(responses()):
                for (number,), rollouts in batch.items():
                    old = waiting.pop(number)
                    new = self._row(self.indices[old["key"]], {}, rollouts)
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
        """Finish the samples file, and compute the evaluation from its counts."""
        rule = self.rewards.rule
        votes = rule.by_built_in and all(example.domain in VOTING_DOMAINS for example in self.items)
        counts = self.file.finish(self.keys, has_verdicts=not rule.absent)
        evaluation = Evaluation.of(
            counts,
            votes,
            step=step,
            dataset=name,
            protocol=protocol | self.rewards.conditions,
            samples_file=self.file.name,
            caveats=[*caveats, *counts.caveats, *_caveats_of(counts)],
        )
        if not rule.by_built_in:
            evaluation = replace(evaluation, no_answer=None)
        return evaluation

    @distributed.once
    def _stored(self, origin: Callable[[int], Row], may_discard: bool) -> tuple[Counter[str], bool]:
        """Return each problem's number of stored samples, and whether they need regrading."""
        counts = Counter[str]()
        # A reward function may read files or servers that no fingerprint covers, so its verdicts
        # on a finished evaluation are never reused.
        stale = self.rewards.rule.reopened or (
            self.has_reward_function and bool(self.file.counts().keys)
        )
        for row in self.file.rows():
            if change := self._other_origin(row, origin):
                if not may_discard:
                    raise InputError(
                        f"Cannot add to {self.file.path}: the {change} changed. "
                        f"Choose another --out."
                    )
                self.file.discard()  # They are from a run that trained nothing and now restarts.
                return Counter(), False
            grading = self._grading(self.indices[row["key"]])
            stale |= any(row.get(key) != value for key, value in grading.items())
            counts[row["key"]] += len(row["rollouts"])
        return counts, stale and bool(counts)

    def _other_origin(self, row: Row, origin: Callable[[int], Row]) -> str | None:
        """Say what has changed since the row was sampled, or return None if nothing has."""
        if row["key"] not in self.indices:
            return "problems have"
        ours = origin(self.indices[row["key"]])
        for key in "weights", "model", "asked":
            if row.get(key, ours[key]) != ours[key]:
                return "prompts have" if key == "asked" else "model has"
        return None

    def _grading(self, index: int) -> Row:
        """Return the fields of a row that identify how the problem is graded."""
        example = self.items[index]
        checks = getattr(example.checks, "job", example.checks)
        return {
            "graded_by": self.rewards.fingerprint,
            "answer": example.answer,
            "checks": fingerprints.of_data(checks) if checks else None,
            "columns": fingerprints.of_row(example.columns) if self.has_reward_function else None,
        }

    def _row(self, index: int, origin: Row, rollouts: list[Rollout]) -> Row:
        content = rollouts_row(
            self.items[index].prompt, self.items[index].answer, rollouts, self.has_reward_function
        )
        if len({each.episode.opening for each in rollouts if each.episode}) > 1:
            origin = origin | {"caveats": [*origin.get("caveats", ()), OTHER_TASKS]}
        return {"key": self.keys[index]} | origin | self._grading(index) | content


def _caveats_of(counts: ProblemCounts) -> Iterator[str]:
    if not counts.has_verdicts:
        return
    total, fewest, most = sum(counts.samples), min(counts.samples), max(counts.samples)
    for name, why in ("unscored", "got no verdict"), ("timed_out", "ran out of time in grading"):
        if count := counts.failures[name]:
            yield f"{count:,} of the {total:,} samples {why}, and count as wrong."
    if fewest < most:
        usual = max(statistics.multimode(counts.samples))
        usual = most if usual == fewest else usual
        enough = counts.only([index for index, n in enumerate(counts.samples) if n >= usual])
        short = len(counts.keys) - len(enough.keys)
        yield (
            f"pass@k stops at k = {fewest}, because {short:,} of the {len(counts.keys):,} problems "
            f"have fewer than {usual} samples. On the other {len(enough.keys):,}, pass@{usual} is "
            f"{enough.pass_at([usual]).mean():.1%}; --samples {usual} evaluates those alone."
        )
