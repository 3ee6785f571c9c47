"""The work before training, on the frozen base: find candidates, and put them to the test."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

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
from outrider.algorithms.psra.trials import TrialStore
from outrider.algorithms.psra.writer import write
from outrider.data.column_mapping import extended, text_of
from outrider.errors import InputError
from outrider.evaluation.intervals import paired_margin
from outrider.models.hidden_states import HiddenStates
from outrider.rewards.final_answer import after_thinking
from outrider.types import Ints, Messages, Problem

logger = logging.getLogger(__name__)

WORDED_EXEMPLARS, WORDINGS = 4, 4
LEAST_PROBLEMS = 16


def guided_prompt(problem: Problem, instruction: str) -> str | Messages:
    return extended(problem.prompt, lambda text: f"{text}\n{instruction}")


class Discovery:
    def __init__(self, context: MethodContext, config: DiscoveryConfig, folder: Path) -> None:
        self.context, self.config, self.folder = context, config, folder
        self.store, self.seed = TrialStore(context, folder), context.runtime.config.seed
        if (count := len(context.problems)) < LEAST_PROBLEMS:
            raise InputError(
                f"Finding strategies takes {LEAST_PROBLEMS} problems, and there are {count}."
            )
        order = np.random.default_rng(self.seed).permutation(count).tolist()
        held_back = min(config.trial_problems, count // 2)
        self.separate = [context.problems[i] for i in order[:held_back]]
        self.problems = [context.problems[i] for i in order[held_back:][: config.problems]]
        self.problem_of_row = np.repeat(np.arange(len(self.problems)), config.samples)

    def run(self) -> Repertoire:
        """Candidates that are stored already, perhaps with edits, are tested as they stand."""
        weights = self.context.base.fingerprint()
        stored = distributed.once((self.folder / TEXT_FILE).exists)() and Repertoire.load(
            self.folder
        )
        if stored:
            stored.check_base(weights)
        else:
            logger.info(
                f"Looking for strategies in {len(self.problems)} problems × {self.config.samples}"
            )
        repertoire = stored or self._find(weights)
        logger.info(
            f"Testing {len(repertoire.candidates)} candidates on {len(self.separate)} problems"
        )
        self._certify(repertoire)
        repertoire.save(self.folder)
        return repertoire

    def _find(self, weights: str) -> Repertoire:
        config, problem = self.config, self.problem_of_row
        trials = self.store.sample("sampling", self.problems, config.samples)
        states = self.store.embed(self.problems, trials)
        fitted = distributed.once(space.fit_space)(states, problem, config.components, self.seed)
        points, labels = fitted.points(states), fitted.components(states)
        refits = distributed.once(candidates.refits)(points, problem, len(fitted.means), self.seed)

        def exemplars(members: Sequence[int], count: int) -> list[Exemplar]:
            rows = np.flatnonzero(np.isin(labels, members))
            return [
                Exemplar(
                    problem=text_of(p.prompt),
                    solution=after_thinking(text, p.opens_thinking).strip(),
                )
                for row in candidates.typical_rows(points, rows, problem, trials.correct, count)
                for p, text in [(self.problems[problem[row]], trials.texts[row])]
            ]

        widespread = candidates.widespread(labels, problem)
        instructions = self._word({c: exemplars([c], WORDED_EXEMPLARS) for c in widespread})
        merged = candidates.merge(instructions)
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
        findings = {
            "components": len(fitted.means),
            "worded": len(instructions),
            "merged": len(merged),
            "stable": len(stable),
        }
        findings["search_tokens"] = self.store.tokens
        repertoire = Repertoire(self.context.runtime.source.name, weights, found, findings, fitted)
        repertoire.save(self.folder)
        self.store.tokens = 0
        return repertoire

    def _word(self, exemplars: dict[int, list[Exemplar]]) -> dict[int, str]:
        """A component for which no reply is free of its problems gets no instruction."""
        owners = [component for component, each in exemplars.items() for _ in each]
        solutions = (exemplar.solution for each in exemplars.values() for exemplar in each)
        requests = [candidates.wording_request(s, self.config.wording_prompt) for s in solutions]
        replies = write(requests, WORDINGS, self.config, self.store)
        chosen = {
            component: candidates.choose_instruction(
                [
                    text
                    for owner, texts in zip(owners, replies, strict=True)
                    if owner == component
                    for text in texts
                ],
                [exemplar.problem for exemplar in each],
            )
            for component, each in exemplars.items()
        }
        return {component: text for component, text in chosen.items() if text}

    def _certify(self, repertoire: Repertoire) -> None:
        fitted, trials, found = repertoire.space, self.config.trials, repertoire.candidates

        def run(
            what: str, prompts: Sequence[str | Messages], count: int
        ) -> tuple[Ints, Ints, HiddenStates]:
            posed = self.context.pose(list(zip(prompts, self.separate, strict=True)), "guided")
            # Guidance that does not fit is no guidance, which can only count against a candidate.
            usable = [ours or plain for ours, plain in zip(posed, self.separate, strict=True)]
            sampled = self.store.sample(what, usable, count)
            states = self.store.embed(self.separate, sampled)
            shape = len(self.separate), count
            return fitted.components(states).reshape(shape), sampled.correct.reshape(shape), states

        def told(instruction: str) -> list[str | Messages]:
            return [guided_prompt(problem, instruction) for problem in self.separate]

        unguided, unguided_correct, states = run(
            "unguided", [p.prompt for p in self.separate], 2 * trials
        )
        placebo = run("placebo", told(self.config.placebo), trials)[0] if found else unguided
        instructed = [run(each.name, told(each.instruction), trials)[:2] for each in found]
        shown = [
            run(each.name, [_shown(p, each) for p in self.separate], trials)[0] for each in found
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
                occupancy={name: values.mean() for name, values in share.items()},
                accuracy=correct.mean(),
                footprint=footprint,
                footprint_occupancy=occupancy(seen, footprint).mean(),
            )

        passed = [place for place, each in enumerate(found) if each in repertoire.strategies]
        members = [found[place].components for place in passed]
        repertoire.findings |= {
            "trial_problems": len(self.separate),
            "trial_tokens": self.store.tokens,
            "unguided_accuracy": float(unguided_correct.mean()),
            "coverage": certification.coverage(unguided, members, len(fitted.means)),
            "rescue": certification.rescue(
                unguided_correct, unguided, [instructed[i][1] for i in passed], members
            ),
            "predictor": _predictor_scores(fitted, states, unguided),
        }


def _shown(problem: Problem, strategy: Strategy) -> Messages:
    prompt = problem.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    start = int(messages[0]["role"] == "system")
    messages[start:start] = [
        {"role": role, "content": text}
        for exemplar in strategy.exemplars
        for role, text in (("user", exemplar.problem), ("assistant", exemplar.solution))
    ]
    return messages


def _predictor_scores(
    fitted: space.Space, states: HiddenStates, components: Ints
) -> dict[str, Any]:
    """The novelty-weighted log score on problems that the predictor has not seen."""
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
        "beats": score - baseline > margin,
    }
