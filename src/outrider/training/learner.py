"""The learner. It knows nothing of methods or rewards."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from outrider import distributed
from outrider.algorithms.part import Part
from outrider.config.training import TrainConfig
from outrider.errors import Diverged
from outrider.models.memory import MemoryModel
from outrider.models.policy import Policy
from outrider.models.reference import ReferenceModel
from outrider.training.gradient_checkpointing import recomputing_layers, recomputing_products
from outrider.training.logprobs import OutputLayer
from outrider.training.loss import FixedLogprobs, Logprobs, MicroBatchLoss
from outrider.training.micro_batches import MicroBatch, micro_batches
from outrider.training.optimizer import Optimizer, learning_rate
from outrider.types import Batch, Completion, Metrics, TrainingSample

_TOKEN = np.zeros(1, np.int32)
IDLE = TrainingSample(_TOKEN, Completion(_TOKEN, np.zeros(1), np.zeros(1), True), 0.0, 0.0, _TOKEN)
"""What a rank runs when it is short of work. It has no weight."""
LARGEST_FALL, PROBES = 2.5, 8
"""A step has wrecked the model if its own rollouts then lose so many nats a token, in the median
of so many. A sound step costs them hundredths."""
LARGEST_GROWTH = 10.0
"""Or if the norm of the trained weights grows by this factor."""


class Learner:
    def __init__(
        self,
        policy: Policy,
        config: TrainConfig,
        objective: Part,
        base: ReferenceModel | None = None,
    ) -> None:
        self.policy, self.config, self.objective = policy, config, objective
        self.optimizer = Optimizer(policy, config.optimizer)
        assert config.token_budget
        self.token_budget = config.token_budget
        self.logit_rows = MemoryModel.of(policy).logit_rows
        self.base = base or ReferenceModel(policy)
        self.passes, self.totals = 0, Counter[str]()
        self.weight_norm = self.optimizer.weight_norm()

    def update(self, batch: Batch, step: int = 1) -> Metrics:
        lr, self.passes, self.totals = learning_rate(self.config, step), 0, Counter[str]()
        parts = np.array_split(np.arange(len(batch.groups)), self.config.minibatches)
        parts = [part for part in parts if len(part)]
        candidates = [[e for i in part for e in batch.groups[i]] for part in parts]
        whole = [kept for part in candidates if (kept := list(filter(self._counts, part)))]
        trained = [example for minibatch in whole for example in minibatch]
        minibatches = list(map(_our_share, whole))
        # The weights have not changed before the first mini-batch, so its forward pass also gives
        # the old log-probs.
        fixed = FixedLogprobs(self.score(e for minibatch in minibatches[1:] for e in minibatch))
        if self.config.loss.kl:
            with self.base.active() as frozen:
                fixed.reference = self.score(chain.from_iterable(minibatches), frozen)
        losses, norms = [], []
        for minibatch in minibatches * self.config.epochs:
            losses.append(self.accumulate(minibatch, batch.divisor / len(parts), fixed))
            norms.append(self.optimizer.step(lr))
        if any(np.isfinite(norms)):
            self._check_for_divergence(list(chain.from_iterable(minibatches)), fixed.old)
        # With nothing to train, one sequence still shows whether sampler and learner agree.
        lone = _our_share([e for part in candidates[:1] for e in part[:1]])
        finite = [norm for norm in norms if np.isfinite(norm)]
        return {
            "lr": lr,
            "trained_rollouts": len(trained),
            "trained_tokens": sum(example.completion.length for example in trained),
            "micro_batches": self.passes,
            "loss": float(np.mean(losses)) if finite and finite == norms else None,
            "grad_norm": float(np.mean(finite)) if finite else None,
            "discarded_updates": len(norms) - len(finite),
            "logprob_gap": mean_gap(fixed.old if trained else self.score(lone)),
            **{k: v / (self.totals["tokens"] or 1) for k, v in self.totals.items() if "/" in k},
        }

    def accumulate(
        self, examples: Sequence[TrainingSample], divisor: float, fixed: FixedLogprobs
    ) -> float:
        """Add the gradient of every rank's examples to the model's, and return their loss."""
        ours = Counter[str]()
        for batch in self._micro_batches(examples):
            ours.update(self._backward(batch, divisor, fixed))
        of_ranks = distributed.gather(ours)
        for totals in of_ranks:
            self.totals.update(totals)
        return sum(totals["loss"] for totals in of_ranks)

    @torch.no_grad()
    def score(self, examples: Iterable[TrainingSample], policy: Policy | None = None) -> Logprobs:
        scores: Logprobs = {}
        for batch in self._micro_batches(list(examples)):
            states, output = self._forward(batch, policy or self.policy)
            scores |= batch.split(output.logprobs(states, batch))
        return scores

    def _check_for_divergence(self, examples: list[TrainingSample], old: Logprobs) -> None:
        """Ruined weights may be finite, so they are tried on what they have just learnt from."""
        before, self.weight_norm = self.weight_norm, self.optimizer.weight_norm()
        if not self.weight_norm <= LARGEST_GROWTH * before:
            raise Diverged(f"The weights' norm went from {before:.3g} to {self.weight_norm:.3g}.")

        def fall(probes: list[TrainingSample]) -> float:
            new = self.score(probes)
            ours = [
                np.nan_to_num(np.mean((old[e] - new[e])[e.completion.written]), nan=np.inf)
                for e in probes
            ]
            falls = list(chain.from_iterable(distributed.gather(ours)))
            return float(np.median(falls)) * min(self.config.temperature, 1)

        if fall(examples[:1]) < LARGEST_FALL / 8:  # most steps cost this one sequence alone
            return
        if (nats := fall(examples[:: max(1, len(examples) // PROBES)])) > LARGEST_FALL:
            how = f"fell by {nats:.3g} nats a token" if nats < 1e30 else "is no longer finite"
            raise Diverged(f"The log-probability of the step's own rollouts {how}.")

    def _forward(self, batch: MicroBatch, policy: Policy) -> tuple[Tensor, OutputLayer]:
        states = policy.run(lambda: batch.states(policy))
        return states, OutputLayer(policy, self.config.temperature, self.logit_rows)

    def _counts(self, example: TrainingSample) -> bool:
        """Whether any term of the example's loss is other than zero."""
        regularised = self.config.loss.kl or self.config.loss.entropy
        skippable = self.objective.loss_needs_advantage and not regularised
        return bool(np.any(example.weight * (example.advantage if skippable else 1)))

    def _micro_batches(self, examples: Sequence[TrainingSample]) -> Iterable[MicroBatch]:
        # The plain path holds a whole micro-batch's logits.
        budget = self.token_budget if self.policy.fast else min(self.token_budget, self.logit_rows)
        return distributed.in_step(
            micro_batches(examples, budget, self.policy.fast),
            lambda: next(micro_batches([IDLE], budget, self.policy.fast)),
        )

    def _backward(self, batch: MicroBatch, divisor: float, fixed: FixedLogprobs) -> Counter[str]:
        """Add one micro-batch's gradient to the model's, and return its totals."""
        self.passes += 1
        # Only a long sequence exceeds the budget, and it trades time for memory.
        recompute = self.config.recompute or batch.size > self.token_budget
        with recomputing_layers(self.policy.model) if recompute else recomputing_products():
            states, output = self._forward(batch, self.policy)
        current = partial(output.logprobs, states, batch)
        loss = MicroBatchLoss(
            batch, self.objective, self.config.loss, self.policy.hardware, divisor, fixed, current
        )
        logprobs = output.backward(states, batch, loss, self.config.loss.entropy > 0)
        if batch.examples[0] not in fixed.old:
            fixed.old |= batch.split(logprobs)
        return loss.totals()


def mean_gap(scores: Logprobs) -> float | None:
    """Between every rank's scores and what the sampler reported, in nats per token."""
    gaps = [
        abs(s - e.completion.logprobs)[e.completion.written]
        for e, s in scores.items()
        if e.sampled_under is None
    ]
    ours = sum(gap.sum(dtype=float) for gap in gaps), sum(map(len, gaps))
    total, tokens = np.sum(distributed.gather(ours), axis=0)
    return float(total / tokens) if tokens else None


def _our_share(examples: list[TrainingSample]) -> list[TrainingSample]:
    """A prompt costs once for each run of examples that have it."""
    costs = [
        len(e.completion.tokens) + len(e.prompt) * (not i or e.prompt is not examples[i - 1].prompt)
        for i, e in enumerate(examples)
    ]
    return distributed.share(examples, costs)
