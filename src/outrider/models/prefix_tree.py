"""Packing: sequences that begin alike share those tokens, and nothing is padded.

One rule covers a system prompt common to all problems, a prompt common to a group, and rollouts
that start with the same words.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from outrider.types import Ints


@dataclass
class PrefixTree:
    """A node is a token in a context. Each sequence adds a run of nodes, which ends its path."""

    members: list[int] = field(default_factory=list)
    """Which of the packed sequences this tree holds."""
    paths: list[Ints] = field(default_factory=list)
    """For each member, the node of each of its tokens."""
    runs: list[Ints] = field(default_factory=list)
    """For each member, the tokens that no earlier member had."""
    size: int = 0

    def add(self, member: int, sequence: Ints, shared: int) -> None:
        run = sequence[shared:]
        nodes = np.arange(self.size, self.size + len(run))
        self.paths.append(np.concatenate([self.paths[-1][:shared], nodes]) if shared else nodes)
        self.members.append(member)
        self.runs.append(run)
        self.size += len(run)

    @property
    def tokens(self) -> Ints:
        return np.concatenate(self.runs, dtype=np.int64)

    @property
    def positions(self) -> Ints:
        pairs = zip(self.paths, self.runs, strict=True)
        return np.concatenate([np.arange(len(path) - len(run), len(path)) for path, run in pairs])


def pack(sequences: Sequence[Ints], budget: int) -> Iterator[PrefixTree]:
    """Trees of at most `budget` nodes, except where a single sequence needs more."""
    # In sorted order, a sequence's longest shared prefix is with the one before it.
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes())
    tree = PrefixTree()
    for member in order:
        sequence = sequences[member]
        shared = _shared_length(sequences[tree.members[-1]], sequence) if tree.members else 0
        added = len(sequence) - shared
        if tree.size and added and tree.size + added > budget:
            yield tree
            tree, shared = PrefixTree(), 0
        tree.add(member, sequence, shared)
    if tree.members:
        yield tree


def _shared_length(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
