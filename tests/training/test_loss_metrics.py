"""The KL divergence and the clipped share that the loss reports, against plain PyTorch."""

import numpy as np
import pytest
import tiny
import torch

from outrider.algorithms.losses import Cispo, Ppo
from outrider.config.training import TrainConfig
from outrider.training.learner import Learner
from outrider.training.loss import FixedLogprobs


@pytest.mark.parametrize("objective", [Ppo(), Cispo(cap=1.5)], ids=["ppo", "cispo"])
def test_kl_and_clip_fraction_are_summed_over_the_trained_tokens(llama, objective):
    samples = [sample for group in tiny.ragged_examples() for sample in group]
    responses, rng = [s.completion.tokens for s in samples], np.random.default_rng(0)
    with torch.no_grad():
        model = tiny.plain_model(llama)
        tables = tiny.plain_distributions(model, [s.prompt for s in samples], responses)
    now = [each.numpy() for each in map(tiny.chosen, tables, responses)]
    old, reference = ([each + rng.normal(0, 0.5, len(each)) for each in now] for _ in range(2))

    config = TrainConfig(model="-", data="-", out="-", token_budget=40, loss={"kl": 0.1})
    learner = Learner(tiny.load_policy(llama), config, objective)
    fixed = FixedLogprobs(*(dict(zip(samples, each, strict=True)) for each in (old, reference)))
    learner.accumulate(samples, 9, fixed)

    ratio, gap = np.exp(np.hstack(now) - np.hstack(old)), np.hstack(reference) - np.hstack(now)
    rewarded = np.repeat([s.advantage > 0 for s in samples], list(map(len, now)))
    clipped = np.where(rewarded, ratio > 1.2, ratio < 0.8)
    clipped = ratio > 1.5 if isinstance(objective, Cispo) else clipped
    assert learner.totals["tokens"] == len(ratio) > clipped.sum() > 0
    assert learner.totals["clip_fraction"] == clipped.sum()
    assert learner.totals["kl"] == pytest.approx((np.exp(gap) - gap - 1).sum(), rel=1e-4)
