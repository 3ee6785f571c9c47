"""PSRA during training.

Each problem has an unguided arm, and a guided arm for each strategy. A step samples a few rollouts
(probes) of every arm, spends a pooled budget on the arms most likely to become mixed, and trains
the unguided prompt on the guided successes too.
"""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from outrider import distributed
from outrider.algorithms.context import MethodContext
from outrider.algorithms.part import Part, Step
from outrider.algorithms.psra import allocation
from outrider.algorithms.psra.command import STRATEGIES
from outrider.algorithms.psra.config import DiscoveryConfig
from outrider.algorithms.psra.discovery import Discovery, guided_prompt
from outrider.algorithms.psra.page import run_tables, write_strategies
from outrider.algorithms.psra.repertoire import TEXT_FILE, Repertoire, copy_repertoire
from outrider.algorithms.psra.tracking import NONE, Tracker
from outrider.config.commands import Command
from outrider.config.fields import Count, Texts
from outrider.config.training import TrainConfig
from outrider.data.column_mapping import text_of
from outrider.errors import InputError
from outrider.evaluation.counts import content_keys
from outrider.evaluation.history import Trend
from outrider.report.methods import Panels, ReportTable
from outrider.types import (
    Batch,
    Floats,
    Group,
    Ints,
    Metrics,
    Problem,
    Request,
    Rollout,
    TrainingSample,
)

logger = logging.getLogger(__name__)

GENERIC = [
    "Name the unknowns, write equations for them, and solve those.",
    "Break the problem into smaller parts, and settle them one by one.",
    "Look for a known formula or theorem that applies, and use it.",
    "Work backwards from what is asked to what is given.",
    "Try small or extreme cases first, and look for a pattern.",
]
RECENT_PROBES, MOST_PRESERVATION = 2048, 0.5
Arms = list[list[Group | None]]
"""A step's groups by problem and arm. Arm 0 is unguided. None marks an overlong prompt."""


class Psra(Part):
    """PSRA: prompt the model into strategies that it seldom uses, and train on them."""

    repertoire: Path | None = None
    """A folder from outrider strategies. Without one, it is built first."""
    probes: Annotated[Count, Field(ge=2)] = 2
    """The first rollouts of each arm. An arm is a problem with one instruction, or with none."""
    budget: Annotated[int, Field(ge=0, le=1 << 16)] = 10
    """Further rollouts per problem, pooled over the step."""
    cap: Count = 8
    """The most further rollouts for one arm."""
    rounds: Count = 3
    """The budget is spent in so many rounds, each on what the last has shown."""
    allocation: Literal["greedy", "random"] = "greedy"
    """By the expected gain in mixed groups, or at random as a control."""
    coverage: bool = True
    """Let the prior favour strategies that are predicted for a problem and that no probe took."""
    transfer: Literal["likelihood", "importance"] = "likelihood"
    """A guided rollout's ratio is against the old policy without its instruction, or with it."""
    transfer_failures: bool = False
    """Also train the unguided prompt against guided rollouts that failed. By default only
    successes are transferred, as in the paper."""
    preservation: NonNegativeFloat = 0.1
    """The weight of the extra loss under the guided prompt, which keeps an instruction working. It
    rises as the instruction loses its effect."""
    strategies: PositiveInt | None = None
    """Use only so many, those with the largest lift."""
    generic: bool = False
    """A control: five fixed instructions in place of a repertoire."""
    instructions: Texts = []
    """A control: your own instructions in place of a repertoire."""
    discovery: DiscoveryConfig = DiscoveryConfig()

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "token"}}
    needs_verdicts: ClassVar[bool] = True
    may_change: ClassVar[set[str]] = {"repertoire"}  # a run has its own copy
    commands: ClassVar[dict[str, Command]] = {"strategies": STRATEGIES}
    drops_unmixed: ClassVar[bool] = True
    panels: ClassVar[Panels] = {
        "PSRA: success of each arm's probes": ("share", {"psra/success/*": ""}),
        "PSRA: each arm's share of the budget": ("share", {"psra/budget/*": ""}),
        "PSRA: steerability": ("share of that at certification", {"psra/steerability/*": ""}),
        "PSRA: use without guidance": ("share of unguided probes", {"psra/occupancy/*": ""}),
    }

    refuses: ClassVar[dict[str, str]] = {
        "multi-turn": "its strategies are found in single replies, and certified without tools"
    }

    _context: MethodContext
    _repertoire: Repertoire | None = None
    _tracker: Tracker
    _arms: dict[str, str] = {}
    _state: dict[str, Any] = {}
    _metrics: Metrics = {}
    _unguided: dict[int, tuple[Problem, int]] = {}
    """Maps the `id` of each guided prompt's tokens to its original problem and strategy index."""

    @property
    def needs_base(self) -> bool:  # type: ignore[override]
        """Whether a repertoire is used. The controls embed nothing, so they need no base model."""
        return not (self.generic or self.instructions)

    def prepare(self, config: TrainConfig) -> None:
        if sum(map(bool, (self.repertoire, self.generic, self.instructions))) > 1:
            raise InputError(
                "Give one of --psra.repertoire, --psra.generic and --psra.instructions."
            )
        if self.repertoire:
            self.repertoire = self.repertoire.absolute()
        if self.repertoire and not (config.out / "strategies" / TEXT_FILE).exists():
            _usable(Repertoire.load(self.repertoire), self.repertoire)

    def most_rollouts(self, group_size: int) -> float:
        found = self.discovery.candidates if self.needs_base else len(self.instructions or GENERIC)
        return self.probes * (1 + (self.strategies or found)) + self.budget

    def start(self, context: MethodContext) -> None:
        self._context, named = context, {}
        if self.needs_base:
            self._repertoire = self._load_repertoire(context.folder.path / "strategies")
            named = {each.name: each for each in self._repertoire.strategies[: self.strategies]}
            self._arms = {name: each.instruction for name, each in named.items()}
        else:
            chosen = (self.instructions or GENERIC)[: self.strategies]
            self._arms = {f"s{number}": text for number, text in enumerate(chosen, 1)}
        self._tracker = Tracker(list(named.values()), self._state)
        for name, text in self._arms.items():
            logger.info(f"  {name:<11}{text}")

    def explore(self, step: Step) -> list[Group]:
        self._metrics = {"arms": {"unguided": ""} | self._arms, "embedding_seconds": 0.0}
        arms = self._probe(step)
        successes, tries = _counts(arms)
        reached, opportunity = self._classify_probes(step.problems, arms)
        d, recent = allocation.difficulty(successes, tries), self._state.setdefault("probes", [])
        effects = distributed.once(allocation.fit_effects)(np.array(recent), tries.shape[1])
        spent = self._spend(step, arms, allocation.prior_mean(d, opportunity, effects))

        # Only probes update the prior. It chooses the later rollouts, so those would bias it.
        arm = np.broadcast_to(np.arange(tries.shape[1]), tries.shape)
        recent += np.stack([arm, d, opportunity, successes, tries], -1)[tries > 0].round(4).tolist()
        del recent[:-RECENT_PROBES]
        self._track_problems(step.problems, arms, reached)
        self._metrics["gamma"] = effects.opportunity
        for index, name in enumerate(self._metrics["arms"]):
            self._metrics[f"success/{name}"] = float(
                successes[:, index].sum() / (tries[:, index].sum() or 1)
            )
            self._metrics[f"budget/{name}"] = float(spent[:, index].sum() / (spent.sum() or 1))
        return [group for row in arms for group in row if group]

    def revise(self, batch: Batch) -> Batch:
        groups = [[new for s in group for new in self._transferred(s)] for group in batch.groups]
        return replace(batch, groups=groups)

    def finish_step(self, groups: list[Group]) -> Metrics:
        tracker, metrics = self._tracker, self._metrics
        for index, name in enumerate(self._arms if self._repertoire else ()):
            metrics[f"steerability/{name}"] = tracker.steerability[index]
            metrics[f"occupancy/{name}"] = tracker.unguided[index]
            metrics[f"status/{name}"] = tracker.status(index)
        if self._repertoire and self._context.step == 1:
            findings = self._repertoire.findings
            metrics["discovery_tokens"] = findings["search_tokens"] + findings["trial_tokens"]
            self._context.tokens_beforehand += metrics["discovery_tokens"]
        return metrics | tracker.recovery()

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    @classmethod
    def tables(
        cls, folder: Path, metrics: list[Metrics], trends: dict[str, Trend]
    ) -> list[ReportTable]:
        """Show the strategies at the last step, and the problems that were recovered."""
        return list(run_tables(metrics, trends))

    def _load_repertoire(self, own: Path) -> Repertoire:
        """Return the run's repertoire, after copying or discovering it at the first step.

        The run keeps its own copy, so that it can resume even if the original changes.
        """
        weights = self._context.base.fingerprint()
        if self._context.step == 1 and self.repertoire:
            Repertoire.load(self.repertoire).check_base(weights)
            copy_repertoire(self.repertoire, own)
        elif self._context.step == 1:
            write_strategies(Discovery(self._context, self.discovery, own).run(), own)
        found = _usable(Repertoire.load(own), own)
        found.check_base(weights)
        return found

    def _probe(self, step: Step) -> Arms:
        """Sample the first rollouts of every arm of every problem."""
        texts = self._arms.values()
        prompts = [(guided_prompt(p, text), p) for p in step.problems for text in texts]
        guided = iter(self._context.pose(prompts, "guided"))
        posed = [[problem, *(next(guided) for _ in texts)] for problem in step.problems]
        self._unguided = {
            id(each.tokens): (problem, index)
            for problem, row in zip(step.problems, posed, strict=True)
            for index, each in enumerate(row[1:])
            if each
        }
        groups = iter(
            step.rollouts.sample([Request(p, self.probes) for row in posed for p in row if p])
        )
        return [[next(groups) if problem else None for problem in row] for row in posed]

    def _classify_probes(self, problems: list[Problem], arms: Arms) -> tuple[list[Ints], Floats]:
        """Return the components of each problem's unguided probes, and each arm's opportunity.

        The opportunity o(x, s) is the predicted mass of strategy s's footprint that no probe of
        problem x reached, times the strategy's steerability.
        """
        opportunity = np.zeros((len(arms), len(arms[0])))
        cells = [
            (x, arm, r)
            for x, row in enumerate(arms)
            for arm, g in enumerate(row)
            if g
            for r in g.rollouts
        ]
        if not (self._repertoire and cells):
            return [np.empty(0, int)] * len(arms), opportunity
        components, predicted = self._embed([(problems[x].tokens, r.tokens) for x, _, r in cells])
        x, arm = np.array([cell[:2] for cell in cells]).T
        self._tracker.observe([components[arm == each] for each in range(len(arms[0]))])
        unreached = np.zeros((len(arms), predicted.shape[1]))
        unreached[x] = predicted
        unreached[x, components] = 0
        for index, certificate in enumerate(self._tracker.certificates if self.coverage else ()):
            mass = unreached[:, certificate.footprint].sum(1)
            opportunity[:, index + 1] = mass * self._tracker.steerability[index]
        starts = np.searchsorted(x[arm == 0], range(1, len(arms)))
        return np.split(components[arm == 0], starts), opportunity

    def _embed(self, pairs: list[tuple[Ints, Ints]]) -> tuple[Ints, Floats]:
        """Return each response's component, and the component probabilities for its prompt."""
        assert self._repertoire
        began, space = time.perf_counter(), self._repertoire.space
        states = self._context.base.embed(pairs)
        found = space.components(states), space.predict(states.prompt_end)
        self._metrics["embedding_seconds"] += time.perf_counter() - began
        return found

    def _spend(self, step: Step, arms: Arms, prior: Floats) -> Ints:
        """Sample the pooled budget in rounds, and return how many rollouts each arm got."""
        exists = np.array([[group is not None for group in row] for row in arms])
        spent, rng = np.zeros(exists.shape, int), np.random.default_rng(step.rollouts.key)
        for rounds_left in range(self.rounds, 0, -1):
            budget = -(-(self.budget * len(arms) - int(spent.sum())) // rounds_left)
            room = (self.cap - spent) * exists
            if self.allocation == "random":
                counts = allocation.at_random(room, self.cap, budget, rng)
            else:
                counts = allocation.allocate(
                    allocation.gains(prior, *_counts(arms), self.cap), room, budget
                )
            step.rollouts.add({arms[x][arm]: int(counts[x, arm]) for x, arm in np.argwhere(counts)})
            spent += counts
        return spent

    def _track_problems(self, problems: list[Problem], arms: Arms, reached: list[Ints]) -> None:
        """Note which problems are solved unguided, and which strategy solved each one first."""
        keys = [content_keys([text_of(problem.prompt)])[0] for problem in problems]
        solved = [bool(row[0] and row[0].successes) for row in arms]
        firsts = {}
        for x, row in enumerate(arms):
            correct = (r for group in row if group for r in group.rollouts if r.verdict.correct)
            if self._tracker.awaits_solver(keys[x], solved[x]) and (rollout := next(correct, None)):
                firsts[x] = problems[x].tokens, rollout.tokens
        solvers = dict.fromkeys(firsts, NONE)
        if self._repertoire and firsts:
            components, _ = self._embed(list(firsts.values()))
            solvers = {
                x: self._tracker.strategy_of([c]) for x, c in zip(firsts, components, strict=True)
            }
        for x, key in enumerate(keys):
            self._tracker.visit(
                key, solved[x], self._tracker.strategy_of(reached[x]), solvers.get(x)
            )

    def _transferred(self, sample: TrainingSample) -> list[TrainingSample]:
        """Return the samples that replace this one.

        A guided success trains the unguided prompt. Every guided rollout trains the guided prompt,
        with a small weight.
        """
        if id(sample.prompt) not in self._unguided:
            return [sample]
        problem, index = self._unguided[id(sample.prompt)]
        old = sample.completion.logprobs if self.transfer == "importance" else None
        moved = replace(
            sample, prompt=problem.tokens, sampled_under=sample.prompt, old_logprobs=old
        )
        steerability = self._tracker.steerability[index] if self._repertoire else 1
        weight = min(
            self.preservation / max(steerability, 1e-9), max(MOST_PRESERVATION, self.preservation)
        )
        samples = [moved] if self.transfer_failures or _is_success(sample) else []
        return [*samples, replace(sample, weight=sample.weight * weight)] if weight else samples


def _is_success(sample: TrainingSample) -> bool:
    """Whether the rollout is correct and also favoured, which a length penalty may prevent."""
    correct = isinstance(sample.completion, Rollout) and sample.completion.verdict.correct
    return correct and bool(np.mean(sample.advantage) > 0)


def _counts(arms: Arms) -> tuple[Ints, Ints]:
    counts = np.array([[(g.successes, len(g)) if g else (0, 0) for g in row] for row in arms])
    return counts[..., 0], counts[..., 1]


def _usable(repertoire: Repertoire, folder: Path) -> Repertoire:
    if untested := repertoire.untested:
        raise InputError(
            f"The instruction of {untested[0].name} has not been certified as it stands. "
            f"Run: outrider strategies --out {folder} --resume"
        )
    if not repertoire.strategies:
        raise InputError(
            f"No strategy passed certification; {folder}/report.html says why. Edit their "
            f"instructions, name a stronger writer, or train with --psra.generic."
        )
    return repertoire
