"""A real GPU, with the counters that the pretend one has, so that a test can run on either."""

import gc
from collections import Counter

import torch

from outrider.models import budgets, varlen_attention

SHARE_BYTES = 4e9
"""What a test's run takes to be free, so that several test processes can share the card."""


class RealGpu:
    def __init__(self, monkeypatch):
        self.counts, self._patch = Counter(), monkeypatch
        self._count(torch.cuda.CUDAGraph, "capture_end", "capture")
        self._count(torch.cuda.CUDAGraph, "replay", "replay")
        self._count(varlen_attention, "varlen_attn", "_varlen_attn")
        monkeypatch.setattr(budgets.Hardware, "free_bytes", lambda _: SHARE_BYTES)
        gc.collect()
        self._before = _allocated()
        torch.cuda.reset_peak_memory_stats()

    @property
    def used(self):
        return _allocated() - self._before

    @property
    def peak(self):
        return torch.cuda.max_memory_allocated() - self._before

    def _count(self, owner, name, key):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            self.counts[key] += 1
            return original(*arguments, **options)

        self._patch.setattr(owner, name, counted)


def _allocated():
    """The bytes of all tensors. cuBLAS keeps a workspace for each stream, which is not ours."""
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()
