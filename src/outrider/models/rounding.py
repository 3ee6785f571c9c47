"""Rounding weights to bf16 without losing a small update."""

from functools import cache

import torch
from torch import Tensor

PERIOD = 65521
"""The period of the rounding thresholds. It is prime, so that it lines up with no row length."""
CPU_PERIODS = 4


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a weight to `dtype`, using stochastic rounding if that is bf16.

    Rounding to the nearest bf16 number would undo every change to a bf16 base that is below half a
    step, which is most of a LoRA update. So each number is rounded up or down at a threshold of its
    own, which keeps the mean. The thresholds are fixed, so the same weights always give the same
    result.
    """
    if dtype != torch.bfloat16 or weight.dtype == dtype:
        return weight.to(dtype)
    bits = weight.float().flatten().view(torch.int32)
    # A CPU works in parts that stay in its cache.
    periods = CPU_PERIODS if bits.is_cpu else -(-len(bits) // PERIOD)
    thresholds = _thresholds(weight.device).repeat(periods)
    result = torch.empty_like(bits, dtype=torch.int16)
    for part, upper in zip(bits.split(len(thresholds)), result.split(len(thresholds)), strict=True):
        upper.copy_((part + thresholds[: len(part)]).bitwise_right_shift_(16))
    return result.view(torch.bfloat16).view(weight.shape)  # bf16 is the upper half of fp32


@cache
def _thresholds(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, [PERIOD], generator=generator, dtype=torch.int32).to(device)
