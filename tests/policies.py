"""Sampling from a policy, and saved LoRA adapters, for the tests of loading."""

from collections import deque

import numpy as np
import peft
import tiny
import torch

from outrider.config.sampling import SamplingParams
from outrider.inference.base import Job, SamplerSettings
from outrider.inference.engine import FastSampler
from outrider.inference.generate import PlainSampler

PROMPTS = [np.arange(4, 4 + length) for length in (9, 2, 5)]


def sampled(policy, sampler=None, prompts=PROMPTS, size=3, stops=None):
    """Return (prompt, completion) pairs."""
    sampler = sampler or (FastSampler() if policy.fast else PlainSampler())
    params = SamplingParams(max_new_tokens=8)
    sampler.update_weights(
        policy, SamplerSettings(params, policy.source.end_tokens, 999, 64, stops)
    )
    jobs = deque(Job(p, np.arange(size) + 100 * number) for number, p in enumerate(prompts))
    return [(job.prompt, each) for job, group in sampler.generate(jobs) for each in group]


@torch.no_grad()
def largest_gap(model, samples):
    """Return how far the sampled log-probs are from those of the model's own forward pass."""
    prompts, responses = [p for p, _ in samples], [c.tokens for _, c in samples]
    tables = tiny.plain_distributions(model, prompts, responses)
    return max(
        abs(tiny.chosen(table, c.tokens).numpy() - c.logprobs).max()
        for table, (_, c) in zip(tables, samples, strict=True)
    )


def randomise_adapters(model):
    torch.manual_seed(5)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            weight.data.normal_(std=0.05)
    return model


def save_adapter(folder, base, model=None, **fields):
    """Save an adapter as a user of peft would, and return its folder and the adapted model."""
    torch.manual_seed(4)
    settings = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | fields)
    model = randomise_adapters(peft.get_peft_model(model or tiny.plain_model(base), settings))
    model.save_pretrained(folder, save_embedding_layers=False)
    return str(folder), model.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(4, 20)[None], use_cache=False).logits
