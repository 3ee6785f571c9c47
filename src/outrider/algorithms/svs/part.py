"""The policy turns its correct solutions of hard problems into new problems with the same answer.

It is trained on three kinds of group at once: originals, variants, and the syntheses themselves.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, cycle, zip_longest
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from outrider.algorithms.context import MethodContext
from outrider.algorithms.part import Part, Solve, Step
from outrider.algorithms.svs import prompts, screening
from outrider.config.fields import Count, Turns
from outrider.config.training import TrainConfig
from outrider.data.clean_rows import clean_row
from outrider.data.column_mapping import extended, text_of
from outrider.data.overlap import words_of
from outrider.errors import InputError
from outrider.evaluation.history import Trend
from outrider.report.methods import COVERAGE, Panels, ReportTable, log_table
from outrider.rewards.reasoning import reply_to
from outrider.runs.folder import METHOD_LOGS
from outrider.types import Batch, Group, Messages, Metrics, Problem, Request, Rollout, Verdict

Accuracy = Annotated[float, Field(ge=0, le=1)]
IN_BAND, UNSOLVED, HELD_OUT = "in band", "left unsolved", "held out"
FUNNEL = ("sources", "syntheses", "extracted", "screened", "distinct", "solved", "in_band")
WARN_AFTER, COST_DECAY = 5, 0.7


@dataclass(eq=False)
class Synthesis:
    """One attempt by the policy to write a variant of `source` from a correct solution."""

    source: Problem
    solution: str
    rollout: Rollout
    text: str | None
    fate: str = UNSOLVED
    """What became of it: IN_BAND, or the reason why it earned no reward."""
    variant: Problem | None = None


class Svs(Part):
    """SvS: the model writes variants of hard problems, and trains on those too."""

    source_band: tuple[Accuracy, Accuracy] = (1 / 8, 4 / 8)
    """Variants are written for the problems whose accuracy is in this range."""
    reward_band: tuple[Accuracy, Accuracy] = (1 / 8, 5 / 8)
    """A synthesis, the rollout that writes a variant, earns 1 for an accuracy in this range."""
    syntheses: Annotated[Count, Field(ge=2)] = 8
    """Syntheses for each correct solution; they form a group."""
    budget: NonNegativeFloat = 2.0
    """Rollouts for syntheses and variants, as a multiple of the step's own; 0 for no limit."""
    merge_identical: bool = True
    """Use identical solutions once, and solve and train identical variants once."""
    screen: bool = True
    """Give 0 at once to a variant that is ill-posed, copies the solution or states the answer, and
    to a reconstruction that lacks a number which the solution was given."""
    least_successes: PositiveInt = 2
    """A variant that is solved fewer times may have been hit by luck, and is not trained on."""
    more_updates: bool = True
    """Keep a mini-batch at the size that it has without SvS, so that a batch which the variants
    have enlarged gets more updates than --minibatches."""
    wording: Literal["reconstruct", "invent"] = "reconstruct"
    """The built-in prompt asks for the problem that a solution solves, as in the paper, or for a
    new problem with the same answer."""
    prompt: Annotated[str, Field(pattern=r"\{solution\}")] | None = None
    """Your own prompt in place of the built-in one, with {solution} where the solution goes."""
    examples: Turns | None = None
    """Few-shot turns before the prompt: a solution, a problem for it, and so on. The default is our
    own examples, or none if --svs.prompt is given."""
    fenced: bool = True
    """The variant is the reply's first fenced block, and not the whole reply."""

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "token", "clip_high": 0.28}}
    needs_verdicts: ClassVar[bool] = True
    helps_with: ClassVar[tuple[str, ...]] = (COVERAGE,)
    drops_unmixed: ClassVar[bool] = True
    refuses: ClassVar[dict[str, str]] = dict.fromkeys(
        ("countdown", "gym", "choice"),
        "their verifier needs the original problem, so it cannot grade a variant",
    ) | {"multi-turn": "it writes a new problem from one reply, which is only a part of an episode"}
    panels: ClassVar[Panels] = {
        "SvS: the funnel": ("per step", {f"svs/{key}": key.replace("_", " ") for key in FUNNEL}),
        "SvS: why syntheses earned nothing": ("per step", {"svs/rejected/*": ""}),
        "SvS: cost": (
            "generated tokens",
            {
                "generated_tokens": "all",
                "svs/synthesis_tokens": "syntheses",
                "svs/variant_tokens": "variants",
            },
        ),
    }

    _context: MethodContext
    _groups_per_update: Fraction
    _least_updates: int
    _metrics: Metrics = {}
    _cost: float = 0.0
    """A moving average of the variant rollouts that one synthesis leads to."""
    _steps_without_variants: int = 0

    def prepare(self, config: TrainConfig) -> None:
        self._groups_per_update = Fraction(config.prompts_per_step, config.minibatches)
        self._least_updates = config.minibatches
        if config.uses("psra"):
            raise InputError(
                "psra and svs do not combine: a variant's accuracy would depend on its arm."
            )
        for name, (low, high) in ("source", self.source_band), ("reward", self.reward_band):
            if not any(low <= c / config.group_size <= high for c in range(1, config.group_size)):
                raise InputError(
                    f"--svs.{name}-band {low} {high} holds no accuracy that a mixed group of "
                    f"--group-size {config.group_size} can have."
                )

        if self.least_successes > self.reward_band[1] * config.group_size:
            raise InputError(
                f"--svs.least-successes {self.least_successes} is above --svs.reward-band for "
                f"--group-size {config.group_size}."
            )

    def most_rollouts(self, group_size: int) -> float:
        unlimited = self.source_band[1] * self.syntheses * (1 + group_size)
        return group_size * (1 + (self.budget or unlimited))

    def start(self, context: MethodContext) -> None:
        self._context = context

    def extend(self, step: Step, groups: list[Group], solve: Solve) -> list[Group]:
        allowance = self.budget * len(step.problems) * step.group_size or math.inf
        began, known = time.perf_counter(), len(step.rollouts.groups)
        written = self._synthesise(step, groups, allowance)
        syntheses = [each for members in written.values() for each in members]
        variants = self._pose(syntheses)

        synthesised, room = time.perf_counter(), (allowance - len(syntheses)) / step.group_size
        chosen = variants[: max(1, int(min(room, len(variants))))]
        solved = {group.problem: group for group in solve(chosen)} if chosen else {}
        fates = self._fates(chosen, solved)
        for each in syntheses:
            each.fate = fates.get(each.variant, each.fate)  # type: ignore[arg-type]
        rewarded = [_rewarded(group, members) for group, members in written.items()]

        self._count(syntheses, variants, chosen, step.rollouts.groups[known:])
        self._metrics |= {
            "synthesis_seconds": synthesised - began,
            "variant_seconds": time.perf_counter() - synthesised,
        }
        self._log_variants(syntheses, solved)
        trusted = [group for variant, group in solved.items() if fates[variant] != "lucky"]
        return [group for group in trusted + rewarded if group.mixed]

    def revise(self, batch: Batch) -> Batch:
        if not self.more_updates:
            return batch
        count = max(self._least_updates, math.ceil(len(batch.groups) / self._groups_per_update))
        # The groups are dealt out in turn, or else the last updates would hold only syntheses.
        dealt = [group for first in range(count) for group in batch.groups[first::count]]
        self._metrics = self._metrics | {"minibatches": min(count, len(dealt))}
        return replace(batch, groups=dealt, minibatches=count)

    def finish_step(self, groups: list[Group]) -> Metrics:
        return self._metrics

    def warning(self) -> str | None:
        if self._steps_without_variants != WARN_AFTER:
            return None
        return (
            f"SvS has had no usable variant for {WARN_AFTER} steps, and trains on the originals "
            f"alone. See svs/sources in metrics.jsonl and method/rejected.jsonl, and try "
            f"--svs.source-band, --svs.examples or a stronger model."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"cost": self._cost, "barren": self._steps_without_variants}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cost, self._steps_without_variants = state["cost"], state["barren"]

    @classmethod
    def tables(
        cls, folder: Path, metrics: list[Metrics], trends: dict[str, Trend]
    ) -> list[ReportTable]:
        """Show some of the accepted variants, and some of those that earned nothing."""
        shared = {"step": "Step", "source": "Original", "prompt": "Variant"}
        accepted = shared | {"answer": "Answer", "accuracy": "Solved"}
        return [
            log_table("Accepted variants", folder / METHOD_LOGS / "variants.jsonl", accepted),
            log_table(
                "Variants that earned nothing",
                folder / METHOD_LOGS / "rejected.jsonl",
                shared | {"fate": "Why"},
            ),
        ]

    def _synthesise(
        self, step: Step, groups: list[Group], allowance: float
    ) -> dict[Group, list[Synthesis]]:
        """Sample syntheses from the correct solutions of hard problems, within the allowance.

        Every source's first solution is used before any source's second.
        """
        sources = [g for g in groups if g.mixed and _within(self.source_band, g)]
        self._metrics = {"sources": len(sources)}
        in_turn = filter(None, chain.from_iterable(zip_longest(*map(self._solutions, sources))))
        each_costs = self.syntheses * (1 + (self._cost or step.group_size / 2))
        seeds = list(in_turn)
        seeds = seeds[: max(1, int(min(allowance / each_costs, len(seeds))))]
        asked = self._context.ask([self._request(*seed) for seed in seeds], "synthesis")
        fitting = [(problem, seed) for problem, seed in zip(asked, seeds, strict=True) if problem]
        written = step.rollouts.sample([Request(problem, self.syntheses) for problem, _ in fitting])
        syntheses: dict[Group, list[Synthesis]] = {group: [] for group in written}
        for group, (problem, (source, solution)) in zip(written, fitting, strict=True):
            for rollout in group.rollouts:
                text = screening.extract(
                    rollout, problem.opens_thinking, self.fenced, problem.thinking_markers
                )
                syntheses[group].append(Synthesis(source, solution, rollout, text))
        return syntheses

    def _solutions(self, group: Group) -> list[tuple[Problem, str]]:
        """Return the group's correct solutions without their thinking, each with its problem."""
        correct = (rollout.text for rollout in group.rollouts if rollout.verdict.correct)
        texts = [reply_to(group.problem, text).strip() for text in correct]
        if self.merge_identical:
            texts = list(dict.fromkeys(texts))
        return [(group.problem, text) for text in texts]

    def _request(self, source: Problem, solution: str) -> Messages:
        usual = prompts.WORDINGS[self.wording]["code" if source.domain == "code" else "math"]
        prompt = self.prompt or usual.prompt
        examples = self.examples
        if examples is None:
            examples = [] if self.prompt else usual.examples
        forms = {
            "user": prompt,
            "assistant": "```\n{solution}\n```" if self.fenced else "{solution}",
        }
        turns = zip(cycle(forms), [*examples, solution])
        return [
            {"role": role, "content": forms[role].replace("{solution}", t)} for role, t in turns
        ]

    def _pose(self, syntheses: list[Synthesis]) -> list[Problem]:
        """Screen the syntheses, merge identical ones, and return the variants worth solving."""
        same: dict[Any, list[Synthesis]] = {}
        for each in syntheses:
            if each.text is None:
                each.fate = "no variant"
            elif self._context.is_held_out(each.text):
                each.fate = HELD_OUT
            elif reason := self.screen and self._objection(each.text, each):
                each.fate = reason
            else:
                content = (*words_of(each.text), each.source.answer, id(each.source.checks))
                same.setdefault(content if self.merge_identical else each, []).append(each)
        posed = [(_prompt_of(first), first.source) for first, *_ in same.values()]
        variants = self._context.pose(posed, "variant")
        for members, variant in zip(same.values(), variants, strict=True):
            for each in members:
                each.variant, each.fate = variant, UNSOLVED if variant else "too long"
        return list(filter(None, variants))

    def _objection(self, variant: str, synthesis: Synthesis) -> str | None:
        about = variant, synthesis.source, synthesis.solution
        if reason := screening.objection(*about):
            return reason
        # Any other prompt may ask for new numbers.
        reconstructs = self.wording == "reconstruct" and not self.prompt
        return "lacks a given" if reconstructs and screening.lacks_a_given(*about) else None

    def _fates(self, variants: list[Problem], solved: dict[Problem, Group]) -> dict[Problem, str]:
        """Classify each variant by its accuracy.

        A variant whose true answer differs can be "solved" by luck, and would teach a wrong
        solution. One with too few successes is therefore `lucky`, and is not trained on.
        """
        fates = dict.fromkeys(variants, "out of band")  # DAPO returns only the mixed groups
        for variant, group in solved.items():
            if 0 < group.successes < self.least_successes:
                fates[variant] = "lucky"
            elif group.rollouts and _within(self.reward_band, group):
                fates[variant] = IN_BAND
            elif not group.rollouts or group.successes < self.reward_band[0] * len(group):
                fates[variant] = "too hard"
            else:
                fates[variant] = "too easy"
        return fates

    def _count(
        self,
        syntheses: list[Synthesis],
        variants: list[Problem],
        chosen: list[Problem],
        sampled: list[Group],
    ) -> None:
        """Record the step's metrics, and update the estimate of what a synthesis costs."""
        tokens, rollouts = Counter[str](), Counter[str]()
        for group in sampled:
            for rollout in group.rollouts + group.unscored:
                tokens[group.kind] += rollout.length
                rollouts[group.kind] += 1
        in_band = {each.variant for each in syntheses if each.fate == IN_BAND}
        fates = Counter(each.fate for each in syntheses if each.fate != IN_BAND)
        self._metrics |= {
            "syntheses": len(syntheses),
            "extracted": sum(each.text is not None for each in syntheses),
            "screened": sum(each.variant is not None for each in syntheses),
            "distinct": len(variants),
            "solved": len(chosen),
            "in_band": len(in_band),
            "synthesis_tokens": tokens["synthesis"],
            "variant_tokens": tokens["variant"],
            **{f"rejected/{fate}": count for fate, count in sorted(fates.items())},
        }
        self._steps_without_variants = 0 if in_band else self._steps_without_variants + 1
        if syntheses:
            cost = rollouts["variant"] / max(len(chosen), 1) * len(variants) / len(syntheses)
            self._cost = (
                COST_DECAY * self._cost + (1 - COST_DECAY) * cost if self._cost else cost + 1e-9
            )

    def _log_variants(self, syntheses: list[Synthesis], solved: dict[Problem, Group]) -> None:
        def origin(each: Synthesis) -> dict[str, str]:
            return {"source": text_of(each.source.prompt), "source_solution": each.solution}

        accepted = {
            each.variant: each for each in syntheses if each.variant and each.fate == IN_BAND
        }
        rows = (
            clean_row(variant) | origin(each) | {"accuracy": float(solved[variant].correct.mean())}
            for variant, each in accepted.items()
        )
        self._context.log("variants", rows)
        rejected = {
            each.fate: each for each in syntheses if each.fate not in (IN_BAND, UNSOLVED, HELD_OUT)
        }
        rows = (
            {"prompt": each.text or each.rollout.text, "fate": fate, **origin(each)}
            for fate, each in rejected.items()
        )
        self._context.log("rejected", rows)


def _within(band: tuple[float, float], group: Group) -> bool:
    return band[0] <= group.successes / len(group) <= band[1]


def _prompt_of(synthesis: Synthesis) -> str | Messages:
    text = screening.with_interface(synthesis.text or "", synthesis.source, synthesis.solution)
    return extended(synthesis.source.prompt, lambda _: text)


def _rewarded(group: Group, syntheses: list[Synthesis]) -> Group:
    """Reward a group's syntheses: 1 if the variant is in the reward band, and otherwise 0.

    A synthesis whose variant was never tried is left unscored, since nothing is known against it.
    """
    group.rollouts, group.unscored = [], []
    for each in syntheses:
        if each.fate in (UNSOLVED, HELD_OUT):
            group.unscored.append(replace(each.rollout, reward=math.nan))
        else:
            verdict = Verdict("correct") if each.fate == IN_BAND else Verdict("wrong", each.fate)
            group.rollouts.append(
                replace(each.rollout, reward=float(verdict.correct), verdict=verdict)
            )
    return group
