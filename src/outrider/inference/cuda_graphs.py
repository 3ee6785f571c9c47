"""Decoding steps padded to a few fixed batch sizes, each replayed as a CUDA graph."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from outrider.inference.kv_cache import SCRATCH

Forward = Callable[[Tensor], Tensor]


def padded_size(rows: int) -> int:
    """Round a batch size up to one that has a graph: 8, 16, 32, 64, then multiples of 64."""
    if rows <= 64:
        return max(8, 1 << (rows - 1).bit_length())
    return math.ceil(rows / 64) * 64


class CudaGraphRunner:
    """Captures one CUDA graph per padded batch size on first use, and replays it afterwards.

    Padding rows use a spare batch slot and write to the scratch cache slot. On a CPU the padding is
    the same, but the forward pass is called directly.
    """

    def __init__(self, device: torch.device, spare_batch_slot: int) -> None:
        self.device = device
        self.max_rows = padded_size(spare_batch_slot)
        self.padding_41 = torch.tensor([[0], [0], [spare_batch_slot], [SCRATCH]])
        self.logits_BV: Tensor | None = None
        self.reset()

    def reset(self) -> None:
        """Drop all graphs. A graph holds addresses, so it is stale once a tensor is replaced."""
        self.replays: dict[int, tuple[Tensor, Callable[[], None]]] = {}
        self.pool = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None

    def run(self, forward: Forward, inputs_4B: Tensor) -> Tensor:
        """Run one decoding step, and return (B, vocabulary) logits that the next step overwrites.

        The four rows of `inputs_4B` are the tokens, positions, batch slots and cache slots.
        """
        rows = inputs_4B.shape[1]
        size = padded_size(rows)
        if size not in self.replays:
            self.replays[size] = self._capture(forward, size)
        buffer, replay = self.replays[size]
        buffer.copy_(torch.cat([inputs_4B, self.padding_41.expand(-1, size - rows)], dim=1))
        replay()
        assert self.logits_BV is not None
        return self.logits_BV[:rows]

    def _capture(self, forward: Forward, size: int) -> tuple[Tensor, Callable[[], None]]:
        buffer = self.padding_41.repeat(1, size).to(self.device)
        warm_up = forward(buffer)  # compiles the kernels, which a capture cannot do
        if self.logits_BV is None:
            self.logits_BV = warm_up.new_empty(self.max_rows, warm_up.shape[1])
        logits_BV = self.logits_BV[:size]

        def step() -> None:
            logits_BV.copy_(forward(buffer))

        if self.device.type != "cuda":
            return buffer, step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool):
            step()
        return buffer, graph.replay
