import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from outrider.models import varlen_attention
from outrider.models.attention import Layer
from outrider.models.hardware import Hardware
from outrider.models.prefix_tree import pack
from outrider.models.tree_attention import TiledAttention
from outrider.models.varlen_attention import VarlenAttention

CPU = torch.device("cpu")


def random_sequences(seed):
    rng = np.random.default_rng(seed)
    return [rng.choice([1, 256, 70000], rng.integers(1, 9)) for _ in range(rng.integers(1, 30))]


def group(prompt_token, prompt_length, rollouts, length):
    return [np.array([prompt_token] * prompt_length + [i] * length) for i in range(rollouts)]


@pytest.mark.parametrize("seed", range(20))
def test_trees_hold_each_sequence_once_and_each_prefix_once(seed):
    sequences, members = random_sequences(seed), []
    for tree in pack(sequences, budget=16):
        held = [tuple(sequences[member]) for member in tree.members]
        assert tree.size == len({s[: i + 1] for s in held for i in range(len(s))}) <= 16
        for sequence, path in zip(held, tree.paths, strict=True):
            assert tuple(tree.tokens[path]) == sequence
            assert tree.positions[path].tolist() == list(range(len(sequence)))
        members += tree.members
    assert sorted(members) == list(range(len(sequences)))


def test_cuts_fall_between_groups_where_they_can():
    sequences = [s for token in (90, 91, 92) for s in group(token, 20, rollouts=4, length=10)]
    assert [tree.size for tree in pack(sequences, budget=100)] == [60, 60, 60]


def test_a_prompt_beyond_the_budget_is_still_shared():
    assert [tree.size for tree in pack(group(99, 600, 8, 32), budget=500)] == [600 + 8 * 32]


def test_attention_grows_linearly_with_the_group():
    def pairs(rollouts):
        (tree,) = pack(group(999, 50, rollouts, 100), budget=10**6)
        stacks = TiledAttention(tree, Hardware(CPU, torch.float32))._stacks(None, 1, torch.float32)
        return sum(stack.bias_B1Q1K.numel() for stack in stacks)

    assert pairs(80) <= 10 * pairs(8)


def flash_semantics(
    query, key, value, query_starts, key_starts, *longest, scale, window_size, enable_gqa=True
):
    """What FlashAttention 2.1 and later document, which runs on CUDA only."""
    sizes = query_starts.diff().tolist(), key_starts.diff().tolist()
    assert longest == tuple(map(max, sizes))
    outputs = []
    parts = query.split(sizes[0]), key.split(sizes[1]), value.split(sizes[1])
    for q, k, v in zip(*parts, strict=True):
        mask = causal_lower_right(len(q), len(k))._materialize()
        if window_size[0] >= 0:
            mask = mask.triu(len(k) - len(q) - window_size[0])
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        outputs.append(
            scaled_dot_product_attention(
                *heads_first, mask, scale=scale, enable_gqa=enable_gqa
            ).transpose(0, 1)
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 3])
def test_the_varlen_call_describes_the_same_attention(window, monkeypatch):
    monkeypatch.setattr(varlen_attention, "varlen_attn", flash_semantics)
    monkeypatch.setattr(varlen_attention, "KEYS_PER_NODE", 1)
    (tree,) = pack(random_sequences(0), budget=1000)
    inputs = Layer(0.4, window, None), *(torch.randn(tree.size, h, 8) for h in (4, 2, 2))
    expected = TiledAttention(tree, Hardware(CPU, torch.float32))(*inputs)
    torch.testing.assert_close(VarlenAttention(tree, CPU)(*inputs), expected)
