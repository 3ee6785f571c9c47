"""The fallback sampler for any causal LM: the model's own `generate`, with our token sampling."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from outrider.inference.base import Job, SamplerSettings
from outrider.inference.sampling import sample_tokens, uniforms
from outrider.models.policy import Policy
from outrider.types import Completion, Floats, Ints, Metrics


class PlainSampler:
    """A `Sampler` on top of `transformers`' `generate`, for models that have no fast path.

    A batch holds prompts of one length only, since padding can leak into a recurrent state.
    """

    model: PreTrainedModel | None = None

    def update_weights(self, policy: Policy, settings: SamplerSettings) -> None:
        """Take a copy of the policy for `generate`."""
        self.model, self.hardware, self.settings = policy.for_sampling(), policy.hardware, settings
        end_tokens = sorted(settings.end_tokens)
        # The checkpoint's own top-k, penalties and the like must not affect sampling.
        self.model.generation_config = GenerationConfig(
            max_new_tokens=settings.params.max_new_tokens,
            eos_token_id=end_tokens or None,
            pad_token_id=end_tokens[0] if end_tokens else 0,
        )

    def generate(self, queue: deque[Job]) -> Iterator[tuple[Job, list[Completion]]]:
        while queue:
            length = len(queue[0].prompt)
            jobs = [job for job in queue if len(job.prompt) == length]
            for job in jobs:
                queue.remove(job)
            prompts = np.stack([job.prompt for job in jobs for _ in job.seeds])
            seeds = np.concatenate([job.seeds for job in jobs])
            fitting = self.settings.cache_tokens // (length + self.settings.params.max_new_tokens)
            rows = min(fitting, self.settings.concurrent_rollouts)
            completions = deque[Completion]()
            for start in range(0, len(seeds), rows):
                batch = slice(start, start + rows)
                completions.extend(self._sample(prompts[batch], seeds[batch]))
            for job in jobs:
                yield job, [completions.popleft() for _ in job.seeds]

    def sleep(self) -> Metrics:
        self.model = None
        return {}

    def _sample(self, prompts_BT: Ints, seeds_B: Ints) -> Iterator[Completion]:
        assert self.model is not None
        steps: list[tuple[Ints, Floats, Floats]] = []

        def force_sampled_token(_: Tensor, logits_BV: Tensor) -> Tensor:
            """Sample with our seeds, and leave greedy `generate` only that token to choose."""
            randoms = uniforms(seeds_B, np.full(len(seeds_B), len(steps)))
            rows = np.arange(len(seeds_B))
            steps.append(sample_tokens(logits_BV, rows, randoms, self.settings.params))
            forced = torch.full_like(logits_BV, -torch.inf)
            forced[rows, steps[-1][0]] = 0
            return forced

        ids = torch.as_tensor(prompts_BT, dtype=torch.long, device=self.hardware.device)
        with self.hardware.autocast():
            self.model.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=[force_sampled_token]
            )
        columns = (np.stack(column, axis=1) for column in zip(*steps, strict=True))
        return (self.settings.ended(*row) for row in zip(*columns, strict=True))
