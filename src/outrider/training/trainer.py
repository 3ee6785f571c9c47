"""The training step. run.py takes these steps, and evaluates and saves between them."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path

from outrider import console
from outrider.algorithms.context import MethodContext
from outrider.algorithms.part import Step
from outrider.config.training import TrainConfig
from outrider.data.order import ProblemOrder
from outrider.models.reference import ReferenceModel
from outrider.rollouts.metrics import rollout_metrics
from outrider.runs.folder import RunFolder
from outrider.training.learner import Learner
from outrider.training.preparation import Prepared
from outrider.training.resumption import Resumption
from outrider.types import Group, Metrics

logger = logging.getLogger(__name__)

TRAINING = 0
"""The key of training's random stream, which keeps it independent of evaluation's."""


class Trainer:
    """A loaded model with its learner, sampler and method, which can take training steps."""

    def __init__(
        self, config: TrainConfig, folder: RunFolder, prepared: Prepared, start: Resumption
    ) -> None:
        self.folder, self.start, self.progress = folder, start, start.progress
        self.method, self.runtime = prepared.method, prepared.runtime
        self.order = ProblemOrder(
            self.runtime.problem_sets[0], config.seed, self.progress.problems_drawn
        )
        if start.checkpoint:
            logger.info(f"Resuming after step {self.progress.step}")
        needs_base = any(part.needs_base for part in self.method.parts.values())
        self.policy = self.runtime.load_policy(
            needs_base, train=True, lora=config.lora, checkpoint=start.checkpoint
        )
        self.reference = base = ReferenceModel(self.policy)
        if prepared.reference:
            self.reference = ReferenceModel(self.policy, prepared.reference)
        if needs_base:
            self.runtime.loaded.append(base.load())
        if config.loss.kl or prepared.reference:
            self.runtime.loaded.append(self.reference.load())
        budgets = self.runtime.budgets
        sized = {"token_budget": budgets.token_budget, "recompute": budgets.recompute}
        self.config = config.model_copy(update=self.runtime.choices() | sized)
        """The settings as they are stored, with those that depend on the hardware filled in."""
        self.learner = Learner(self.policy, self.config, self.method.objective, self.reference)
        self.learner.free_other_memory = self.runtime.release_sampler
        self.learner.compile()
        if start.checkpoint:
            self.learner.optimizer.load(start.checkpoint)
        self.params = config.sampling
        self.context = MethodContext(self.runtime, base, folder, self.params)

    def train_step(self) -> tuple[Metrics, list[Group]]:
        """Take one step, and return its metrics and every group that it sampled."""
        config, number, began = self.config, self.progress.step + 1, time.perf_counter()

        # Weight sync: the sampler gets the learner's weights.
        self.runtime.update_weights(self.policy, self.params)

        # The method decides which prompts get how many rollouts. They come back graded.
        rollouts = self.runtime.rollouts(TRAINING, number)
        problems = self.order.take(config.prompts_per_step)
        step = Step(problems, rollouts, config.group_size, self._fraction_done(), self.order.take)
        with console.activity("sampling"):
            groups = self.method.explore(step)
        sampler_metrics = self.runtime.sampler.sleep()  # which frees its memory for the learner
        sampled = time.perf_counter()

        # The method turns rewards into advantages and weights.
        batch, method_metrics = self.method.credit(groups)
        credited = time.perf_counter()

        # The learner updates the weights.
        with console.activity("learning"):
            learner_metrics = self.learner.update(batch, number)
        ended = time.perf_counter()

        metrics = {"step": number, "seconds": ended - began, **rollout_metrics(rollouts)}
        metrics |= method_metrics | learner_metrics | sampler_metrics
        metrics |= {"sample_seconds": sampled - began, "credit_seconds": credited - sampled}
        metrics["learn_seconds"] = ended - credited
        tokens_before = self.progress.tokens or self.context.tokens_beforehand
        metrics["total_tokens"] = tokens_before + metrics["generated_tokens"]
        return metrics, rollouts.groups

    def start_method(self) -> None:
        """Call each part's `start`, before the first step of this process."""
        self.share_progress()
        self.method.start(self.context)

    def advance(self, metrics: Metrics) -> None:
        """Count the step with these metrics as done."""
        self.progress = replace(
            self.progress,
            step=metrics["step"],
            problems_drawn=self.order.drawn,
            method=self.method.state_dict(),
            tokens=metrics["total_tokens"],
            tokens_before=self.progress.tokens,
        )
        self.share_progress()

    def share_progress(self) -> None:
        """Tell the reward functions and the method how far the run is."""
        state, self.context.step = self.runtime.rewards.state, self.progress.step + 1
        state.global_step, state.max_steps = self.progress.step, self.config.steps
        state.epoch = self.progress.problems_drawn / len(self.order.problems)

    def save_checkpoint(self) -> Path | None:
        """Write a checkpoint and return it, unless this step has one already."""
        return self.start.checkpoints.save(self.progress, self.learner.optimizer.save)

    def lowered_budgets(self) -> dict[str, int]:
        """Return the budgets that running out of memory has changed. Every rank must call it."""
        budgets = self.runtime.sampler_limits() | {"token_budget": self.learner.token_budget}
        return {name: now for name, now in budgets.items() if now != getattr(self.config, name)}

    def close(self) -> None:
        """Free the optimiser's moments. The runtime frees the models."""
        self.learner.optimizer.adam.state.clear()

    def _fraction_done(self) -> float:
        of_tokens = self.progress.tokens / (self.config.total_tokens or math.inf)
        return max(self.progress.step / max(self.config.steps - 1, 1), of_tokens)
