"""Splitting sequences into forward passes: prefix trees on the fast path, else padded batches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from outrider.models.attention import hidden_states
from outrider.models.policy import Policy
from outrider.models.prefix_tree import PrefixTree, pack
from outrider.models.tree_mixer import TreeMixer
from outrider.types import Ints

ForwardPass = tuple[list[int], Sequence[Ints], int, Callable[[Policy], Tensor]]
"""The indices of a pass's inputs, the output rows of each, its token count, and its function.

The function returns one row per token: hidden states on the fast path, and logits otherwise.
"""


def forward_passes(inputs: list[Ints], budget: int, fast: bool) -> Iterator[ForwardPass]:
    """Split `inputs` into passes of about `budget` tokens each."""
    return (_packed if fast else _padded)(inputs, budget)


def _packed(inputs: list[Ints], budget: int) -> Iterator[ForwardPass]:
    for tree in pack(inputs, budget):
        yield tree.members, tree.paths, tree.size, partial(_tree_states, tree)


def _tree_states(tree: PrefixTree, policy: Policy) -> Tensor:
    hardware = policy.hardware
    inputs = torch.as_tensor(np.stack([tree.tokens, tree.positions]), device=hardware.device)
    with hardware.autocast():
        return hidden_states(policy.model, inputs[0], inputs[1], TreeMixer(tree, hardware))


def _padded(inputs: list[Ints], budget: int) -> Iterator[ForwardPass]:
    longest_first = sorted(range(len(inputs)), key=lambda i: -len(inputs[i]))
    while longest_first:
        width = len(inputs[longest_first[0]])
        count = max(1, budget // width)
        members, longest_first = longest_first[:count], longest_first[count:]
        paths = [row * width + np.arange(len(inputs[m])) for row, m in enumerate(members)]
        # A causal model never attends to later tokens, so right padding needs no mask.
        tokens = np.stack([np.pad(inputs[m], (0, width - len(inputs[m]))) for m in members])
        yield members, paths, tokens.size, partial(_padded_logits, tokens)


def _padded_logits(tokens_BT: Ints, policy: Policy) -> Tensor:
    ids = torch.as_tensor(tokens_BT, dtype=torch.long, device=policy.hardware.device)
    with policy.hardware.autocast():
        output = policy.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return output.logits.flatten(0, 1)
