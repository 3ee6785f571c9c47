"""The learner. It knows nothing of methods or rewards."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider import distributed
from outrider.algorithms.losses import kl_estimate
from outrider.algorithms.part import Part, Tokens
from outrider.config import TrainConfig
from outrider.errors import Diverged, InputError
from outrider.models import budgets
from outrider.models.policy import Policy
from outrider.models.reference import ReferenceModel
from outrider.training.gradient_checkpointing import recomputing_layers, recomputing_products
from outrider.training.logprobs import OutputLayer
from outrider.training.micro_batches import MicroBatch, micro_batches
from outrider.training.optimizer import Optimizer
from outrider.training.schedule import learning_rate
from outrider.types import Batch, Completion, Floats, Metrics, TrainingSample

_TOKEN = np.zeros(1, np.int32)
IDLE = TrainingSample(_TOKEN, Completion(_TOKEN, np.zeros(1), np.zeros(1), True), 0.0, 0.0, _TOKEN)
"""What a rank runs when it is short of work. It has no weight."""
LARGEST_FALL, PROBES = 2.5, 8
"""A step has wrecked the model if its own rollouts then lose so many nats a token, in the median
of so many. A sound step costs them hundredths."""
LARGEST_GROWTH = 10.0
"""Or if the norm of the trained weights grows by this factor."""
Logprobs = dict[TrainingSample, Floats]


@dataclass
class FixedLogprobs:
    """The log-probs that a step's updates are measured against."""

    old: Logprobs = field(default_factory=dict)
    reference: Logprobs = field(default_factory=dict)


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
        self.logit_rows = budgets.logit_rows(policy)
        self.base = base or ReferenceModel(policy)
        self.passes = 0
        self.weight_norm = self.optimizer.weight_norm()

    def update(self, batch: Batch, step: int = 1) -> Metrics:
        lr, self.passes = learning_rate(self.config, step), 0
        parts = np.array_split(np.arange(len(batch.groups)), self.config.minibatches)
        parts = [part for part in parts if len(part)]
        candidates = [[e for i in part for e in batch.groups[i]] for part in parts]
        whole = [kept for part in candidates if (kept := list(filter(self._counts, part)))]
        trained = [example for minibatch in whole for example in minibatch]
        minibatches = list(map(_our_share, whole))
        # The first mini-batch meets the weights that sampled it, so its own pass gives `old`.
        anchors = FixedLogprobs(self.score(e for minibatch in minibatches[1:] for e in minibatch))
        if self.config.loss.kl:
            with self.base.active() as frozen:
                anchors.reference = self.score(chain.from_iterable(minibatches), frozen)
        losses, norms = [], []
        for minibatch in minibatches * self.config.epochs:
            losses.append(self.accumulate(minibatch, batch.divisor / len(parts), anchors))
            norms.append(self.optimizer.step(lr))
        if any(np.isfinite(norms)):
            self._check_for_divergence(list(chain.from_iterable(minibatches)), anchors.old)
        # With nothing to train, one sequence still shows whether sampler and learner agree.
        lone = _our_share([e for part in candidates[:1] for e in part[:1]])
        finite = [norm for norm in norms if np.isfinite(norm)]
        return {
            "lr": lr,
            "trained_rollouts": len(trained),
            "trained_tokens": sum(len(example.completion.tokens) for example in trained),
            "micro_batches": self.passes,
            "loss": float(np.mean(losses)) if finite and finite == norms else None,
            "grad_norm": float(np.mean(finite)) if finite else None,
            "discarded_updates": len(norms) - len(finite),
            "logprob_gap": mean_gap(anchors.old if trained else self.score(lone)),
        }

    def accumulate(
        self, examples: Sequence[TrainingSample], divisor: float, anchors: FixedLogprobs
    ) -> float:
        """Add the gradient of every rank's examples to the model's, and return their loss."""
        losses = (self._backward(each, divisor, anchors) for each in self._micro_batches(examples))
        return sum(distributed.gather(sum(losses)))

    @torch.no_grad()
    def score(self, examples: Iterable[TrainingSample], policy: Policy | None = None) -> Logprobs:
        scores: Logprobs = {}
        for batch in self._micro_batches(list(examples)):
            states, output = self._forward(batch, policy or self.policy)
            scores |= _by_example(batch, output.logprobs(states, batch))
        return scores

    def _check_for_divergence(self, examples: list[TrainingSample], old: Logprobs) -> None:
        """Ruined weights may be finite, so they are tried on what they have just learnt from."""
        before, self.weight_norm = self.weight_norm, self.optimizer.weight_norm()
        if not self.weight_norm <= LARGEST_GROWTH * before:
            raise Diverged(f"The weights' norm went from {before:.3g} to {self.weight_norm:.3g}.")

        def fall(probes: list[TrainingSample]) -> float:
            new = self.score(probes)
            ours = [np.nan_to_num(np.mean(old[e] - new[e]), nan=np.inf) for e in probes]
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

    def _backward(self, batch: MicroBatch, divisor: float, anchors: FixedLogprobs) -> float:
        hardware = self.policy.hardware
        self.passes += 1

        def column(values: Iterable[float | Floats]) -> Tensor:
            shapes = (example.completion.tokens.shape for example in batch.examples)
            flat = np.concatenate(list(map(np.broadcast_to, values, shapes)), dtype=float)
            return torch.as_tensor(flat, dtype=hardware.master, device=hardware.device)

        def anchor(known: Logprobs) -> Tensor | None:
            return column(known[e] for e in batch.examples) if batch.examples[0] in known else None

        advantages = column(example.advantage for example in batch.examples)
        weights = column(example.weight / divisor for example in batch.examples)
        old, reference = anchor(anchors.old), anchor(anchors.reference)
        config, sums = self.config.loss, []
        given = None
        if any(example.old_logprobs is not None for example in batch.examples):
            given = column(
                np.nan if e.old_logprobs is None else e.old_logprobs for e in batch.examples
            )

        sampled = None
        if config.sampler_cap:
            sampled = column(
                e.completion.logprobs if e.sampled_under is None else np.nan for e in batch.examples
            )

        @cache
        def sequence_log_ratios() -> Tensor:
            if old is None and given is None:
                return torch.zeros_like(advantages)
            current = torch.as_tensor(output.logprobs(states, batch), device=advantages.device)
            ratios = _by_example(batch, (current - denominators(..., current)).cpu().numpy())
            return column(ratios[example].mean() for example in batch.examples)

        def denominators(picks: Any, logprobs: Tensor) -> Tensor:
            usual = logprobs.detach() if old is None else old[picks]
            return usual if given is None else usual.where(given[picks].isnan(), given[picks])

        def loss(picks: Tensor, logprobs: Tensor, entropies: Tensor | None) -> Tensor:
            tokens = Tokens(
                logprobs=logprobs,
                old_logprobs=denominators(picks, logprobs),
                advantages=advantages[picks],
                sequence_log_ratios=lambda: sequence_log_ratios()[picks],
            )
            losses = self.objective.loss(tokens, config)
            if losses.shape != logprobs.shape:
                raise InputError(f"{type(self.objective).__name__} must give one loss per token.")
            if sampled is not None and config.sampler_cap:
                # Truncated importance weights: the sampler's policy is not quite the learner's.
                ratio = (tokens.old_logprobs - sampled[picks]).exp().nan_to_num(nan=1)
                losses = losses * ratio.clamp(max=config.sampler_cap)
            if reference is not None:
                losses = losses + config.kl * kl_estimate(logprobs, reference[picks])
            if entropies is not None:
                losses = losses - config.entropy * entropies
            total = (losses * weights[picks]).sum()
            sums.append(total.detach())
            return total

        # Only a long sequence exceeds the budget, and it trades time for memory.
        recompute = self.config.recompute or batch.size > self.token_budget
        with recomputing_layers(self.policy.model) if recompute else recomputing_products():
            states, output = self._forward(batch, self.policy)
        logprobs = output.backward(states, batch, loss, config.entropy > 0)
        if old is None:
            anchors.old |= _by_example(batch, logprobs)
        return float(torch.stack(sums).sum())


def mean_gap(scores: Logprobs) -> float | None:
    """Between every rank's scores and what the sampler reported, in nats per token."""
    gaps = [abs(s - e.completion.logprobs) for e, s in scores.items() if e.sampled_under is None]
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


def _by_example(batch: MicroBatch, values: Floats) -> Logprobs:
    ends = np.cumsum([len(example.completion.tokens) for example in batch.examples])
    return dict(zip(batch.examples, np.split(values, ends[:-1]), strict=True))
