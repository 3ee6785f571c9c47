"""The folder of evaluations that a TRL run leaves, in the form that `outrider eval` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outrider.config.commands import EvalConfig
from outrider.data.column_mapping import RawExample
from outrider.data.responses import ScoreReader, unread_problem
from outrider.errors import InputError
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.evaluator import Evaluator
from outrider.evaluation.tables import show_evaluation
from outrider.integrations.trl.scoring import Grader, Scored
from outrider.rewards.verifier import Attempt, Grade
from outrider.runs.folder import RunFolder

SOURCE = "TRL"
"""What the folder's settings give as the source of the responses."""


class GivenGrades(ScoreReader):
    """A verifier that hands back the grades that the trainer's rewards gave."""

    def __init__(self, grader: Grader) -> None:
        super().__init__(SOURCE, None)
        self.rule, self.conditions = grader.rule, grader.conditions

    def settle(self) -> bool:
        return True

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        return [self.scores.pop(attempt.completion) for attempt in attempts]


class Results:
    """Stores the samples and evaluations of one TRL run. Only its main process uses this."""

    def __init__(self, path: Path, model: str, samples: int) -> None:
        self.folder = RunFolder(path)
        config = EvalConfig(responses=[SOURCE], samples=samples, out=path)
        self.config = config.model_copy(update={"model": [model]})

    def open(self, step: int) -> bool:
        """Start or resume at `step`, and return whether there is an evaluation to compare with."""
        folder = self.folder
        if any(folder.path.glob("*")):
            if not folder.config_file.is_file() or "responses" not in folder.settings():
                raise InputError(f"{folder.path} is not empty. Give PassAtKCallback another `out`.")
            if [Path(each).name for each in folder.settings()["responses"]] != [SOURCE]:
                raise InputError(f"{folder.path} holds another evaluation. Choose another `out`.")
            if not step and any(each.step for each in folder.evaluations()):
                raise InputError(
                    f"{folder.path} holds the evaluations of an earlier run. Resume that with "
                    f"resume_from_checkpoint, or give PassAtKCallback another `out`."
                )
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write_config(self.config)
        folder.rewind(step or None)
        return bool(folder.evaluations())

    def record(
        self,
        step: int,
        number: int,
        name: str,
        examples: list[RawExample],
        graded: list[tuple[Scored, Grade]],
        grader: Grader,
        sampling: dict[str, Any],
        caveats: list[str],
    ) -> Evaluation:
        """Store the evaluation of one set. `graded` has the samples of each problem in turn."""
        rewards, samples, attempts = GivenGrades(grader), self.config.samples, []
        for index, problem in enumerate(map(unread_problem, examples)):
            own = graded[index * samples : (index + 1) * samples]
            attempts.append([Attempt(problem, each.completion, each.text) for each, _ in own])
            rewards.expect(attempts[-1], [grade for _, grade in own])
        file = self.folder.sample_file(step, number)
        file.discard()
        evaluator = Evaluator(self.config, rewards, file, examples)
        evaluator.store(attempts)
        evaluation = evaluator.conclude(name, step, sampling, caveats)
        self.folder.record_evaluation(evaluation)
        show_evaluation(evaluation)
        return evaluation
