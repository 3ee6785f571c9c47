"""A training run from start to end: when it evaluates, saves and stops. trainer.py has the step."""

import logging
import math
import shlex
import tomllib
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import tomli_w

from outrider import console, distributed
from outrider.algorithms.reporting import suggestions
from outrider.config.training import TrainConfig
from outrider.config.values import flag
from outrider.errors import Diverged, InputError
from outrider.models.out_of_memory import RankOutOfMemory, explaining_out_of_memory
from outrider.report.diagnostics import Diagnostics
from outrider.runs.checkpoints import Progress
from outrider.runs.folder import REFERENCE_STEP, STEP_FILE, RunFolder
from outrider.runs.settings import plain_values
from outrider.storage import shared_folder, write_atomically
from outrider.training.callbacks import Callback
from outrider.training.interrupts import Interrupts
from outrider.training.preparation import prepare
from outrider.training.reporting import show_results, update_report
from outrider.training.resumption import Resumption
from outrider.training.step_log import StepLog
from outrider.training.trackers import tracking
from outrider.training.trainer import Trainer
from outrider.training.validator import Validator
from outrider.types import Group, Metrics
from outrider.user_code.references import IN_MEMORY

logger = logging.getLogger(__name__)

HIGH_RATE = 1e-3
"""The highest learning rate that is suggested after a run has diverged."""
MOST_IDLE_STEPS = 3
"""A run has diverged once this many steps in a row have had all their updates discarded."""


def run_training(config: TrainConfig, folder: RunFolder, callbacks: Sequence[Callback]) -> None:
    """`outrider train`: start or resume the run in the folder, and show its results."""
    prepared = prepare(config)
    with (
        explaining_out_of_memory(),
        closing(prepared.runtime),
        closing(Resumption(config, folder, prepared)) as start,
    ):
        validator = Validator(config, prepared, folder, start.inputs)
        done = _has_nothing_to_do(config, folder, start, validator)
        if done:
            logger.info(
                f"{config.out} is finished at step {start.progress.step}. To train further, raise "
                f"--steps{' and --total-tokens' if config.total_tokens else ''}."
            )
        else:
            with closing(Trainer(config, folder, prepared, start)) as trainer:
                TrainingRun(trainer, validator, callbacks).run()
    show_results(folder)
    if not (done and distributed.once((folder.path / "report.html").exists)()):
        update_report(folder, announce=True)
    if distributed.once(_never_updated)(folder):
        logger.warning("No step had a rollout to train on, so the model is the one it started as.")
    logger.info(f"The trained model is in {folder.model}")


def _never_updated(folder: RunFolder) -> bool:
    steps = folder.read().metrics
    return bool(steps) and not any(step["trained_rollouts"] for step in steps)


class TrainingRun:
    """Takes training steps until the run is finished, and evaluates and saves between them."""

    def __init__(
        self, trainer: Trainer, validator: Validator, callbacks: Sequence[Callback]
    ) -> None:
        self.trainer, self.validator, self.callbacks = trainer, validator, list(callbacks)
        self.config, self.folder, self.start = trainer.config, trainer.folder, trainer.start
        self.interrupts, self.step_log = Interrupts(), StepLog(self.config)
        console.closed_pipe_listeners.append(self.interrupts.pipe_closed)
        trainer.learner.optimizer.adam.register_step_pre_hook(self._hold)
        self.diagnostics = Diagnostics(
            plain_values(self.config), suggestions(self.config.method.split("+"))
        )
        self.stopping = False
        self.can_save = True
        """False while the weights are ahead of the trainer's progress."""
        self.idle_steps = 0
        """The steps in a row whose updates were all discarded."""

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self.trainer.progress.step

    def run(self) -> None:
        """Train to the end. An error other than divergence saves the last complete step."""
        with self.interrupts:
            try:
                self._begin()
                with (
                    tracking(self.config, self.step) as trackers,
                    console.activity("steps", self.config.steps, self.step),
                ):
                    self.callbacks += trackers
                    self._evaluate_if_due()
                    while not self._finished():
                        self._finish_step(*self.trainer.train_step())
                        if self._due(self.config.checkpoint_every) and not self.idle_steps:
                            self._checkpoint()
                        self._evaluate_if_due()
                self._checkpoint()
                self._export()
            except Diverged as error:
                raise Diverged(self._after_divergence(error)) from None
            except RankOutOfMemory as error:
                self._store_for_restart(error.token_budget)
                raise InputError(f"{error} To go on: {self._resume_command()}") from None
            except BaseException as error:
                self._save_after_error(error)
                raise

    def _begin(self) -> None:
        config, start, rewards = self.config, self.start, self.trainer.runtime.rewards
        for change in start.changes:
            values = f"{flag(change['setting'])} {change['from']} → {change['to']}"
            edited = change["setting"] == "inputs.edited"
            logger.info(f"Changed from here on: {change['to'] if edited else values}")
        self.folder.record_changes(self.step, start.changes)
        self.folder.write_config(config)
        logger.info(
            f"{config.method} on {len(self.trainer.order.problems)} problems, in {config.out}"
        )
        logger.info(self.trainer.method.describe())
        self.folder.keep_verdict_rule(rewards.rule, rewards.fingerprint)
        self.trainer.start_method()
        self.folder.rewind(self.step if start.checkpoint else None)
        if start.regrades:
            self.validator.regrade()
            self.trainer.share_progress()
        distributed.once(start.inputs.write)(self.folder.path)
        # The reference model is recorded before step 0, so every evaluation is compared with it.
        if config.reference:
            list(self.validator.evaluate(REFERENCE_STEP, self.trainer.reference.load()))

    def _finish_step(self, metrics: Metrics, groups: list[Group]) -> None:
        self._hold()
        self._count_idle_steps(metrics)
        self._store_lowered_budgets()
        self.folder.record_step(metrics, groups[: self.config.log_groups])
        self.trainer.advance(metrics)
        self.can_save = True
        if self.config.snapshot_every and self._due(self.config.snapshot_every):
            with shared_folder(self.folder.snapshot(self.step)) as staging:
                self.trainer.policy.save_unsharded(staging)
        self.step_log.show(metrics)
        parts = self.trainer.method.parts.values()
        method_warnings = filter(None, (part.warning() for part in parts))
        for warning in (*self.diagnostics.new_warnings(metrics), *method_warnings):
            logger.warning(warning)
        self.interrupts.release()
        self.stopping |= self._call("on_step", metrics, groups)

    def _store_lowered_budgets(self) -> None:
        if lowered := self.trainer.lowered_budgets():
            old = self.config
            self.config = self.trainer.config = old.model_copy(update=lowered)
            rows = [{"setting": k, "from": getattr(old, k), "to": v} for k, v in lowered.items()]
            self.folder.record_changes(self.step, rows)
            self.folder.write_config(self.config)

    def _store_for_restart(self, token_budget: int) -> None:
        """Change the stored settings from this rank alone, as the others cannot be reached."""
        stored = tomllib.loads(self.folder.config_file.read_text())
        stored["token_budget"] = token_budget
        write_atomically(self.folder.config_file, tomli_w.dumps(stored))

    @distributed.once
    def _call(self, event: str, *arguments: Any) -> bool:
        """Call every callback, and return whether any wants the run to end."""
        stop_requests = [getattr(callback, event)(*arguments) for callback in self.callbacks]
        return any(stop_requests)

    def _finished(self) -> bool:
        return self.stopping or _budget_is_spent(self.config, self.trainer.progress)

    def _due(self, every: int) -> bool:
        return not self.step or self._finished() or (every > 0 and self.step % every == 0)

    def _evaluate_if_due(self) -> None:
        progress, every = self.trainer.progress, self.config.eval_every_tokens
        crossed = every and progress.tokens // every > progress.tokens_before // every
        if self.validator.eval_sets and (crossed or self._due(self.config.eval_every)):
            for evaluation in self.validator.evaluate(self.step, self.trainer.policy):
                self.stopping |= self._call("on_evaluation", evaluation)
            self.validator.keep_if_best(self.step, self.trainer.policy)
            self.stopping |= self.validator.levelled_off() or self.validator.reached_goal()
            if self.step and not self._finished():
                update_report(self.folder)

    def _checkpoint(self) -> None:
        self._hold()  # a save that fails is not tried again
        written = self.trainer.save_checkpoint()
        self.can_save = True
        self.interrupts.release()
        if written:
            self._call("on_checkpoint", written)

    def _export(self) -> None:
        policy = self.trainer.policy
        if policy.adapters:
            with shared_folder(self.folder.adapter) as staging:
                policy.save_trained(staging)
        with shared_folder(self.folder.model) as staging:
            policy.save_unsharded(staging)
            distributed.once((staging / STEP_FILE).write_text)(str(self.step))

    def _hold(self, *_: object) -> None:
        """Defer signals and forbid saving until the step or the checkpoint is complete."""
        self.interrupts.hold()
        self.can_save = False

    def _save_after_error(self, error: BaseException) -> None:
        if self.step == self.start.progress.step and isinstance(error, InputError):
            return  # nothing is new, and the error says what to do
        if self.step and self.can_save and distributed.all_met(error):
            self.interrupts.hold()
            if not self.idle_steps:
                self.trainer.save_checkpoint()
            update_report(self.folder)
        if self.step:
            logger.warning(f"Stopped. To continue: {self._resume_command()}")

    def _resume_command(self) -> str:
        values = plain_values(self.config)
        references = (*values["reward"], *values["method"].split("+"))
        if any(reference.startswith(f"{IN_MEMORY}:") for reference in references):
            return "run your script again with resume=True"
        return f"outrider train --out {shlex.quote(str(self.folder.path))} --resume"

    def _count_idle_steps(self, metrics: Metrics) -> None:
        if metrics["grad_norm"] is not None:
            self.idle_steps = 0
        elif metrics["discarded_updates"]:
            self.idle_steps += 1
        trained = self.step + 1 - self.start.progress.step
        is_last = self.step + 1 == self.config.steps
        if self.idle_steps >= MOST_IDLE_STEPS or (is_last and self.idle_steps == trained):
            raise Diverged(f"No gradient of the last {self.idle_steps} steps was finite.")

    def _after_divergence(self, error: Diverged) -> str:
        assert self.config.lr
        if self.can_save and not self.step:
            return f"{error} That is so before any training, so check --model and the method."
        earlier = (change["from"] for change in self.start.changes if change["setting"] == "lr")
        lr = min([self.config.lr / 10, HIGH_RATE, *earlier])
        newest = self.start.checkpoints.newest()
        kept = f"The run goes back to {newest}" if newest else "The run has no checkpoint yet"
        return (
            f"Training diverged in step {self.step + 1}. {error} These weights were not "
            f"saved. {kept}. To go on with a lower rate: {self._resume_command()} --lr {lr:.2g}"
        )


def _budget_is_spent(config: TrainConfig, progress: Progress) -> bool:
    return progress.step >= config.steps or progress.tokens >= (config.total_tokens or math.inf)


def _has_nothing_to_do(
    config: TrainConfig, folder: RunFolder, start: Resumption, validator: Validator
) -> bool:
    step = start.progress.step
    if not start.checkpoint or start.regrades or len(folder.metrics()) > step:
        return False
    if validator.missing(step) or not folder.has_model_of(start.checkpoint, step):
        return False
    if validator.eval_sets and (validator.levelled_off() or validator.reached_goal()):
        return True
    return _budget_is_spent(config, start.progress)
