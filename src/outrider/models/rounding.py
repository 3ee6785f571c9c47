"""Adding a small change to bf16 weights without losing it."""

from functools import cache

import torch
from torch import Tensor

PERIOD = 65521
"""A prime, so that the pattern of thresholds lines up with no row length."""


def added(weight: Tensor, change: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight + change` in `dtype`.

    Rounding to the nearest bf16 number would undo every change below half a step, which is most
    of a LoRA update. So each sum is rounded up or down at a threshold of its own, and the change
    is kept in the mean. The thresholds are fixed, so the same weights always give the same result.
    """
    total = (weight + change).contiguous()
    if dtype != torch.bfloat16:
        return total.to(dtype)
    bits, thresholds = total.float().view(torch.int32).flatten(), _thresholds(total.device)
    whole = len(bits) // PERIOD * PERIOD
    bits[:whole].view(-1, PERIOD).add_(thresholds)
    bits[whole:].add_(thresholds[: len(bits) - whole])
    # bf16 is the upper half of fp32.
    return (bits >> 16).to(torch.int16).view(torch.bfloat16).view(total.shape)


@cache
def _thresholds(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, [PERIOD], generator=generator, dtype=torch.int32).to(device)
