"""A hybrid's convolution and recurrent state over a prefix tree.

The tree is cut into segments that do not branch. Each starts from the state in which its parent
ended, so a shared prefix is run once. Shapes: T nodes, B segments in a batch, N nodes in a segment.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from outrider.models.attention import DeltaRule
from outrider.models.linear_attention import convolved
from outrider.models.prefix_tree import NO_NODE, PrefixTree, Segment
from outrider.types import Ints

PADDING_ALLOWED, CALL_OVERHEAD = 1.25, 8
"""A batch's longest segment is at most this factor, plus this many nodes, above its shortest."""
MOST_SEGMENTS = 32
"""The most segments in a batch. Each has states that are far larger than a token's activations."""


class _Batch(NamedTuple):
    """Segments of one depth and of similar length, which take one call of the rule."""

    segments: list[Segment]
    nodes_BN: Tensor


class TreeRecurrence:
    """Computes the two operations of a hybrid's layer for every node of a tree.

    A node index of −1 stands for no node. It reads a row of zeros that is appended to the inputs,
    and such a token leaves the recurrent state as it is.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree, self.device = tree, device
        self._windows: dict[int, Tensor] = {}

    def convolve(self, x_TC: Tensor, weight_CK: Tensor) -> Tensor:
        """Return the causal depthwise convolution of each node with the nodes before it."""
        size = weight_CK.shape[1]
        if size not in self._windows:
            self._windows[size] = self._last_nodes(np.arange(self.tree.size), size)
        return checkpoint(_convolve, x_TC, self._windows[size], weight_CK, use_reentrant=False)

    def last_inputs(self, x_TC: Tensor, count: int) -> Tensor:
        """Return the last `count` inputs of each member, as (members, count, C)."""
        return _rows(x_TC, [self._last_nodes(self._last_node_of_members, count)])[0]

    def delta_rule(self, rule: DeltaRule, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the rule's output for every node, and the state at the end of each member."""
        batches, order = self._plan
        gathered = [_rows(x, [batch.nodes_BN for batch in batches]) for x in inputs]
        _, key_THD, value_THD, *_ = inputs
        shape = value_THD.shape[1], key_THD.shape[2], value_THD.shape[2]
        states = {NO_NODE: value_THD.new_zeros(shape, dtype=torch.float32)}
        outputs = []
        for batch, *parts in zip(batches, *gathered, strict=True):
            # The rule keeps a dozen fp32 tensors per token, so it runs again in the backward pass.
            before = [states[segment.parent] for segment in batch.segments]
            output, after = checkpoint(_run, rule, parts, before, use_reentrant=False)
            states.update(zip((s.end - 1 for s in batch.segments), after.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        last_states = [states[node] for node in self._last_node_of_members.tolist()]
        return torch.cat(outputs).index_select(0, order), last_states

    @cached_property
    def _last_node_of_members(self) -> Ints:
        return np.array([path[-1] if len(path) else NO_NODE for path in self.tree.paths])

    def _last_nodes(self, nodes: Ints, count: int) -> Tensor:
        """Return each of `nodes` with the nodes before it, as (nodes, count), oldest first."""
        parents, columns = np.append(self.tree.parents, NO_NODE), [nodes]
        while len(columns) < count:
            columns.insert(0, parents[columns[0]])
        return torch.as_tensor(np.stack(columns, axis=1), device=self.device)

    @cached_property
    def _plan(self) -> tuple[list[_Batch], Tensor]:
        """The batches, parents first, and the index of each node in their concatenated outputs."""
        batches, order, offset = [], np.empty(self.tree.size, np.int64), 0
        for segments in _group_by_length(self.tree.segments()):
            nodes_BN = np.full((len(segments), segments[-1].length), NO_NODE)
            for row, segment in zip(nodes_BN, segments, strict=True):
                row[: segment.length] = np.arange(segment.start, segment.end)
                order[segment.start : segment.end] = offset + np.arange(segment.length)
                offset += len(row)
            batches.append(_Batch(segments, torch.as_tensor(nodes_BN, device=self.device)))
        return batches, torch.as_tensor(order, device=self.device)


def _group_by_length(segments: list[Segment]) -> Iterator[list[Segment]]:
    ordered = sorted(segments, key=lambda segment: (segment.depth, segment.length))
    for _, level in groupby(ordered, key=lambda segment: segment.depth):
        first, *others = level
        batch = [first]
        for segment in others:
            too_long = segment.length > PADDING_ALLOWED * batch[0].length + CALL_OVERHEAD
            if too_long or len(batch) == MOST_SEGMENTS:
                yield batch
                batch = []
            batch.append(segment)
        yield batch


def _rows(x: Tensor, indices: list[Tensor]) -> list[Tensor]:
    """For each index, return the rows of `x` that it names, and zeros where it is −1."""
    # One gather for all, since each gather's backward pass fills a whole gradient.
    padded = nn.functional.pad(x, (0, 0) * (x.ndim - 1) + (1, 0))
    rows = padded.index_select(0, torch.cat([index.flatten() for index in indices]) + 1)
    parts = rows.split([index.numel() for index in indices])
    return [part.unflatten(0, index.shape) for part, index in zip(parts, indices, strict=True)]


def _convolve(x_TC: Tensor, windows_TK: Tensor, weight_CK: Tensor) -> Tensor:
    return convolved(_rows(x_TC, [windows_TK])[0], weight_CK)


def _run(rule: DeltaRule, inputs: list[Tensor], states: list[Tensor]) -> tuple[Tensor, Tensor]:
    output, after = rule.chunked(inputs, torch.stack(states))
    return output, after.float()
