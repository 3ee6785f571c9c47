"""Attention over a prefix tree, for any device and dtype, as batched products on padded tiles.

Each sequence's new nodes attend to that sequence's path, so the cost is linear in the group size.
As in FlashAttention, the backward pass computes the attention weights again. Only the nodes' own
queries, keys and values are kept for it.

Shapes: T nodes, B tiles, Q queries and K keys in a tile, H query heads, G key-value heads,
R = H / G, D head size.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.models.attention import Layer, soft_cap
from outrider.models.hardware import Hardware
from outrider.models.prefix_tree import PrefixTree
from outrider.types import Ints

TILE_QUERIES = {True: 512, False: 96}
"""The most queries in a tile, keyed by whether the device is a GPU."""
MOST_SCORES = {True: 1 << 26, False: 1 << 21}
"""The most attention scores at a time. On a CPU they then stay in its cache."""
PADDING_ALLOWED = 1.2
CALL_OVERHEAD = {True: 1 << 22, False: 1 << 16}
"""The fixed cost of one more stack, as a number of attention scores."""


class _Tile(NamedTuple):
    """A number of consecutive queries, which are the last nodes of `keys`."""

    queries: int
    keys: Ints


class _Stack(NamedTuple):
    """Tiles of similar size, padded to one shape. Padding queries are node T, which is zeros."""

    queries_BQ: Tensor
    keys_BK: Tensor
    bias_B1Q1K: Tensor
    """The mask: 0 where a query sees a key, and −∞ elsewhere."""


class TiledAttention:
    """Tree attention for one forward pass. Layers of the same kind share their tiles."""

    def __init__(self, tree: PrefixTree, hardware: Hardware) -> None:
        self.tree, self.hardware = tree, hardware
        self.plans: dict[tuple[int | None, int], list[_Stack]] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output of every node."""
        kind = layer.window, query.shape[1]
        if kind not in self.plans:
            self.plans[kind] = list(self._stacks(*kind, query.dtype))
        return _Attention.apply(query, key, value, layer, self.plans[kind])

    def _stacks(self, window: int | None, heads: int, dtype: torch.dtype) -> Iterator[_Stack]:
        gpu, device = self.hardware.cuda, self.hardware.device
        every_tile = _tiles(self.tree, window, TILE_QUERIES[gpu])
        limits = MOST_SCORES[gpu] // heads, CALL_OVERHEAD[gpu] // heads
        for tiles in _group_by_size(list(every_tile), *limits):
            width = max(tile.queries for tile in tiles)
            length = max(len(tile.keys) for tile in tiles)
            ends_B1 = np.array([[len(tile.keys)] for tile in tiles])
            steps_BQ = ends_B1 - [[tile.queries] for tile in tiles] + np.arange(width)
            positions_BQ = np.minimum(steps_BQ, ends_B1 - 1)
            # Padding repeats a tile's last key, and the mask hides the repeats.
            keys_BK = np.stack([t.keys.take(np.arange(length), mode="clip") for t in tiles])
            nodes_BQ = np.take_along_axis(keys_BK, positions_BQ, axis=1)
            parts = np.where(steps_BQ < ends_B1, nodes_BQ, self.tree.size), keys_BK, positions_BQ
            queries, keys, positions = (torch.as_tensor(part, device=device) for part in parts)
            distance_BQK = positions[:, :, None] - torch.arange(length, device=device)
            seen_BQK = (distance_BQK >= 0) & (distance_BQK < (window or length))
            bias_BQK = torch.where(seen_BQK, 0.0, -torch.inf).to(dtype)
            yield _Stack(queries, keys, bias_BQK[:, None, :, None])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, layer: Layer, stacks: list[_Stack]
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.layer, ctx.stacks = layer, stacks
        query = _with_zero_row(query * layer.scale, key)
        output = torch.empty_like(query)
        for stack in stacks:
            queries = _gather(query, stack.queries_BQ)
            keys, values = _gather(key, stack.keys_BK), _gather(value, stack.keys_BK)
            weights = _weights(soft_cap(queries @ keys.mT, layer.softcap), stack)
            output[stack.queries_BQ] = _by_node(weights @ values, stack.queries_BQ, query)
        return output[:-1].flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), layer = ctx.saved_tensors, ctx.layer
        query, grad = _with_zero_row(query * layer.scale, key), _with_zero_row(gradients[0], key)
        query_grad = torch.empty_like(query)
        exact = torch.promote_types(key.dtype, torch.float32)
        key_grad, value_grad = (torch.zeros_like(x, dtype=exact) for x in (key, value))
        for stack in ctx.stacks:
            queries, grads = _gather(query, stack.queries_BQ), _gather(grad, stack.queries_BQ)
            keys, values = _gather(key, stack.keys_BK), _gather(value, stack.keys_BK)
            scores = soft_cap(queries @ keys.mT, layer.softcap)
            slope = 1 - (scores / layer.softcap) ** 2 if layer.softcap else None
            weights = _weights(scores, stack)
            scores_grad = torch._softmax_backward_data(grads @ values.mT, weights, -1, key.dtype)
            if slope is not None:
                scores_grad *= slope
            query_grad[stack.queries_BQ] = _by_node(scores_grad @ keys, stack.queries_BQ, query)
            for total, part in (
                (key_grad, scores_grad.mT @ queries),
                (value_grad, weights.mT @ grads),
            ):
                by_node = _by_node(part, stack.keys_BK, key).contiguous().to(exact)
                total.index_add_(0, stack.keys_BK.flatten(), by_node.flatten(0, 1))
        return query_grad[:-1].flatten(1, 2) * layer.scale, key_grad, value_grad, None, None


def _with_zero_row(x_THD: Tensor, key_TGD: Tensor) -> Tensor:
    """Return (T + 1, G, R, D), where the last row is for the padding queries."""
    return torch.nn.functional.pad(x_THD, (0, 0, 0, 0, 0, 1)).unflatten(1, (key_TGD.shape[1], -1))


def _gather(x_TG: Tensor, nodes_BN: Tensor) -> Tensor:
    """Return the nodes' vectors as (B, G, N · R, D), where R is 1 for keys and values."""
    rows = x_TG.index_select(0, nodes_BN.flatten()).unflatten(0, nodes_BN.shape)
    return rows.transpose(1, 2).contiguous().flatten(2, -2)


def _by_node(x_BG: Tensor, nodes_BN: Tensor, like_TG: Tensor) -> Tensor:
    """Undo the layout of `_gather`: return a row like those of `like_TG` for each node."""
    return x_BG.view(*x_BG.shape[:2], nodes_BN.shape[1], *like_TG.shape[2:]).transpose(1, 2)


def _weights(scores: Tensor, stack: _Stack) -> Tensor:
    """Mask (B, G, Q · R, K) scores in place, and return their softmax."""
    scores.unflatten(2, (stack.queries_BQ.shape[1], -1)).add_(stack.bias_B1Q1K)
    return scores.softmax(-1, dtype=scores.dtype)


def _tiles(tree: PrefixTree, window: int | None, most_queries: int) -> Iterator[_Tile]:
    """Cut long runs into tiles, so that most of what the causal mask hides is never computed."""
    for path, run in zip(tree.paths, tree.runs, strict=True):
        count = -(-len(run) // most_queries)
        edges = np.linspace(len(path) - len(run), len(path), count + 1).round().astype(int)
        for start, end in pairwise(edges.tolist()):
            first_key = max(0, start - window + 1) if window else 0
            yield _Tile(end - start, path[first_key:end])


def _group_by_size(tiles: list[_Tile], most_pairs: int, overhead: int) -> Iterator[list[_Tile]]:
    """Group tiles into stacks, and start a new stack where padding would cost too much."""
    stack: list[_Tile] = []
    needed = width = 0
    for tile in sorted(tiles, key=lambda tile: (len(tile.keys), tile.queries)):
        pairs = tile.queries * len(tile.keys)
        padded = (len(stack) + 1) * max(width, tile.queries) * len(tile.keys)
        if stack and padded > min(PADDING_ALLOWED * (needed + pairs) + overhead, most_pairs):
            yield stack
            stack, needed, width = [], 0, 0
        stack.append(tile)
        needed, width = needed + pairs, max(width, tile.queries)
    yield stack
