"""Packing sequences into prefix trees: common prefixes are stored once, and nothing is padded.

One rule covers a system prompt common to all problems, a prompt common to a group, and rollouts
that start with the same words.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outrider.types import Ints

NO_NODE = -1


class Segment(NamedTuple):
    """The nodes from `start` up to `end`, which follow each other without a branch."""

    start: int
    end: int
    parent: int
    """The node before `start`, or NO_NODE."""
    depth: int
    """The number of segments before it on its path."""

    @property
    def length(self) -> int:
        """The number of nodes."""
        return self.end - self.start


@dataclass
class PrefixTree:
    """Sequences packed into one row of nodes. A node is a token together with its prefix.

    A member's path is the list of its nodes. It starts with nodes that it shares with the member
    before it, and ends with a run of new ones.
    """

    members: list[int] = field(default_factory=list)
    """Which of the packed sequences this tree holds."""
    paths: list[Ints] = field(default_factory=list)
    """For each member, the node of each of its tokens."""
    runs: list[Ints] = field(default_factory=list)
    """For each member, the tokens that no earlier member had."""
    size: int = 0

    def add(self, member: int, sequence: Ints, shared: int) -> None:
        """Add a sequence whose first `shared` tokens are those of the last one added."""
        run = sequence[shared:]
        nodes = np.arange(self.size, self.size + len(run))
        self.paths.append(np.concatenate([self.paths[-1][:shared], nodes]) if shared else nodes)
        self.members.append(member)
        self.runs.append(run)
        self.size += len(run)

    @property
    def tokens(self) -> Ints:
        """The token id of each node."""
        return np.concatenate(self.runs, dtype=np.int64)

    @property
    def positions(self) -> Ints:
        """The position of each node in its sequences."""
        pairs = zip(self.paths, self.runs, strict=True)
        return np.concatenate([np.arange(len(path) - len(run), len(path)) for path, run in pairs])

    @property
    def parents(self) -> Ints:
        """The node before each node in its sequences, or NO_NODE."""
        parents = np.arange(self.size) - 1
        for path, run in zip(self.paths, self.runs, strict=True):
            if len(run):
                parents[path[-len(run)]] = path[-len(run) - 1] if len(run) < len(path) else NO_NODE
        return parents

    def segments(self) -> list[Segment]:
        """Cut the tree wherever it branches or a member ends."""
        parents = self.parents
        branches = parents[parents != np.arange(self.size) - 1]
        last_nodes = {*branches.tolist(), *(int(path[-1]) for path in self.paths if len(path))}
        segments, depths = [], {NO_NODE: 0}
        for start, end in pairwise(sorted(node + 1 for node in last_nodes | {NO_NODE})):
            parent = int(parents[start])
            segments.append(Segment(start, end, parent, depths[parent]))
            depths[end - 1] = depths[parent] + 1
        return segments


def pack(sequences: Sequence[Ints], budget: int) -> Iterator[PrefixTree]:
    """Pack sequences into trees of at most `budget` nodes.

    A tree is larger only where one sequence, or twice a shared prefix, exceeds the budget.
    """
    # In sorted order, a sequence's longest shared prefix is with the one before it.
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes())
    lengths = [len(sequences[member]) for member in order]
    shared = [0, *(_shared_length(sequences[a], sequences[b]) for a, b in pairwise(order))]
    start = 0
    while start < len(order):
        tree, end = PrefixTree(), _cut(lengths, shared, start, budget)
        for i in range(start, end):
            tree.add(order[i], sequences[order[i]], shared[i] if i > start else 0)
        yield tree
        start = end


def _cut(lengths: list[int], shared: list[int], start: int, budget: int) -> int:
    """Return where a tree ends: at a short shared prefix, since the next tree must repeat it."""
    size, best = lengths[start], None
    for i in range(start + 1, len(lengths)):
        added = lengths[i] - shared[i]
        # Waiting for twice the prefix keeps a long prompt from being run once per rollout.
        full = added > 0 and size + added > max(budget, 2 * shared[i])
        if (full or 2 * size >= budget) and (best is None or shared[i] <= shared[best]):
            best = i
        if full:
            return best or i
        size += added
    return len(lengths)


def _shared_length(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
