"""Attention over a prefix tree: each sequence's new nodes attend to that sequence's path.

The cost is the sum over sequences of new tokens × length, so it is linear in the group size.
Shapes: B tiles, Q queries and K keys in a tile, R query heads per key-value head.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig

from outrider.models.attention import Attend, Layer, soft_cap
from outrider.models.hardware import Hardware
from outrider.models.prefix_tree import PrefixTree
from outrider.types import Ints

LEAST_TILE_QUERIES = 96
MOST_TILES = 6
"""The most tiles per run. Each tile keeps its own copy of its keys for the backward pass."""
PADDING_ALLOWED = 1.25
CALL_OVERHEAD = 4096
"""The fixed cost of one more attention call, in query-key pairs."""


def attend_over(tree: PrefixTree, config: PreTrainedConfig, hardware: Hardware) -> Attend:
    """Return the `attend` function for a tree: FlashAttention where it can run, else tiles."""
    flash = (
        hardware.cuda
        and hardware.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(hardware.device) >= (8, 0)
        and not getattr(config, "attn_logit_softcapping", None)
    )
    return (VarlenAttention if flash else TiledAttention)(tree, hardware.device)


class VarlenAttention:
    """Tree attention as one variable-length FlashAttention call.

    Each member's run is the queries, and its path is the keys. With fewer queries than keys,
    FlashAttention aligns the causal mask at the end, which is where the run lies in the path.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        paths = [path for path, run in zip(tree.paths, tree.runs, strict=True) if len(run)]
        query_lengths = [len(run) for run in tree.runs if len(run)]
        lengths = query_lengths, [len(path) for path in paths]
        self.keys = torch.from_numpy(np.concatenate(paths)).to(device)
        self.starts = [torch.tensor([0, *n], device=device).cumsum(0).int() for n in lengths]
        self.longest = [max(n) for n in lengths]

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output of every node, in the shapes of `Attend`."""
        repeats = query.shape[1] // key.shape[1]
        key, value = (x[self.keys].repeat_interleave(repeats, dim=1) for x in (key, value))
        window = (layer.window - 1 if layer.window else -1, 0)
        (query_starts, key_starts), (max_queries, max_keys) = self.starts, self.longest
        return varlen_attn(  # type: ignore[return-value]
            query.contiguous(), key, value, query_starts, key_starts, max_queries, max_keys,
            scale=layer.scale, window_size=window,
        )  # fmt: skip


class _Tile(NamedTuple):
    """A number of consecutive queries, which are the last nodes of `keys`."""

    queries: int
    keys: Ints


class _Stack(NamedTuple):
    """Tiles of similar size, padded to one shape."""

    queries_BQ: Tensor
    keys_BK: Tensor
    bias_B1QK: Tensor


class TiledAttention:
    """Tree attention for any device and dtype, as a few batched calls on padded tiles."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree, self.device = tree, device
        self.plans: dict[int | None, tuple[list[_Stack], Tensor]] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output of every node, in the shapes of `Attend`."""
        if layer.window not in self.plans:
            self.plans[layer.window] = self._plan(layer.window, query.dtype)
        stacks, order = self.plans[layer.window]
        # One gather for all stacks, since each gather's backward pass fills a whole gradient.
        queries = _gather(query, [stack.queries_BQ for stack in stacks])
        keys, values = (_gather(x, [stack.keys_BK for stack in stacks]) for x in (key, value))
        outputs = [
            _attend(layer, q, k, v, stack.bias_B1QK).transpose(1, 2).flatten(0, 1)
            for q, k, v, stack in zip(queries, keys, values, stacks, strict=True)
        ]
        return torch.cat(outputs).index_select(0, order)

    def _plan(self, window: int | None, dtype: torch.dtype) -> tuple[list[_Stack], Tensor]:
        """Return the stacks, and the index of each node in their concatenated outputs."""
        stacks, order, offset = [], np.empty(self.tree.size, dtype=np.int64), 0
        for tiles in _group_by_size(list(_tiles(self.tree, window))):
            width = max(tile.queries for tile in tiles)
            length = max(len(tile.keys) for tile in tiles)
            # Padding repeats a tile's last query and key, and the mask hides the repeated keys.
            ends_B1 = np.array([[len(tile.keys)] for tile in tiles])
            starts_B1 = ends_B1 - [[tile.queries] for tile in tiles]
            positions_BQ = np.minimum(starts_B1 + np.arange(width), ends_B1 - 1)
            keys_BK = np.stack([t.keys.take(np.arange(length), mode="clip") for t in tiles])
            distance_BQK = positions_BQ[:, :, None] - np.arange(length)
            hidden = (distance_BQK < 0) | (distance_BQK >= (window or length))
            bias = torch.zeros(hidden.shape, dtype=dtype)
            bias.masked_fill_(torch.from_numpy(hidden), -torch.inf)
            parts = np.take_along_axis(keys_BK, positions_BQ, axis=1), keys_BK, bias[:, None]
            stacks.append(_Stack(*(torch.as_tensor(part, device=self.device) for part in parts)))
            for tile in tiles:
                order[tile.keys[-tile.queries :]] = offset + np.arange(tile.queries)
                offset += width
        return stacks, torch.from_numpy(order).to(self.device)


def _tiles(tree: PrefixTree, window: int | None) -> Iterator[_Tile]:
    """Cut long runs into tiles, so that most of what the causal mask hides is never computed."""
    for path, run in zip(tree.paths, tree.runs, strict=True):
        size = max(LEAST_TILE_QUERIES, -(-len(run) // MOST_TILES))
        for start in range(len(path) - len(run), len(path), size):
            end = min(start + size, len(path))
            first_key = max(0, start - window + 1) if window else 0
            yield _Tile(end - start, path[first_key:end])


def _group_by_size(tiles: list[_Tile]) -> Iterator[list[_Tile]]:
    """Group tiles into stacks, and start a new stack where padding would cost too much."""
    stack: list[_Tile] = []
    needed = length = 0
    for tile in sorted(tiles, key=lambda tile: (tile.queries, len(tile.keys))):
        pairs = tile.queries * len(tile.keys)
        padded = (len(stack) + 1) * tile.queries * max(length, len(tile.keys))
        if padded > PADDING_ALLOWED * (needed + pairs) + CALL_OVERHEAD:
            yield stack
            stack, needed, length = [], 0, 0
        stack.append(tile)
        needed, length = needed + pairs, max(length, len(tile.keys))
    yield stack


def _gather(x_THD: Tensor, indices: list[Tensor]) -> list[Tensor]:
    """For each index of shape (B, N), return the tokens that it names as (B, H, N, D)."""
    gathered = x_THD.index_select(0, torch.cat([index.flatten() for index in indices]))
    parts = gathered.split([index.numel() for index in indices])
    pairs = zip(parts, indices, strict=True)
    return [part.unflatten(0, index.shape).transpose(1, 2) for part, index in pairs]


def _attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    # The fused kernel has no soft cap, and its bf16 backward pass is slow on the CPU.
    if not layer.softcap and not (query.is_cpu and query.dtype == torch.bfloat16):
        return scaled_dot_product_attention(
            query, key, value, bias, scale=layer.scale, enable_gqa=True
        )
    tiles, heads, queries, size = query.shape
    scores = (query * layer.scale).reshape(tiles, key.shape[1], -1, size) @ key.mT
    scores_BHQK = soft_cap(scores, layer.softcap).view(tiles, heads, queries, -1) + bias
    return (scores_BHQK.softmax(-1).to(value.dtype).view_as(scores) @ value).view(query.shape)
