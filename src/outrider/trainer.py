"""`outrider train`: the loop."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from outrider import ranks
from outrider.callbacks import Callback
from outrider.config import TrainConfig
from outrider.errors import InputError
from outrider.learn.learner import Learner
from outrider.measure.diagnostics import Diagnostics
from outrider.measure.rollout_metrics import rollout_metrics
from outrider.models import budgets
from outrider.models.frozen_base import FrozenBase
from outrider.part import Step
from outrider.preparation import prepare
from outrider.problems.order import ProblemOrder
from outrider.report.page import write_report
from outrider.runs.checkpoints import Checkpoints, Progress
from outrider.runs.display import Display
from outrider.runs.folder import RunFolder
from outrider.runs.interrupts import Interrupts
from outrider.runs.storage import shared_folder
from outrider.runs.trackers import tracking
from outrider.settings import plain_values
from outrider.types import Group, Metrics
from outrider.workshop import Workshop

TRAINING = 0


class Trainer:
    def __init__(
        self, config: TrainConfig, folder: RunFolder, callbacks: Sequence[Callback]
    ) -> None:
        self.config, self.folder, self.callbacks = config, folder, list(callbacks)
        self.display, self.stopping = Display(config.quiet), False
        self.method, self.bench, self.watch, reference = prepare(config, folder, self.display)
        self.checkpoints = Checkpoints(folder.path, config.keep_checkpoints)
        checkpoint = self.checkpoints.newest_whole(self.display.warn)
        self.progress = self._progress_at(checkpoint)
        self.order = ProblemOrder(self.bench.training, config.seed, self.progress.problems_drawn)

        torch.manual_seed(config.seed)  # LoRA's initial weights
        self.policy = self.bench.load_policy(
            config.temperature,
            train=True,
            lora=config.lora,
            checkpoint=checkpoint,
            sharded=ranks.count() > 1 or config.offload,
            offload=config.offload,
        )
        self.base = FrozenBase(self.policy)
        self.reference = FrozenBase(self.policy, reference) if reference else self.base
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
        self.diagnostics, self.interrupts = Diagnostics(plain_values(config)), Interrupts()
        # Once weights change, the step must end before the run can be saved.
        self.learner.optimizer.adam.register_step_pre_hook(lambda *_: self.interrupts.hold())

    def run(self) -> None:
        with self.bench.running(), self.interrupts:
            self.begin()
            try:
                with tracking(self.config, self.progress.step) as trackers:
                    self.callbacks += trackers
                    self._evaluate_if_due()
                    while not self._finished():
                        self.train_step()
                        if self._due(self.config.checkpoint_every):
                            self._checkpoint()
                        self._evaluate_if_due()
                self._checkpoint()
                self._export()
            except BaseException as error:
                self._save_what_is_whole(error)
                raise
        self.display.results(self.folder.evaluations())
        self.display.findings(self.folder.findings())
        self.display.say(f"The report is in {write_report([self.folder.path])}")
        self.display.say(f"The trained model is in {self.folder.model}")

    def train_step(self) -> tuple[Metrics, list[Group]]:
        config, number = self.config, self.progress.step + 1
        began = time.perf_counter()
        rollouts = self.bench.rollouts(TRAINING, number)
        problems = self.order.take(config.prompts_per_step)
        step = Step(problems, rollouts, config.group_size, self._share_done(), self.order.take)
        with self.display.activity("sampling"):
            groups = self.method.explore(step)
        sampler_metrics = self.bench.sampler.sleep()
        sampled = time.perf_counter()
        batch, method_metrics = self.method.credit(groups)
        credited = time.perf_counter()
        with self.display.activity("learning"):
            learner_metrics = self.learner.update(batch, number)
        ended = time.perf_counter()

        metrics = {"step": number, "seconds": ended - began, **rollout_metrics(rollouts)}
        metrics |= method_metrics | learner_metrics | sampler_metrics
        metrics |= {"sample_seconds": sampled - began, "credit_seconds": credited - sampled}
        metrics["learn_seconds"] = ended - credited
        self._record(metrics, rollouts.groups)
        return metrics, rollouts.groups

    def begin(self) -> None:
        config = self.config
        for change in self.folder.record_changes(config, self.progress.step):
            self.display.say(f"Changed from here on: {change}")
        self.folder.write_config(config)
        self.display.say(f"{config.method} on {len(self.order.problems)} problems, in {config.out}")
        self.display.say(self.method.describe())
        self.workshop = Workshop(self.bench, self.base, self.folder)
        self._tell_progress()
        for part in self.method.parts.values():
            part.start(self.workshop)
        self.folder.rewind(self.progress.step)
        if config.reference:
            self.watch.evaluate_reference(self.reference)
        self.display.start_steps(self.progress.step, config.steps, config.total_tokens)

    def _record(self, metrics: Metrics, groups: list[Group]) -> None:
        self.interrupts.hold()
        number, before = metrics["step"], self.progress.tokens or self.workshop.tokens_beforehand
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

    @ranks.once
    def _call(self, event: str, *arguments: Any) -> bool:
        wishes = [getattr(callback, event)(*arguments) for callback in self.callbacks]
        return any(wishes)

    def _tell_progress(self) -> None:
        state, self.workshop.step = self.bench.rewards.state, self.progress.step + 1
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
        if self.bench.eval_sets and (crossed or self._due(self.config.eval_every)):
            for evaluation in self.watch.evaluate(progress.step):
                self.stopping |= self._call("on_evaluation", evaluation)
            self.watch.keep_if_best(progress.step, self.policy)
            self.stopping |= self.watch.levelled_off() or self.watch.reached_goal()
            if progress.step and not self._finished():
                write_report([self.folder.path])

    def _checkpoint(self) -> None:
        self.interrupts.hold()
        written = self.checkpoints.save(self.progress, self.learner.optimizer.save)
        self.interrupts.release()
        if written:
            self._call("on_checkpoint", written)

    def _save_what_is_whole(self, error: BaseException) -> None:
        """`progress` is from the end of the last step, as are the weights unless it is held."""
        if not self.interrupts.held and self.progress.step and ranks.all_met(error):
            self.interrupts.hold()
            self.checkpoints.save(self.progress, self.learner.optimizer.save)
            write_report([self.folder.path])
        self.display.warn(f"Stopped. To continue: outrider train --out {self.config.out} --resume")

    def _export(self) -> None:
        with shared_folder(self.folder.model) as staging:
            self.policy.save_whole(staging)
        if self.policy.adapters:
            with shared_folder(self.folder.adapter) as staging:
                self.policy.save_trained(staging)

    def _progress_at(self, checkpoint: Path | None) -> Progress:
        sets = [self.bench.training, *self.bench.held_out]
        prints = [each.fingerprint() for each in sets]
        if not checkpoint:
            return Progress(0, 0, self.method.state_dict(), " ".join(prints))
        saved = self.checkpoints.read_progress(checkpoint)
        if (stored := saved.data_fingerprint.split()) != prints:
            flag = "--data" if stored[0] != prints[0] else "--eval-data"
            raise InputError(f"Cannot resume {self.config.out}: its {flag} problems have changed.")
        if saved.step > self.config.steps:
            raise InputError(f"--steps {self.config.steps}: the run is at step {saved.step}.")
        self.method.load_state_dict(saved.method)
        self.display.say(f"Resuming after step {saved.step}")
        return saved
