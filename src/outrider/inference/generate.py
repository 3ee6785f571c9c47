"""The sampler for any causal LM: its own forward pass and cache, in left-padded batches."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from outrider.inference.base import Finished, Job, Sampler, SamplerSettings
from outrider.inference.padded_batch import Batching, PaddedBatch, best_batching
from outrider.inference.sampling import sample_tokens, uniforms
from outrider.inference.weights import cast_matrices
from outrider.models.policy import Policy
from outrider.types import Completion, Floats, Ints, Metrics

logger = logging.getLogger(__name__)

Row = tuple[Job, int]
"""A job, and the number of one of its completions."""


class PlainSampler(Sampler):
    """A `Sampler` for models that have no fast path.

    Each prompt of a batch is run once for all its rollouts, and a row leaves the batch as it ends.
    It keeps no cache between batches, and a whole batch counts as one step.
    """

    model: PreTrainedModel | None = None
    batching: Batching | None = None
    """How the model may be batched, which the first weight sync finds out."""

    def update_weights(self, policy: Policy, settings: SamplerSettings) -> None:
        """Take a copy of the policy, with its matrices in the compute dtype."""
        self.close()
        self.model, self.hardware, self.settings = policy.for_sampling(), policy.hardware, settings
        cast_matrices(self.model, self.hardware.dtype)
        self.length_limit = policy.source.packed_length_limit
        if not self.batching:
            self.batching = best_batching(self.model, self.hardware, policy.source.tokenizer)
            if self.batching != Batching.PADDED:
                logger.info(f"This model cannot be padded, so it samples by {self.batching.value}")

    def steps(self, queue: deque[Job]) -> Iterator[Finished]:
        done = defaultdict[Job, dict[int, Completion]](dict)
        while queue:
            jobs = sorted(
                (queue.popleft() for _ in range(len(queue))), key=lambda j: -len(j.prompt)
            )
            waiting = deque((job, number) for job in jobs for number in range(len(job.seeds)))
            while waiting:
                rows, batching = self._next_batch(waiting)
                sample = self._by_generate if batching == Batching.GENERATE else self._sample
                finished = []
                for (job, number), completion in zip(rows, sample(rows), strict=True):
                    done[job][number] = completion
                    if len(done[job]) == len(job.seeds):
                        finished.append((job, [each for _, each in sorted(done.pop(job).items())]))
                yield finished

    def sleep(self) -> Metrics:
        self.close()
        return {}

    def close(self) -> None:
        self.model = None

    def _next_batch(self, waiting: deque[Row]) -> tuple[list[Row], Batching | None]:
        """Take the rows with the longest prompts, as many as the cache holds."""
        width, batching = len(waiting[0][0].prompt), self.batching
        length = width + self.settings.params.max_new_tokens
        if self.length_limit and length > self.length_limit:
            batching = Batching.GENERATE  # the rotary embedding would follow the longest row
        size = min(max(1, self.settings.cache_tokens // length), self.settings.concurrent_rollouts)
        rows: list[Row] = []
        while waiting and len(rows) < size:
            if batching != Batching.PADDED and len(waiting[0][0].prompt) != width:
                break
            rows.append(waiting.popleft())
        return rows, batching

    def _sample(self, rows: list[Row]) -> list[Completion]:
        settings, params = self.settings, self.settings.params
        prompts = {job.prompt.tobytes(): job.prompt for job, _ in rows}
        place_of = {key: place for place, key in enumerate(prompts)}
        batch = PaddedBatch(self.model, self.hardware, list(prompts.values()))
        seeds_N, end_tokens = _seeds(rows), list(settings.end_tokens)
        tokens_NT = np.zeros((len(rows), params.max_new_tokens), np.int64)
        logprobs_NT, entropies_NT = np.zeros((2, *tokens_NT.shape), np.float32)
        lengths_N = np.zeros(len(rows), int)
        limits_N = np.array([settings.limit(job) for job, _ in rows])
        running = np.arange(len(rows))
        places = np.array([place_of[job.prompt.tobytes()] for job, _ in rows])
        for step in range(params.max_new_tokens):
            randoms = uniforms(seeds_N[running], lengths_N[running])
            tokens, logprobs_NT[running, step], entropies_NT[running, step] = sample_tokens(
                batch.logits_BV, places, randoms, params
            )
            tokens_NT[running, step], lengths_N[running] = tokens, step + 1
            ended = np.isin(tokens, end_tokens) | (limits_N[running] == step + 1)
            if stops := settings.stops:
                for index in stops.may_end(tokens):
                    ended[index] |= stops.reached(tokens_NT[running[index], : step + 1])
            if ended.all():
                break
            batch.advance(places[~ended], tokens[~ended])
            running = running[~ended]
            places = np.arange(len(running))
        columns: list[Any] = [tokens_NT, logprobs_NT, entropies_NT]
        return [
            settings.ended(*(column[row, :length].copy() for column in columns))
            for row, length in enumerate(lengths_N)
        ]

    def _by_generate(self, rows: list[Row]) -> list[Completion]:
        """Sample prompts of one length with the model's `generate`, which keeps ended rows."""
        assert self.model is not None
        seeds_B, end_tokens = _seeds(rows), sorted(self.settings.end_tokens)
        limits = [self.settings.limit(job) for job, _ in rows]
        steps: list[tuple[Ints, Floats, Floats]] = []

        def force_sampled_token(_: Tensor, logits_BV: Tensor) -> Tensor:
            """Sample with our seeds, and leave greedy `generate` only that token to choose."""
            randoms = uniforms(seeds_B, np.full(len(seeds_B), len(steps)))
            indices = np.arange(len(seeds_B))
            steps.append(sample_tokens(logits_BV, indices, randoms, self.settings.params))
            forced = torch.full_like(logits_BV, -torch.inf)
            forced[indices, steps[-1][0]] = 0
            return forced

        # The checkpoint's own top-k, penalties and the like must not affect sampling.
        self.model.generation_config = GenerationConfig(
            max_new_tokens=max(limits),
            eos_token_id=end_tokens or None,
            pad_token_id=end_tokens[0] if end_tokens else 0,
        )
        prompts_BT = np.stack([job.prompt for job, _ in rows])
        ids = torch.as_tensor(prompts_BT, dtype=torch.long, device=self.hardware.device)
        with self.hardware.autocast():
            self.model.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=[force_sampled_token]
            )
        columns = [np.stack(column, axis=1) for column in zip(*steps, strict=True)]
        return [
            self.settings.ended(*(column[row, :limit] for column in columns))
            for row, limit in enumerate(limits)
        ]


def _seeds(rows: list[Row]) -> Ints:
    return np.array([job.seeds[number] for job, number in rows])
