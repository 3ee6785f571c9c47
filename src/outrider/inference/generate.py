"""The sampler for any other causal LM: the model's own `generate` and cache, with our draw."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from outrider.inference.base import Job, SamplingSettings
from outrider.inference.sampling import draw, uniforms
from outrider.models.policy import Policy
from outrider.types import Completion, Floats, Ints, Metrics


class PlainSampler:
    """A batch holds prompts of one length only, since padding can leak into a recurrent state."""

    def __init__(self, policy: Policy, settings: SamplingSettings) -> None:
        self.policy, self.settings = policy, settings
        self.model: PreTrainedModel | None = None

    def wake(self) -> None:
        if self.model is None:
            self.model, end_tokens = self.policy.for_sampling(), sorted(self.settings.end_tokens)
            # The checkpoint's own top-k, penalties and the like must not touch the policy.
            self.model.generation_config = GenerationConfig(
                max_new_tokens=self.settings.max_new_tokens,
                eos_token_id=end_tokens or None,
                pad_token_id=end_tokens[0] if end_tokens else 0,
            )

    def generate(self, queue: deque[Job]) -> Iterator[tuple[Job, list[Completion]]]:
        self.wake()
        while queue:
            length = len(queue[0].prompt)
            jobs = [job for job in queue if len(job.prompt) == length]
            for job in jobs:
                queue.remove(job)
            prompts = np.stack([job.prompt for job in jobs for _ in job.seeds])
            seeds = np.concatenate([job.seeds for job in jobs])
            fitting = self.settings.cache_tokens // (length + self.settings.max_new_tokens)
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

        def force_our_draw(_: Tensor, logits_BV: Tensor) -> Tensor:
            chances = uniforms(seeds_B, np.full(len(seeds_B), len(steps)))
            rows = np.arange(len(seeds_B))
            steps.append(draw(logits_BV, rows, chances, *self.settings.shaping))
            forced = torch.full_like(logits_BV, -torch.inf)
            forced[rows, steps[-1][0]] = 0
            return forced

        ids = torch.as_tensor(prompts_BT, dtype=torch.long, device=self.policy.hardware.device)
        with self.policy.hardware.autocast():
            self.model.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=[force_our_draw]
            )
        columns = (np.stack(column, axis=1) for column in zip(*steps, strict=True))
        return (self.settings.ended(*row) for row in zip(*columns, strict=True))
