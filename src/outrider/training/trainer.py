"""`outrider train`: the loop."""

import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from outrider import distributed
from outrider.algorithms.context import MethodContext
from outrider.algorithms.part import Step
from outrider.config import TrainConfig
from outrider.console import Display
from outrider.data.order import ProblemOrder
from outrider.errors import Diverged
from outrider.models import budgets
from outrider.models.reference import ReferenceModel
from outrider.report.closing import show_results, update_report
from outrider.report.diagnostics import Diagnostics
from outrider.rollouts.metrics import rollout_metrics
from outrider.runs.folder import REFERENCE_STEP, STEP_FILE, RunFolder
from outrider.runs.settings import flag, plain_values
from outrider.storage import shared_folder
from outrider.training.callbacks import Callback
from outrider.training.interrupts import Interrupts
from outrider.training.learner import Learner
from outrider.training.preparation import prepare
from outrider.training.resumption import Resumption
from outrider.training.trackers import tracking
from outrider.types import Group, Metrics
from outrider.user_code.references import IN_MEMORY

TRAINING = 0
HIGH_RATE = 1e-3
"""No higher rate is advised after a run has diverged."""
MOST_IDLE_STEPS = 3
"""So many steps in a row may have all their updates discarded."""


class Trainer:
    def __init__(
        self, config: TrainConfig, folder: RunFolder, callbacks: Sequence[Callback]
    ) -> None:
        self.config, self.folder, self.callbacks = config, folder, list(callbacks)
        self.display, self.stopping = Display(config.quiet), False
        prepared = prepare(config, folder, self.display)
        self.method, self.runtime, self.validator, self.reference_source = prepared
        with ExitStack() as stack:
            stack.callback(self.runtime.rewards.close)
            self.start = Resumption(config, folder, prepared)
            stack.pop_all()
        self.checkpoints, self.progress = self.start.checkpoints, self.start.progress
        self.validator.models = {
            0: self.start.inputs.model,
            REFERENCE_STEP: self.start.inputs.reference,
        }
        self.order = ProblemOrder(self.runtime.training, config.seed, self.progress.problems_drawn)
        self.interrupts = Interrupts()
        self.display.on_closed_pipe = self.interrupts.pipe_closed
        self.can_save = True
        """False while the weights are ahead of `progress`."""
        self.idle_steps = 0
        """The steps in a row whose updates were all discarded."""

    def load(self) -> None:
        config, checkpoint, reference = self.config, self.start.checkpoint, self.reference_source
        if checkpoint:
            self.display.say(f"Resuming after step {self.progress.step}")
        torch.manual_seed(config.seed)  # LoRA's initial weights
        self.policy = self.runtime.load_policy(
            config.temperature,
            train=True,
            lora=config.lora,
            checkpoint=checkpoint,
            sharded=distributed.world_size() > 1 or config.offload,
            offload=config.offload,
        )
        self.base = ReferenceModel(self.policy)
        self.reference = ReferenceModel(self.policy, reference) if reference else self.base
        # Both load before memory is shared out.
        if any(part.needs_base for part in self.method.parts.values()):
            self.base.load()
        if config.loss.kl or reference:
            self.reference.load()
        if config.recompute is None:
            config.recompute = budgets.should_recompute(self.policy)
        config.token_budget = config.token_budget or budgets.micro_batch_tokens(
            self.policy, config.recompute
        )
        self.learner = Learner(self.policy, config, self.method.objective, self.reference)
        if checkpoint:
            self.learner.optimizer.load(checkpoint)
        self.diagnostics = Diagnostics(plain_values(config))
        self.learner.optimizer.adam.register_step_pre_hook(self._weights_are_changing)

    def run(self) -> None:
        with self.runtime.running(), closing(self.start):
            if done := self._has_nothing_to_do():
                self.display.say(f"{self.config.out} is finished at step {self.progress.step}.")
            else:
                self.load()
                with self.interrupts:
                    self.begin()
                    self._train_and_save()
        show_results(self.folder, self.display)
        if not (done and distributed.once((self.folder.path / "report.html").exists)()):
            update_report(self.folder, self.display, announce=True)
        self.display.say(f"The trained model is in {self.folder.model}")

    def _train_and_save(self) -> None:
        try:
            with tracking(self.config, self.progress.step, self.display) as trackers:
                self.callbacks += trackers
                self._evaluate_if_due()
                while not self._finished():
                    self.train_step()
                    if self._due(self.config.checkpoint_every) and not self.idle_steps:
                        self._checkpoint()
                    self._evaluate_if_due()
            self._checkpoint()
            self._export()
        except Diverged as error:
            raise Diverged(self._after_divergence(error)) from None
        except BaseException as error:
            self._save_what_is_whole(error)
            raise

    def train_step(self) -> tuple[Metrics, list[Group]]:
        config, number = self.config, self.progress.step + 1
        began = time.perf_counter()
        rollouts = self.runtime.rollouts(TRAINING, number)
        problems = self.order.take(config.prompts_per_step)
        step = Step(problems, rollouts, config.group_size, self._share_done(), self.order.take)
        with self.display.activity("sampling"):
            groups = self.method.explore(step)
        sampler_metrics = self.runtime.sampler.sleep()
        sampled = time.perf_counter()
        batch, method_metrics = self.method.credit(groups)
        credited = time.perf_counter()
        with self.display.activity("learning"):
            learner_metrics = self.learner.update(batch, number)
        ended = time.perf_counter()
        self._count_idle_steps(learner_metrics)

        metrics = {"step": number, "seconds": ended - began, **rollout_metrics(rollouts)}
        metrics |= method_metrics | learner_metrics | sampler_metrics
        metrics |= {"sample_seconds": sampled - began, "credit_seconds": credited - sampled}
        metrics["learn_seconds"] = ended - credited
        self._record(metrics, rollouts.groups)
        return metrics, rollouts.groups

    def begin(self) -> None:
        config = self.config
        start, rewards = self.start, self.runtime.rewards
        for change in start.changes:
            values = f"{flag(change['setting'])} {change['from']} → {change['to']}"
            edited = change["setting"] == "inputs.edited"
            self.display.say(f"Changed from here on: {change['to'] if edited else values}")
        self.folder.record_changes(self.progress.step, start.changes)
        self.folder.write_config(config)
        self.display.say(f"{config.method} on {len(self.order.problems)} problems, in {config.out}")
        self.display.say(self.method.describe())
        self.context = MethodContext(self.runtime, self.base, self.folder)
        self.folder.keep_verdict_rule(rewards.rule, rewards.fingerprint)
        self._tell_progress()
        for part in self.method.parts.values():
            part.start(self.context)
        self.folder.rewind(self.progress.step if start.checkpoint else None)
        if start.regrades:
            self.validator.regrade()
            self._tell_progress()
        distributed.once(start.inputs.write)(self.folder.path)
        if config.reference:
            self.validator.evaluate_reference(self.reference)
        self.display.start_steps(self.progress.step, config.steps, config.total_tokens)

    def _record(self, metrics: Metrics, groups: list[Group]) -> None:
        self._weights_are_changing()
        number, before = metrics["step"], self.progress.tokens or self.context.tokens_beforehand
        metrics["total_tokens"] = tokens = before + metrics["generated_tokens"]
        self.folder.record_step(metrics, groups[: self.config.log_groups])
        self.progress = replace(
            self.progress,
            step=number,
            problems_drawn=self.order.drawn,
            method=self.method.state_dict(),
            tokens=tokens,
            tokens_before=self.progress.tokens,
        )
        self.can_save = True
        self._tell_progress()
        if self.config.snapshot_every and self._due(self.config.snapshot_every):
            with shared_folder(self.folder.snapshot(number)) as staging:
                self.policy.save_whole(staging)
        self.display.finish_step(metrics)
        of_parts = filter(None, (part.warning() for part in self.method.parts.values()))
        for warning in (*self.diagnostics.new_warnings(metrics), *of_parts):
            self.display.warn(warning)
        self.interrupts.release()
        self.stopping |= self._call("on_step", metrics, groups)

    @distributed.once
    def _call(self, event: str, *arguments: Any) -> bool:
        wishes = [getattr(callback, event)(*arguments) for callback in self.callbacks]
        return any(wishes)

    def _tell_progress(self) -> None:
        state, self.context.step = self.runtime.rewards.state, self.progress.step + 1
        state.global_step, state.max_steps = self.progress.step, self.config.steps
        state.epoch = self.progress.problems_drawn / len(self.order.problems)

    def _share_done(self) -> float:
        of_tokens = self.progress.tokens / (self.config.total_tokens or float("inf"))
        return max(self.progress.step / max(self.config.steps - 1, 1), of_tokens)

    def _finished(self) -> bool:
        spent = self.progress.tokens >= (self.config.total_tokens or float("inf"))
        return self.stopping or spent or self.progress.step >= self.config.steps

    def _due(self, every: int) -> bool:
        step = self.progress.step
        return not step or self._finished() or (every > 0 and step % every == 0)

    def _evaluate_if_due(self) -> None:
        progress, every = self.progress, self.config.eval_every_tokens
        crossed = every and progress.tokens // every > progress.tokens_before // every
        if self.runtime.eval_sets and (crossed or self._due(self.config.eval_every)):
            for evaluation in self.validator.evaluate(progress.step):
                self.stopping |= self._call("on_evaluation", evaluation)
            self.validator.keep_if_best(progress.step, self.policy)
            self.stopping |= self.validator.levelled_off() or self.validator.reached_goal()
            if progress.step and not self._finished():
                update_report(self.folder, self.display)

    def _checkpoint(self) -> None:
        self.interrupts.hold()
        self.can_save = False  # a save that fails is not tried again
        written = self.checkpoints.save(self.progress, self.learner.optimizer.save)
        self.can_save = True
        self.interrupts.release()
        if written:
            self._call("on_checkpoint", written)

    def _save_what_is_whole(self, error: BaseException) -> None:
        if self.progress.step and self.can_save and distributed.all_met(error):
            self.interrupts.hold()
            if not self.idle_steps:
                self.checkpoints.save(self.progress, self.learner.optimizer.save)
            update_report(self.folder, self.display)
        if self.progress.step:
            self.display.warn(f"Stopped. To continue: {self._resume_command()}")

    def _resume_command(self) -> str:
        values = plain_values(self.config)
        own = (*values["reward"], *values["method"].split("+"))
        if any(reference.startswith(f"{IN_MEMORY}:") for reference in own):
            return "run your script again with resume=True"
        return f"outrider train --out {shlex.quote(str(self.folder.path))} --resume"

    def _weights_are_changing(self, *_: object) -> None:
        """From here the step must end before the run can be saved."""
        self.interrupts.hold()
        self.can_save = False

    def _count_idle_steps(self, metrics: Metrics) -> None:
        if metrics["grad_norm"] is not None:
            self.idle_steps = 0
        elif metrics["discarded_updates"]:
            self.idle_steps += 1
        trained = self.progress.step + 1 - self.start.progress.step
        is_last = self.progress.step + 1 == self.config.steps
        if self.idle_steps >= MOST_IDLE_STEPS or (is_last and self.idle_steps == trained):
            raise Diverged(f"No gradient of the last {self.idle_steps} steps was finite.")

    def _after_divergence(self, error: Diverged) -> str:
        assert self.config.lr
        if self.can_save and not self.progress.step:
            return f"{error} That is so before any training, so check --model and the method."
        earlier = (change["from"] for change in self.start.changes if change["setting"] == "lr")
        lr = min([self.config.lr / 10, HIGH_RATE, *earlier])
        newest = self.checkpoints.newest()
        kept = f"The run goes back to {newest}" if newest else "The run has no checkpoint yet"
        return (
            f"Training diverged in step {self.progress.step + 1}. {error} These weights were not "
            f"saved. {kept}. To go on with a lower rate: {self._resume_command()} --lr {lr:.2g}"
        )

    def _has_nothing_to_do(self) -> bool:
        step, checkpoint = self.progress.step, self.start.checkpoint
        if not checkpoint or self.start.regrades or len(self.folder.metrics()) > step:
            return False
        if not (self.validator.is_evaluated(step) and self.folder.has_model_of(checkpoint, step)):
            return False
        ended_early = self.runtime.eval_sets and (
            self.validator.levelled_off() or self.validator.reached_goal()
        )
        return self._finished() or bool(ended_early)

    def _export(self) -> None:
        if self.policy.adapters:
            with shared_folder(self.folder.adapter) as staging:
                self.policy.save_trained(staging)
        with shared_folder(self.folder.model) as staging:
            self.policy.save_whole(staging)
            distributed.once((staging / STEP_FILE).write_text)(str(self.progress.step))
