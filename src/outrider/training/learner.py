"""The learner, which updates the weights from a batch. It knows nothing of methods or rewards."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider import distributed
from outrider.algorithms.part import Part
from outrider.config.training import TrainConfig
from outrider.models.memory import LEAST_LOGIT_ROWS, logit_rows
from outrider.models.out_of_memory import RankOutOfMemory
from outrider.models.policy import Policy
from outrider.models.reference import ReferenceModel
from outrider.training.divergence import check_likelihood, check_weight_norm
from outrider.training.gradient_checkpointing import saving_memory
from outrider.training.logprobs import OutputLayer
from outrider.training.loss import FixedLogprobs, Logprobs, MicroBatchLoss
from outrider.training.micro_batches import MicroBatch, micro_batches
from outrider.training.optimizer import Optimizer, learning_rate
from outrider.types import Batch, Completion, Metrics, TrainingSample

logger = logging.getLogger(__name__)

_TOKEN = np.zeros(1, np.int32)
FILLER = TrainingSample(
    _TOKEN, Completion(_TOKEN, np.zeros(1), np.zeros(1), True), 0.0, 0.0, _TOKEN
)
"""A sample of zero weight. A rank that is out of work runs it to keep up with the collectives."""
WARM_UP_TOKENS, WARM_UP_LENGTH = 2500, 101
"""Compiling sees a micro-batch of a usual size, since Inductor's code for a sum holds either above
4,096 terms or below, and other sizes run eagerly."""


class Learner:
    """Computes the loss and its gradient, and steps the optimiser.

    `objective` is the part that gives the per-token loss, and `reference` is the model that the KL
    penalty is measured against.
    """

    def __init__(
        self,
        policy: Policy,
        config: TrainConfig,
        objective: Part,
        reference: ReferenceModel | None = None,
    ) -> None:
        self.policy, self.config, self.objective = policy, config, objective
        self.optimizer = Optimizer(policy, config.optimizer)
        assert config.token_budget
        self._set_budget(config.token_budget)
        self.free_other_memory: Callable[[], None] = lambda: None
        """Called when a pass has run out of memory, before it is tried again."""
        self._pass_tokens = 0
        self.reference = reference or ReferenceModel(policy)
        self.passes, self.totals = 0, Counter[str]()
        self.weight_norm = self.optimizer.weight_norm()

    def compile(self) -> None:
        """Compile the passes that `update` will run, if the policy's compiler is enabled."""
        count = max(1, min(self.token_budget, WARM_UP_TOKENS) // WARM_UP_LENGTH)
        zeros, random = np.zeros(WARM_UP_LENGTH), np.random.default_rng(0)
        samples = [
            TrainingSample(_TOKEN, Completion(tokens, zeros, zeros, True), 1.0)
            for tokens in random.integers(0, 2, (count, WARM_UP_LENGTH), np.int32)
        ]

        def work() -> None:
            self.accumulate(samples, 1, FixedLogprobs())
            if self.config.minibatches > 1:
                self.score(samples)

        self.policy.compiler.warm_up("learning", work)
        self.optimizer.adam.zero_grad()
        self.policy.working.discard()

    def update(self, batch: Batch, step: int = 1) -> Metrics:
        """Train on a batch, with one optimiser step per mini-batch and epoch, and return metrics.

        Raises Diverged if the updates have ruined the weights.
        """
        lr, self.passes, self.totals = learning_rate(self.config, step), 0, Counter[str]()
        splits = _split(batch, batch.minibatches or self.config.minibatches)
        global_minibatches = [kept for s in splits if (kept := list(filter(self._has_loss, s)))]
        trained = list(chain.from_iterable(global_minibatches))
        minibatches = list(map(_local_share, global_minibatches))
        # The weights have not changed before the first mini-batch, so its forward pass also gives
        # the old log-probs.
        fixed = FixedLogprobs(self.score(s for minibatch in minibatches[1:] for s in minibatch))
        if self.config.loss.kl:
            with self.reference.active() as reference_policy:
                fixed.reference = self.score(chain.from_iterable(minibatches), reference_policy)
        losses, norms = [], []
        for minibatch in minibatches * self.config.epochs:
            losses.append(self._gradient(minibatch, batch.divisor / len(splits), fixed))
            self.policy.working.discard()
            norms.append(self.optimizer.step(lr))
        if any(np.isfinite(norms)):
            before, self.weight_norm = self.weight_norm, self.optimizer.weight_norm()
            check_weight_norm(before, self.weight_norm)
            local = list(chain.from_iterable(minibatches))
            check_likelihood(local, fixed.old, self.score, self.config.temperature)
        # With nothing to train, one sequence still shows whether sampler and learner agree.
        first_sample = _local_share([s for split in splits[:1] for s in split[:1]])
        finite = [norm for norm in norms if np.isfinite(norm)]
        gap = mean_gap(fixed.old if trained else self.score(first_sample))
        self.policy.working.discard()
        tokens = self.totals.pop("tokens", 0) or 1
        return {
            "lr": lr,
            "trained_rollouts": len(trained),
            "trained_tokens": sum(sample.completion.length for sample in trained),
            "micro_batches": self.passes,
            "loss": float(np.mean(losses)) if finite and finite == norms else None,
            "grad_norm": float(np.mean(finite)) if finite else None,
            "discarded_updates": len(norms) - len(finite),
            "logprob_gap": gap,
            **{name: total / tokens for name, total in self.totals.items() if name != "loss"},
        }

    def accumulate(
        self, samples: Sequence[TrainingSample], normaliser: float, fixed: FixedLogprobs
    ) -> float:
        """Add the gradient of every rank's samples to the model's, and return their loss."""
        local = Counter[str]()
        output = self._output_layer(self.policy)
        with self.policy.working.in_place():
            for batch in self._micro_batches(samples):
                local.update(self._backward(batch, output, normaliser, fixed))
        of_ranks = distributed.gather(local)
        for totals in of_ranks:
            self.totals.update(totals)
        return sum(totals["loss"] for totals in of_ranks)

    @torch.no_grad()
    def score(self, samples: Iterable[TrainingSample], policy: Policy | None = None) -> Logprobs:
        """Return each sample's token log-probs under `policy`, by default the one in training."""
        return self._retrying(partial(self._score, list(samples), policy or self.policy))

    def _score(self, samples: list[TrainingSample], policy: Policy) -> Logprobs:
        scores: Logprobs = {}
        output = self._output_layer(policy)
        for batch in self._micro_batches(samples):
            with policy.working.in_place():
                states = _forward(batch, policy, checkpointing=False)
                scores |= batch.split(output.logprobs(states, batch))
        policy.reshard()
        return scores

    def _gradient(
        self, samples: list[TrainingSample], normaliser: float, fixed: FixedLogprobs
    ) -> float:
        """Compute a mini-batch's gradient from zero, and return its loss."""
        passes, old = self.passes, fixed.old

        def attempt() -> float:
            # A failed attempt may have added a part of a micro-batch, so nothing of it is kept.
            self.optimizer.adam.zero_grad()
            self.passes, fixed.old = passes, dict(old)
            return self.accumulate(samples, normaliser, fixed)

        return self._retrying(attempt)

    def _retrying[T](self, work: Callable[[], T]) -> T:
        """Return the result of `work`, with smaller micro-batches whenever memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                tokens = self._pass_tokens or self.token_budget
                # No budget splits a single sequence, and chunks of logits have a least size.
                if self.token_budget == 1 or self.token_budget < min(tokens, LEAST_LOGIT_ROWS):
                    raise
            self._set_budget(max(1, min(self.token_budget, tokens) // 2))
            # Only here is the traceback gone, and with it the activations.
            text = f"ran out of memory in a micro-batch of {tokens:,} tokens"
            if distributed.world_size() > 1:
                # The other ranks are waiting inside one of FSDP's collectives.
                stored = f"--token-budget {self.token_budget} is now stored"
                raise RankOutOfMemory(
                    f"Rank {distributed.rank()} {text}. {stored}.", self.token_budget
                )
            logger.warning(f"The learner {text}. Going on with --token-budget {self.token_budget}.")
            self.free_other_memory()
            self.policy.working.discard()
            for policy in self.policy, self.reference.frozen:
                root: Any = policy and policy.root
                if root:
                    root.reset_iter_state()

    def _set_budget(self, tokens: int) -> None:
        vocabulary = self.policy.model.config.get_text_config().vocab_size
        self.token_budget = tokens
        self.logit_rows = logit_rows(vocabulary, self.policy.hardware.cuda, tokens)

    def _output_layer(self, policy: Policy) -> OutputLayer:
        return OutputLayer(policy, self.config.sampling, self.logit_rows)

    def _has_loss(self, sample: TrainingSample) -> bool:
        """Whether any term of the sample's loss is other than zero."""
        regularised = self.config.loss.kl or self.config.loss.entropy
        skippable = self.objective.loss_needs_advantage and not regularised
        return bool(np.any(sample.weight * (sample.advantage if skippable else 1)))

    def _micro_batches(self, samples: Sequence[TrainingSample]) -> Iterable[MicroBatch]:
        # The plain path holds a whole micro-batch's logits.
        budget = self.token_budget if self.policy.fast else min(self.token_budget, self.logit_rows)
        for batch in distributed.in_step(
            micro_batches(samples, budget, self.policy.fast),
            lambda: next(micro_batches([FILLER], budget, self.policy.fast)),
        ):
            self._pass_tokens = batch.size
            yield batch

    def _backward(
        self, batch: MicroBatch, output: OutputLayer, normaliser: float, fixed: FixedLogprobs
    ) -> Counter[str]:
        """Add one micro-batch's gradient to the model's, and return its totals."""
        self.passes += 1
        # Only a single long sequence can exceed the budget. Checkpointing makes it fit in memory.
        recompute = self.config.recompute or batch.size > self.token_budget
        states = _forward(batch, self.policy, bool(recompute))
        # The loss may ask for these while `output` holds a chunk's logits.
        current = partial(self._output_layer(self.policy).logprobs, states, batch)
        config, hardware = self.config.loss, self.policy.hardware
        loss = MicroBatchLoss(batch, self.objective, config, hardware, normaliser, fixed, current)
        logprobs = output.backward(states, batch, loss, config.entropy > 0)
        if batch.samples[0] not in fixed.old:
            fixed.old |= batch.split(logprobs)
        return loss.totals()


def _forward(batch: MicroBatch, policy: Policy, checkpointing: bool) -> Tensor:
    with saving_memory(policy, checkpointing):
        return policy.run(lambda: batch.states(policy))


def _split(batch: Batch, count: int) -> list[list[TrainingSample]]:
    """Divide the batch into at most `count` mini-batches, each of complete groups."""
    indices = np.array_split(np.arange(len(batch.groups)), count)
    return [[s for i in each for s in batch.groups[i]] for each in indices if len(each)]


def mean_gap(scores: Logprobs) -> float | None:
    """Return the mean absolute gap between these log-probs and the sampler's, over all ranks."""
    gaps = [
        abs(logprobs - s.completion.logprobs)[s.completion.written]
        for s, logprobs in scores.items()
        if s.sampled_under is None
    ]
    local = sum(gap.sum(dtype=float) for gap in gaps), sum(map(len, gaps))
    total, tokens = np.sum(distributed.gather(local), axis=0)
    return float(total / tokens) if tokens else None


def _local_share(samples: list[TrainingSample]) -> list[TrainingSample]:
    """Return this rank's share of the samples, balanced by the number of tokens."""
    costs = []
    for i, sample in enumerate(samples):
        # Consecutive samples with the same prompt share its computation.
        shares_prompt = i > 0 and sample.prompt is samples[i - 1].prompt
        costs.append(len(sample.completion.tokens) + (0 if shares_prompt else len(sample.prompt)))
    return distributed.share(samples, costs)
