"""Strategy discovery, before training: find candidates in the base model, and certify them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider import distributed
from outrider.algorithms.context import MethodContext
from outrider.algorithms.psra import candidates, certification, space
from outrider.algorithms.psra.certification import occupancy
from outrider.algorithms.psra.config import DiscoveryConfig
from outrider.algorithms.psra.repertoire import (
    TEXT_FILE,
    Certificate,
    Exemplar,
    Repertoire,
    Strategy,
)
from outrider.algorithms.psra.trials import Trials, TrialStore
from outrider.algorithms.psra.writer import write
from outrider.data.column_mapping import extended, text_of
from outrider.errors import InputError
from outrider.evaluation.intervals import paired_margin
from outrider.models.hidden_states import HiddenStates
from outrider.rewards.reasoning import reply_to
from outrider.types import Floats, Ints, Messages, Problem

logger = logging.getLogger(__name__)

WORDED_EXEMPLARS, WORDINGS = 4, 4
LEAST_PROBLEMS = 16
LEAST_LEAD = 0.001
"""A smaller lead in log score is no skill. It arises where all responses share one component."""
EFFECT_SAMPLES = 4
"""The most responses to each problem from which the effect of an instruction is measured."""


def guided_prompt(problem: Problem, instruction: str) -> str | Messages:
    """Return the problem's prompt with a strategy's instruction appended."""
    return extended(problem.prompt, lambda text: f"{text}\n{instruction}")


class Discovery:
    """Builds a repertoire of strategies from the base model's responses.

    It clusters responses into components, has an instruction written for each, and tests on
    separate problems whether each instruction steers the model into its components.
    """

    def __init__(self, context: MethodContext, config: DiscoveryConfig, folder: Path) -> None:
        self.context, self.config, self.folder = context, config, folder
        self.store, self.seed = TrialStore(context, folder), context.runtime.config.seed
        if (count := len(context.problems)) < LEAST_PROBLEMS:
            raise InputError(
                f"Finding strategies takes {LEAST_PROBLEMS} problems, and there are {count}."
            )
        if config.instructions and config.problems < 2:
            raise InputError("--discovery.instructions takes --discovery.problems of at least 2.")
        order = np.random.default_rng(self.seed).permutation(count).tolist()
        held_back = min(config.trial_problems, count // 2)
        self.trial_problems = [context.problems[i] for i in order[:held_back]]
        self.problems = [context.problems[i] for i in order[held_back:][: config.problems]]
        self.problem_of_row = np.repeat(np.arange(len(self.problems)), config.samples)
        self.effect_samples = min(EFFECT_SAMPLES, config.trials)

    def run(self) -> Repertoire:
        """Find and certify the candidates, and save and return the repertoire.

        If the folder already holds candidates, which the user may have edited, those are certified
        instead.
        """
        weights = self.context.base.fingerprint()
        if distributed.once((self.folder / TEXT_FILE).exists)():
            repertoire = Repertoire.load(self.folder)
            repertoire.check_base(weights)
        else:
            logger.info(
                f"Looking for strategies in {len(self.problems)} problems × {self.config.samples}"
            )
            repertoire = self._find(weights)
        count = len(repertoire.candidates)
        logger.info(f"Testing {count} candidates on {len(self.trial_problems)} problems")
        self._certify(repertoire)
        repertoire.save(self.folder)
        return repertoire

    def _find(self, weights: str) -> Repertoire:
        trials = self.store.sample("sampling", self.problems, self.config.samples)
        states = self.store.embed(self.problems, trials)
        if self.config.instructions:
            fitted, found = self._given_candidates(states)
            counts = {"given": len(self.config.instructions)}
        else:
            fitted, found, counts = self._clustered_candidates(trials, states)
        findings = {"components": len(fitted.means), **counts, "search_tokens": self.store.tokens}
        repertoire = Repertoire(self.context.runtime.source.name, weights, found, findings, fitted)
        repertoire.save(self.folder)
        self.store.tokens = 0
        return repertoire

    def _clustered_candidates(
        self, trials: Trials, states: HiddenStates
    ) -> tuple[space.Space, list[Strategy], dict[str, int]]:
        """Cluster the unguided responses. Also return how many clusters survive each stage."""
        config, problem = self.config, self.problem_of_row
        fitted = distributed.once(space.fit_space)(states, problem, config.components, self.seed)
        points, labels = fitted.points(states), fitted.components(states)
        refits = distributed.once(candidates.refits)(points, problem, len(fitted.means), self.seed)

        def exemplars(members: Sequence[int], count: int) -> list[Exemplar]:
            return self._exemplars(trials, problem, points, np.isin(labels, members), count)

        widespread = candidates.widespread(labels, problem)
        by_component = {c: exemplars([c], WORDED_EXEMPLARS) for c in widespread}
        instructions = self._write_instructions(by_component)
        merged = candidates.merge(instructions, self._effects(instructions, fitted, points.std(0)))
        stable = [each for each in merged if candidates.is_stable(np.isin(labels, each), refits)]
        found = [
            Strategy(
                name=f"s{number}",
                instruction=instructions[members[0]],
                components=members,
                exemplars=exemplars(members, config.exemplars),
            )
            for number, members in enumerate(stable[: config.candidates], 1)
        ]
        counts = {"worded": len(instructions), "merged": len(merged), "stable": len(stable)}
        return fitted, found, counts

    def _given_candidates(self, unguided: HiddenStates) -> tuple[space.Space, list[Strategy]]:
        """Make a candidate of each of the user's instructions, from the responses to it.

        Each gets a component of its own, which clustering would not give to a strategy that the
        model seldom uses unguided. Component 0 is that of the unguided and the placebo's responses.
        """
        texts = self.config.instructions
        trials, states = zip(*map(self._try_out, [self.config.placebo, *texts]), strict=True)
        problem = np.arange(len(trials[0].texts)) // self.effect_samples
        fitted, (_, *points) = distributed.once(space.fit_labelled_space)(
            [unguided, *states],
            [self.problem_of_row, *[problem] * len(states)],
            [0, *range(len(states))],
        )
        found = []
        for n, text in enumerate(texts, 1):
            own = fitted.components_at(points[n]) == n
            if not own.any():
                logger.warning(f"This instruction fails, as no response to it stands out: {text}")
                continue
            shown = self._exemplars(trials[n], problem, points[n], own, self.config.exemplars)
            found.append(Strategy(name=f"s{n}", instruction=text, components=[n], exemplars=shown))
        return fitted, found

    def _exemplars(
        self, trials: Trials, problem: Ints, points: Floats, among: NDArray[np.bool_], count: int
    ) -> list[Exemplar]:
        """Return typical responses from those marked in `among`, each with its problem.

        Correct ones come first, and then those that were not cut off.
        """
        whole = np.array(list(map(len, trials.tokens))) < self.context.params.max_new_tokens
        chosen, rows, good = [], np.flatnonzero(among), 2 * trials.correct + whole
        for row in candidates.typical_rows(points, rows, problem, good, count):
            source = self.problems[problem[row]]
            solution = reply_to(source, trials.texts[row]).strip()
            chosen.append(Exemplar(problem=text_of(source.prompt), solution=solution))
        return chosen

    def _write_instructions(self, exemplars: dict[int, list[Exemplar]]) -> dict[int, str]:
        """Return an instruction for each component that gets a reply fit for any problem."""

        solutions = (exemplar.solution for each in exemplars.values() for exemplar in each)
        requests = [candidates.wording_request(s, self.config.wording_prompt) for s in solutions]
        replies = iter(write(requests, WORDINGS, self.config, self.store))
        instructions = {}
        for component, each in exemplars.items():
            texts = [text for _ in each for text in next(replies)]
            problems = [exemplar.problem for exemplar in each]
            if instruction := candidates.choose_instruction(texts, problems):
                instructions[component] = instruction
        return instructions

    def _effects(
        self, instructions: dict[int, str], fitted: space.Space, scale: Floats
    ) -> dict[str, Floats]:
        """Return the direction in which each instruction moves responses, against the placebo."""
        texts = set(instructions.values())

        def centres(text: str) -> Floats:
            points = fitted.points(self._try_out(text)[1]) / (scale + 1e-12)
            return points.reshape(-1, self.effect_samples, points.shape[1]).mean(1)

        if len(texts) < 2:
            return {}
        usual = centres(self.config.placebo)
        return {text: candidates.effect(centres(text) - usual) for text in sorted(texts)}

    def _try_out(self, instruction: str) -> tuple[Trials, HiddenStates]:
        """Sample under an instruction on clustered problems, which certification never uses."""
        problems = self.problems[: len(self.trial_problems)]
        prompts = [guided_prompt(problem, instruction) for problem in problems]
        return self._respond("trying instructions", problems, prompts, self.effect_samples)

    def _respond(
        self, what: str, problems: list[Problem], prompts: Sequence[str | Messages], count: int
    ) -> tuple[Trials, HiddenStates]:
        """Sample each problem under its new prompt, and embed the responses under the old one."""
        posed = self.context.pose(list(zip(prompts, problems, strict=True)), "guided")
        # A prompt that is too long runs unguided, which can only count against a candidate.
        usable = [ours or plain for ours, plain in zip(posed, problems, strict=True)]
        sampled = self.store.sample(what, usable, count)
        return sampled, self.store.embed(problems, sampled)

    def _certify(self, repertoire: Repertoire) -> None:
        """Give each candidate a certificate, and add the measurements to the findings."""
        fitted, trials, found = repertoire.space, self.config.trials, repertoire.candidates
        problems = self.trial_problems

        def run(
            what: str, prompts: Sequence[str | Messages], count: int
        ) -> tuple[Ints, Ints, HiddenStates]:
            sampled, states = self._respond(what, problems, prompts, count)
            shape = len(problems), count
            return fitted.components(states).reshape(shape), sampled.correct.reshape(shape), states

        def guided(instruction: str) -> list[str | Messages]:
            return [guided_prompt(problem, instruction) for problem in problems]

        unguided, unguided_correct, states = run(
            "unguided", [p.prompt for p in problems], 2 * trials
        )
        placebo = run("placebo", guided(self.config.placebo), trials)[0] if found else unguided
        instructed = [run(each.name, guided(each.instruction), trials)[:2] for each in found]
        shown = [
            run(each.name, [_with_exemplars(p, each) for p in problems], trials)[0]
            for each in found
        ]

        shares = []
        for each, (by_instruction, _), by_exemplars in zip(found, instructed, shown, strict=True):
            under = {
                "unguided": unguided,
                "placebo": placebo,
                "instruction": by_instruction,
                "exemplars": by_exemplars,
            }
            shares.append({name: occupancy(seen, each.components) for name, seen in under.items()})
        p_values = [
            certification.p_value([s["instruction"], s["exemplars"]], [s["unguided"], s["placebo"]])
            for s in shares
        ]
        for each, share, p, (seen, correct) in zip(
            found, shares, certification.holm(p_values), instructed, strict=True
        ):
            footprint = certification.footprint(each.components, seen, unguided)
            each.certificate = Certificate(
                instruction=each.instruction,
                passed=p <= self.config.level,
                p_value=p,
                occupancy={name: float(values.mean()) for name, values in share.items()},
                accuracy=correct.mean(),
                footprint=footprint,
                footprint_occupancy=float(occupancy(seen, footprint).mean()),
            )

        passed = [index for index, each in enumerate(found) if each in repertoire.strategies]
        members = [found[index].components for index in passed]
        footprints = [c.footprint for each in repertoire.strategies if (c := each.certificate)]
        predicted = fitted.predict(states.prompt_end[:: 2 * trials])
        gaps = certification.gap_mass(predicted, unguided[:, :trials])
        repertoire.findings |= {
            "trial_problems": len(problems),
            "trial_tokens": self.store.tokens,
            "unguided_accuracy": float(unguided_correct.mean()),
            "coverage": certification.coverage(gaps, footprints),
            "rescue": certification.rescue(
                unguided_correct, unguided, [instructed[i][1] for i in passed], members
            ),
            "predictor": _predictor_scores(fitted, states, unguided),
        }


def _with_exemplars(problem: Problem, strategy: Strategy) -> Messages:
    prompt = problem.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    start = 1 if messages[0]["role"] == "system" else 0
    messages[start:start] = [
        {"role": role, "content": text}
        for exemplar in strategy.exemplars
        for role, text in (("user", exemplar.problem), ("assistant", exemplar.solution))
    ]
    return messages


def _predictor_scores(
    fitted: space.Space, states: HiddenStates, components: Ints
) -> dict[str, Any]:
    """Return the coverage predictor's novelty-weighted log score on unseen problems."""
    rows = np.arange(components.size)
    weights = space.novelty(fitted.points(states), rows // components.shape[1])

    def by_problem(layer: Any, features: Any) -> Any:
        chances = space.softmax_layer(layer, features)[rows, components.ravel()]
        return (weights * np.log(chances + 1e-12)).reshape(components.shape).mean(1, keepdims=True)

    ours = by_problem(fitted.predictor, states.prompt_end)
    early = by_problem(fitted.early_predictor, states.early_prompt_end)
    margin = float(paired_margin(ours - early, np.zeros(1))[0])
    score, baseline = float(ours.mean()), float(early.mean())
    return {
        "score": score,
        "early_layer": baseline,
        "margin": margin,
        "beats": score - baseline > max(margin, LEAST_LEAD),
    }
