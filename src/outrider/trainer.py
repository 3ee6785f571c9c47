"""`outrider train`: the loop."""

import time
from collections.abc import Sequence

import torch

from outrider.callbacks import Callback, levelled_off
from outrider.config import TrainConfig
from outrider.errors import InputError
from outrider.learn.learner import Learner
from outrider.measure.diagnostics import Diagnostics
from outrider.measure.rollout_metrics import rollout_metrics
from outrider.method import Method
from outrider.models import budgets
from outrider.models.policy import check_lora
from outrider.part import Step
from outrider.problems.order import ProblemOrder
from outrider.problems.problem_set import fingerprint
from outrider.runs.checkpoints import Checkpoints, Progress
from outrider.runs.folder import RunFolder
from outrider.runs.interrupts import Interrupts
from outrider.runs.storage import whole_folder
from outrider.workbench import TRAINING, Workbench


class Trainer:
    def __init__(
        self, config: TrainConfig, folder: RunFolder, callbacks: Sequence[Callback]
    ) -> None:
        self.config, self.folder, self.callbacks = config, folder, callbacks
        self.stopping = False
        self.method = Method(config)
        self.bench = bench = Workbench(config, config.data, config.eval_data, config.eval_limit)
        self.display = bench.display
        check_lora(bench.source, config.lora)
        problems = [problem for each in bench.train_sets for problem in each.problems]
        self._warn_of_overlap()

        self.checkpoints = Checkpoints(folder.path, config.keep_checkpoints)
        checkpoint = self.checkpoints.newest()
        held_out = [problem for each in bench.eval_sets for problem in each.problems]
        self.progress = Progress(0, 0, self.method.state_dict(), fingerprint(problems + held_out))
        if checkpoint:
            self._continue_from(self.checkpoints.read_progress(checkpoint))
        self.order = ProblemOrder(problems, config.seed, self.progress.problems_drawn)

        torch.manual_seed(config.seed)  # LoRA's initial weights
        self.policy = bench.load_policy(train=True, lora=config.lora, checkpoint=checkpoint)
        config.token_budget = config.token_budget or budgets.micro_batch_tokens(self.policy)
        self.learner = Learner(self.policy, config, self.method.objective)
        if checkpoint:
            self.learner.load_optimizer(checkpoint)
        self.diagnostics = Diagnostics(config)
        self.interrupts = Interrupts()
        # Once weights change, the step must end before the run can be saved.
        self.learner.optimizer.register_step_pre_hook(lambda *_: self.interrupts.hold())

    def run(self) -> None:
        config = self.config
        self.folder.write_config(config)
        self.folder.rewind(self.progress.step)
        self.display.say(f"{config.method} on {len(self.order.problems)} problems, in {config.out}")
        self.display.say(self.method.describe())
        with self.bench.running(), self.interrupts:
            try:
                self.display.start_steps(self.progress.step, config.steps)
                self._evaluate_if_due()
                while self.progress.step < config.steps and not self.stopping:
                    self.train_step()
                    if self._due(config.checkpoint_every):
                        self._checkpoint()
                    self._evaluate_if_due()
                self._checkpoint()
                self._export()
            except BaseException:
                self._save_what_is_whole()
                raise
        self.display.results(self.folder.read().evaluations)
        self.display.say(f"The trained model is in {self.folder.model}")

    def train_step(self) -> None:
        config, number = self.config, self.progress.step + 1
        began = time.perf_counter()
        rollouts = self.bench.rollouts(TRAINING, number)
        problems = self.order.take(config.prompts_per_step)
        share_done = (number - 1) / max(config.steps - 1, 1)
        step = Step(problems, rollouts, config.group_size, share_done, self.order.take)
        with self.display.activity("sampling"):
            groups = self.method.explore(step)
        sampler_metrics = self.bench.sampler.sleep()
        sampled = time.perf_counter()
        batch, method_metrics = self.method.credit(groups)
        credited = time.perf_counter()
        with self.display.activity("learning"):
            learner_metrics = self.learner.update(batch, number)
        ended = time.perf_counter()

        self.interrupts.hold()
        metrics = {"step": number, "seconds": ended - began, **rollout_metrics(rollouts)}
        metrics |= method_metrics | learner_metrics | sampler_metrics
        metrics |= {"sample_seconds": sampled - began, "credit_seconds": credited - sampled}
        metrics["learn_seconds"] = ended - credited
        self.folder.record_step(metrics, rollouts.groups[: config.log_groups])
        state = self.method.state_dict()
        self.progress = Progress(number, self.order.drawn, state, self.progress.data_fingerprint)
        self.display.finish_step(metrics)
        for warning in self.diagnostics.new_warnings(metrics):
            self.display.warn(warning)
        self.interrupts.release()
        for callback in self.callbacks:
            self.stopping |= bool(callback.on_step(metrics, rollouts.groups))

    def _due(self, every: int) -> bool:
        step = self.progress.step
        return self.stopping or step in (0, self.config.steps) or (every > 0 and step % every == 0)

    def _evaluate_if_due(self) -> None:
        if not self._due(self.config.eval_every):
            return
        step, samples = self.progress.step, self.config.eval_samples
        done = {each.dataset for each in self.folder.evaluations() if each.step == step}
        for number, problem_set in enumerate(self.bench.eval_sets):
            if problem_set.name not in done:
                evaluation = self.bench.evaluate(number, samples, step, self.folder)
                self.display.evaluation(evaluation)
                for callback in self.callbacks:
                    self.stopping |= bool(callback.on_evaluation(evaluation))
        if self.config.patience:
            name = self.bench.eval_sets[0].name
            scores = [each.pass_at[1] for each in self.folder.evaluations() if each.dataset == name]
            if levelled_off(scores, self.config.patience, self.config.least_gain):
                self.display.say(f"Stopping: pass@1 on {name} has levelled off")
                self.stopping = True

    def _checkpoint(self) -> None:
        self.interrupts.hold()
        written = self.checkpoints.save(self.progress, self.learner.save)
        self.interrupts.release()
        if written:
            for callback in self.callbacks:
                callback.on_checkpoint(written)

    def _save_what_is_whole(self) -> None:
        """`progress` is from the end of the last step, as are the weights unless it is held."""
        if not self.interrupts.held and self.progress.step:
            self.interrupts.hold()
            self.checkpoints.save(self.progress, self.learner.save)
        self.display.warn(f"Stopped. To continue: outrider train --out {self.config.out} --resume")

    def _export(self) -> None:
        with whole_folder(self.folder.model) as staging:
            self.policy.save_whole(staging)
        if self.policy.adapters:
            with whole_folder(self.folder.adapter) as staging:
                self.policy.save_trained(staging)

    def _continue_from(self, saved: Progress) -> None:
        if saved.data_fingerprint != self.progress.data_fingerprint:
            raise InputError(f"Cannot resume {self.config.out}: its problems have changed.")
        if saved.step > self.config.steps:
            raise InputError(f"--steps {self.config.steps}: the run is at step {saved.step}.")
        self.progress = saved
        self.method.load_state_dict(saved.method)
        self.display.say(f"Resuming after step {saved.step}")

    def _warn_of_overlap(self) -> None:
        trained = {repr(p.prompt) for each in self.bench.train_sets for p in each.problems}
        for each in self.bench.eval_sets:
            if seen := sum(repr(problem.prompt) in trained for problem in each.problems):
                self.display.warn(
                    f"{seen} of the {len(each.problems)} problems of {each.name} are also "
                    f"trained on, so its pass@k is not held out."
                )
