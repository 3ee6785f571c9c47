"""Decoding steps padded to a few fixed batch sizes, each replayed as a CUDA graph."""

import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from outrider.errors import first_line

Forward = Callable[[Tensor], Tensor]


def padded_size(rows: int) -> int:
    """Round a batch size up to one that has a graph: 8, 16, 32, 64, then multiples of 64."""
    if rows <= 64:
        return max(8, 1 << (rows - 1).bit_length())
    return math.ceil(rows / 64) * 64


class CudaGraphRunner:
    """Captures a CUDA graph for each size and kind of step on first use, and replays it afterwards.

    On a CPU, the step is called directly.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.fault: str | None = None
        """Why a capture failed, as it does if a model reads a tensor on the host."""
        self.reset()

    def reset(self) -> None:
        """Drop all graphs. A graph holds addresses, so it is stale once a tensor is replaced."""
        self.graphs: dict[Hashable, tuple[Tensor, torch.cuda.CUDAGraph, Tensor]] = {}
        self.pool = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None

    def run(self, forward: Forward, inputs: Tensor, kind: Hashable) -> Tensor:
        """Return `forward(inputs)`, in memory that the next step overwrites.

        `inputs` is on the host. Steps with inputs of one shape and the same `kind` share a graph.
        """
        key = inputs.shape, kind
        if key in self.graphs:
            buffer, graph, output = self.graphs[key]
            buffer.copy_(inputs)
            graph.replay()
            return output
        # The first step runs as it is. That compiles kernels and allocates the cache, which a
        # capture cannot do. A capture runs nothing, so no recurrent state advances twice.
        buffer = inputs.to(self.device)
        result = forward(buffer)
        if self.device.type == "cuda" and not self.fault:
            graph = torch.cuda.CUDAGraph()
            try:
                # A failed capture leaves its own stream current, which the first context undoes.
                with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
                    with torch.cuda.graph(graph, pool=self.pool):
                        output = forward(buffer)
                self.graphs[key] = buffer, graph, output
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.fault = first_line(error)
        return result
