"""A callback that gives a `GRPOTrainer` Outrider's pass@k evaluation, verdict and report."""

from collections.abc import Callable, Mapping, Sized
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback

from outrider import console
from outrider.config.commands import ReportConfig
from outrider.data.column_mapping import RawExample, text_of
from outrider.errors import InputError, first_line
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.finding import Finding
from outrider.evaluation.pass_at_k import doublings
from outrider.integrations.trl.results import Results
from outrider.integrations.trl.sampling import conditions, sample
from outrider.integrations.trl.scoring import Grader, plain_prompt
from outrider.integrations.trl.trainer import OutriderGRPOTrainer
from outrider.training.reporting import report_on, show_results, update_report


class HeldOut(NamedTuple):
    """An evaluation set: its rows as TRL reads them, its problems, and what qualifies results."""

    name: str
    rows: list[dict[str, Any]]
    examples: list[RawExample]
    caveats: list[str]


class PassAtKCallback(TrainerCallback):
    """Measures pass@k on held-out problems before, during and after a `GRPOTrainer`'s training.

        trainer.add_callback(PassAtKCallback(trainer, held_out, samples=32, every=100))

    The trainer itself samples and scores, with its own settings and reward functions.

    Args:
        dataset: Rows in the format of the training set, or a dict of such sets by name. The default
            is the trainer's `eval_dataset`.
        samples: The number of samples per problem, which is also the largest k.
        every: The number of steps between evaluations. With 0 there are only the first and last.
        limit: Evaluate only this many problems from the start of each set.
        out: The folder for the results. The default is `outrider` in the trainer's `output_dir`.
        verdict_from: The reward function, or its name, that says which responses are correct.
        verdict_threshold: The lowest value of that reward that counts as correct.
        batch_size: The completions that a process generates at once. The default is training's.
    """

    def __init__(
        self,
        trainer: Any,
        dataset: Any = None,
        *,
        samples: int = 32,
        every: int = 100,
        limit: int | None = None,
        out: str | Path | None = None,
        verdict_from: Any = None,
        verdict_threshold: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        args = trainer.args
        if batch_size is None:
            batch_size = args.per_device_train_batch_size * args.steps_per_generation
        counts = {"samples": (samples, 2), "every": (every, 0), "batch_size": (batch_size, 1)}
        for name, (value, least) in (
            counts | {"limit": (1 if limit is None else limit, 1)}
        ).items():
            if not isinstance(value, int) or value < least:
                raise InputError(f"`{name}` must be a whole number of at least {least}.")
        self.trainer, self.samples, self.every = trainer, samples, every
        self.batch_size = batch_size
        unset = verdict_from is None and verdict_threshold is None
        if unset and isinstance(trainer, OutriderGRPOTrainer):
            given = trainer.credit.grader.conditions
            verdict_from, verdict_threshold = given["verdict_from"], given["verdict_threshold"]
        self.grader = Grader(trainer, verdict_from, verdict_threshold, "pass@k")
        dataset = trainer.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise InputError("Give PassAtKCallback a dataset, or the trainer an eval_dataset.")
        named = dataset if isinstance(dataset, Mapping) else {"eval": dataset}
        trained = _training_texts(trainer.train_dataset)
        self.sets = [_held_out(str(n), each, limit, trained, trainer) for n, each in named.items()]
        self.out = Path(args.output_dir, "outrider") if out is None else Path(out)
        self.results = Results(self.out, trainer.model.name_or_path or "a model", samples)
        self.evaluated_at: int | None = None

    @property
    def evaluations(self) -> list[Evaluation]:
        """Every evaluation so far, including those from before a resume."""
        return self.results.folder.evaluations()

    @property
    def findings(self) -> dict[str, Finding]:
        """The verdict on each set, from its first and its latest evaluation."""
        return self.results.folder.history().findings()

    @property
    def report(self) -> Path:
        """The path of the report."""
        return self.out / "report.html"

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.evaluated_at = None
        if not self._on_main_process(partial(self.results.open, state.global_step)):
            self._evaluate()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop or (self.every and state.global_step % self.every == 0):
            self._evaluate()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Early stopping decides after `on_step_end`, and by `on_train_end` the trainer may have
        # loaded its best checkpoint in place of the last weights.
        if control.should_training_stop:
            self._evaluate()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        def conclude() -> None:
            show_results(self.results.folder)
            with console.tolerating("Writing the report"):
                report_on(ReportConfig(runs=[self.out]))

        self._on_main_process(conclude)

    def _evaluate(self) -> None:
        trainer, step = self.trainer, self.trainer.state.global_step
        if self.evaluated_at == step:
            return
        self.evaluated_at, logs = step, dict[str, float]()
        for number, (name, rows, examples, caveats) in enumerate(self.sets):
            graded, key = [], (trainer.args.seed, step, number)
            for scored in sample(trainer, rows, self.samples, self.batch_size, key):
                grades = self.grader.grade(scored)
                if trainer.accelerator.is_main_process:
                    graded += list(zip(scored, grades, strict=True))
            facts = examples, graded, self.grader, conditions(trainer), caveats
            result = self._on_main_process(partial(self.results.record, step, number, name, *facts))
            prefix = "eval" if name == "eval" else f"eval_{name}"
            logs |= {f"{prefix}_pass_at_{k}": result.pass_at[k] for k in doublings(self.samples)}
        # GRPOTrainer.log would flush the training metrics, and any log cancels the step's own.
        due = trainer.control.should_log
        Trainer.log(trainer, logs)
        trainer.control.should_log = due
        if step and not trainer.control.should_training_stop:
            self._on_main_process(partial(update_report, self.results.folder))

    def _on_main_process[T](self, work: Callable[[], T]) -> T:
        """Return the main process's result on every process. If it fails, they all raise."""
        result, error = None, None
        if self.trainer.accelerator.is_main_process:
            try:
                with console.showing(quiet=False):
                    result = work()
            except Exception as raised:
                error = raised
        outcome: tuple[Any, Any] = gather_object([(result, error and first_line(error))])[0]
        if error or outcome[1]:
            raise error or InputError(outcome[1])
        return outcome[0]


def _held_out(
    name: str, dataset: Any, limit: int | None, trained: set[str] | None, trainer: Any
) -> HeldOut:
    rows = list(islice(dataset, limit))
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"The evaluation set {name} must be a Dataset or a list of its rows.")
    if trainer.environment_factories is None and not all("prompt" in row for row in rows):
        raise InputError(f"The evaluation set {name} needs a `prompt` column, as TRL's sets do.")
    examples = [
        RawExample(plain_prompt(row.get("prompt", "")), None, {}, "own", None, name, number)
        for number, row in enumerate(rows, 1)
    ]
    texts, caveats = [example.text for example in examples], []
    if repeats := len(texts) - len(set(texts)):
        caveats.append(f"{repeats:,} rows repeat an earlier prompt, and count as other problems.")
    if trained is None:
        caveats.append("The training set is a stream, and was not checked for these problems.")
    elif seen := sum(text in trained for text in texts):
        caveats.append(f"{seen:,} of the {len(texts):,} prompts are also in the training set.")
    return HeldOut(name, rows, examples, caveats)


def _training_texts(dataset: Any) -> set[str] | None:
    """Return the texts of the training prompts, or None for a stream, which may not end."""
    if not isinstance(dataset, Sized):
        return None
    columns: Any = dataset
    if "prompt" not in (columns.column_names or ()):
        return set()
    return {text_of(plain_prompt(prompt)) for prompt in columns["prompt"]}
