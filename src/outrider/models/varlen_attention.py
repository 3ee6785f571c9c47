"""Attention over a prefix tree on CUDA, with variable-length FlashAttention."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from outrider.models.attention import Layer
from outrider.models.prefix_tree import PrefixTree
from outrider.types import Ints

KEYS_PER_NODE = 4
"""A call gathers at most this many keys for each node of the tree, and so bounds the memory."""
GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
"""PyTorch 2.11 accepts grouped queries without being asked, and has no such argument."""


def suits_flash(layer: Layer, query: Tensor) -> bool:
    """Return whether FlashAttention can compute this layer."""
    size = query.shape[-1]
    return query.dtype == torch.bfloat16 and not layer.softcap and size % 8 == 0 and size <= 256


class _Call(NamedTuple):
    """Consecutive members of a tree, in the form that FlashAttention takes."""

    queries: int
    keys: Tensor
    query_starts: Tensor
    key_starts: Tensor
    max_queries: int
    max_keys: int


class VarlenAttention:
    """Tree attention in which each member's run is the queries, and its path is the keys.

    With fewer queries than keys, FlashAttention aligns the causal mask at the end, which is where
    the run lies in the path. The paths repeat their shared prefixes, so their keys are not kept for
    the backward pass, which gathers them again.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree, self.device = tree, device

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output of every node."""
        parts = query.split([call.queries for call in self._calls])
        outputs = [
            checkpoint(_attend, layer, call, part, key, value, use_reentrant=False)
            for call, part in zip(self._calls, parts, strict=True)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @cached_property
    def _calls(self) -> list[_Call]:
        calls = []
        for members in _batches(self.tree):
            paths, runs = zip(*members, strict=True)
            lengths = runs, [len(path) for path in paths]
            keys = torch.as_tensor(np.concatenate(paths), device=self.device)
            queries_at, keys_at = (
                torch.as_tensor(np.cumsum([0, *n], dtype=np.int32), device=self.device)
                for n in lengths
            )
            calls.append(_Call(sum(runs), keys, queries_at, keys_at, max(runs), max(lengths[1])))
        return calls


def _batches(tree: PrefixTree) -> Iterator[list[tuple[Ints, int]]]:
    """Yield the members of each call, as their paths and the lengths of their runs."""
    members: list[tuple[Ints, int]] = []
    keys = 0
    for path, run in zip(tree.paths, tree.runs, strict=True):
        if not len(run):
            continue
        if keys + len(path) > KEYS_PER_NODE * tree.size:
            yield members
            members, keys = [], 0
        members.append((path, len(run)))
        keys += len(path)
    yield members


def _attend(layer: Layer, call: _Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return varlen_attn(  # type: ignore[return-value]
        query, key[call.keys], value[call.keys], call.query_starts, call.key_starts,
        call.max_queries, call.max_keys, scale=layer.scale,
        window_size=(layer.window - 1 if layer.window else -1, 0), **GROUPED_QUERIES,
    )  # fmt: skip
