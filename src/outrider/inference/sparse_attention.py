"""Decoding attention on the CPU, as two sparse products that read the cache where it lies.

Nothing is gathered or copied, and a shared prompt stays in the processor's cache from one of its
rollouts to the next. Shapes: B rows, H query heads, G key-value heads, D head size, S slots.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.models.attention import Layer, soft_cap

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class _Pattern(NamedTuple):
    """Which cached vectors each (row, query head) sees, without gaps."""

    pairs: Tensor
    """A CSR matrix of (B·H, S·G), whose values each layer overwrites with its scores."""
    places: Tensor
    """Where each pair lies when rows are padded to one length, as softmax needs them."""
    sources: Tensor
    """The reverse: the pair at each padded place."""
    bias: Tensor
    """(B·H, longest row): −∞ on padding."""


class SparseAttention:
    def __init__(self, table: Tensor, lanes_B: Tensor, positions_B: Tensor) -> None:
        self.table, self.lanes_B, self.lengths_B = table, lanes_B, positions_B + 1
        self.patterns: dict[int | None, _Pattern] = {}

    def __call__(
        self, layer: Layer, query_BHD: Tensor, keys_SGD: Tensor, values_SGD: Tensor
    ) -> Tensor:
        if layer.window not in self.patterns:
            self.patterns[layer.window] = self._pattern(layer.window, query_BHD.shape[1], keys_SGD)
        pairs, places, sources, bias = self.patterns[layer.window]
        queries, keys = query_BHD.flatten(0, 1).float(), keys_SGD.flatten(0, 1)
        with torch.autocast("cpu", enabled=False):
            torch.sparse.sampled_addmm(pairs, queries, keys.T, beta=0, alpha=layer.scale, out=pairs)
            scores = soft_cap(pairs.values(), layer.softcap).index_select(0, sources)
            weights = scores.view_as(bias).add_(bias).softmax(-1).flatten().index_select(0, places)
            output = torch.nn.functional.embedding_bag(
                pairs.col_indices(),
                values_SGD.flatten(0, 1),
                pairs.crow_indices(),
                mode="sum",
                per_sample_weights=weights,
                include_last_offset=True,
            )
        return output.view(query_BHD.shape).to(query_BHD.dtype)

    def _pattern(self, window: int | None, heads: int, keys_SGD: Tensor) -> _Pattern:
        slots, groups, _ = keys_SGD.shape
        seen_B = self.lengths_B.clamp(max=window) if window else self.lengths_B
        steps_L = torch.arange(int(seen_B.max()))
        positions_BL = (self.lengths_B - seen_B)[:, None] + steps_L
        slots_BL = self.table[self.lanes_B[:, None], positions_BL]
        group_H = torch.arange(heads, dtype=torch.int32) // (heads // groups)
        vectors_BHL = slots_BL[:, None] * groups + group_H[:, None]
        visible_BHL = (steps_L < seen_B[:, None, None]).expand_as(vectors_BHL)
        places = visible_BHL.flatten().nonzero()[:, 0]
        starts = torch.nn.functional.pad(seen_B.repeat_interleave(heads).cumsum(0), (1, 0)).int()
        shape = (len(seen_B) * heads, slots * groups)
        pairs = torch.sparse_csr_tensor(
            starts,
            vectors_BHL.take(places),
            torch.zeros(len(places)),
            shape,
            check_invariants=False,
        )
        sources = visible_BHL.flatten().cumsum(0) - 1
        bias = torch.where(visible_BHL, 0.0, -torch.inf).flatten(0, 1)
        return _Pattern(pairs, places.int(), sources.int(), bias)
