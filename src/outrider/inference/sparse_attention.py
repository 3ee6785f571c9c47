"""Decoding attention on the CPU, as two sparse products that read the KV cache in place.

Keys and values are not gathered or copied, and a shared prompt stays in the processor's cache from
one of its sequences to the next. Shapes: B rows, H query heads, G key-value heads, D head size, S
cache slots, L the longest row's visible tokens.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.models.attention import Layer, soft_cap

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class _Pattern(NamedTuple):
    """The sparsity pattern of one step: which cached vectors each (row, query head) attends to."""

    pairs: Tensor
    """A CSR matrix of (B·H, S·G), whose values each layer overwrites with its scores."""
    padded_index: Tensor
    """The index of each pair once rows are padded to one length, as softmax needs them."""
    pair_index: Tensor
    """The inverse of `padded_index`: the pair at each index of the padded layout."""
    bias: Tensor
    """A (B·H, L) mask that is −∞ on padding and 0 elsewhere."""


class SparseAttention:
    """Attention for one decoding step. Layers with the same window share a sparsity pattern."""

    def __init__(self, table: Tensor, batch_slots_B: Tensor, positions_B: Tensor) -> None:
        self.table, self.batch_slots_B, self.lengths_B = table, batch_slots_B, positions_B + 1
        self.patterns: dict[int | None, _Pattern] = {}

    def __call__(
        self, layer: Layer, query_BHD: Tensor, keys_SGD: Tensor, values_SGD: Tensor
    ) -> Tensor:
        """Attend each row's query to its cached tokens, and return (B, H, D)."""
        if layer.window not in self.patterns:
            self.patterns[layer.window] = self._pattern(layer.window, query_BHD.shape[1], keys_SGD)
        pairs, padded_index, pair_index, bias = self.patterns[layer.window]
        queries, keys = query_BHD.flatten(0, 1).float(), keys_SGD.flatten(0, 1)
        with torch.autocast("cpu", enabled=False):
            torch.sparse.sampled_addmm(pairs, queries, keys.T, beta=0, alpha=layer.scale, out=pairs)
            scores = soft_cap(pairs.values(), layer.softcap).index_select(0, pair_index)
            weights = (
                scores.view_as(bias).add_(bias).softmax(-1).flatten().index_select(0, padded_index)
            )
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
        slots_BL = self.table[self.batch_slots_B[:, None], positions_BL]
        group_H = torch.arange(heads, dtype=torch.int32) // (heads // groups)
        vectors_BHL = slots_BL[:, None] * groups + group_H[:, None]
        visible_BHL = (steps_L < seen_B[:, None, None]).expand_as(vectors_BHL)
        padded_index = visible_BHL.flatten().nonzero()[:, 0]
        starts = torch.nn.functional.pad(seen_B.repeat_interleave(heads).cumsum(0), (1, 0)).int()
        shape = (len(seen_B) * heads, slots * groups)
        pairs = torch.sparse_csr_tensor(
            starts,
            vectors_BHL.take(padded_index),
            torch.zeros(len(padded_index)),
            shape,
            check_invariants=False,
        )
        pair_index = visible_BHL.flatten().cumsum(0) - 1
        bias = torch.where(visible_BHL, 0.0, -torch.inf).flatten(0, 1)
        return _Pattern(pairs, padded_index.int(), pair_index.int(), bias)
