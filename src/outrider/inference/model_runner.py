"""The sampler's work on the device: the KV cache, and the forward passes that fill it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from outrider.inference.cuda_graphs import CudaGraphRunner
from outrider.inference.sparse_attention import SparseAttention
from outrider.models.attention import Layer, hidden_states, logit_cap, soft_cap
from outrider.models.memory import key_value_shape
from outrider.models.policy import Policy
from outrider.models.prefix_tree import PrefixTree
from outrider.models.tree_attention import attend_over
from outrider.types import Ints


class ModelRunner:
    """Runs prefill and decoding passes, and owns the KV cache that they read and write.

    `table[batch_slot, position]` is the cache slot of a sequence's token, like vLLM's block table
    with one-token blocks. Each layer's keys and values have the shape (cache slots, key-value
    heads, head size). With `static`, decoding uses CUDA graphs and the Triton kernel.
    """

    def __init__(self, policy: Policy, cache_slots: int, batch_slots: int, static: bool) -> None:
        self.model, self.hardware = policy.for_sampling(), policy.hardware
        self.device = self.hardware.device
        layers, heads, size = key_value_shape(self.model.config)
        # The CPU's sparse products exist in fp32 only.
        self.dtype = self.hardware.dtype if static else torch.float32
        empty = torch.empty(0, heads, size, dtype=self.dtype, device=self.device)
        self.keys, self.values = [empty] * layers, [empty] * layers
        self.max_cache_slots = cache_slots + 1
        if static:
            self._reserve(cache_slots)
        self.table = torch.zeros(batch_slots + 1, 1, dtype=torch.int32, device=self.device)
        self.graphs = CudaGraphRunner(self.device, spare_batch_slot=batch_slots) if static else None
        self.attention: Callable[..., Callable[..., Tensor]] = SparseAttention
        if static:
            from outrider.inference.triton_attention import TritonAttention

            self.attention = TritonAttention

    def grow_table(self, length: int) -> None:
        """Make sure that the table has room for sequences of `length` tokens."""
        if length > self.table.shape[1]:
            missing = 2 * length - self.table.shape[1]
            self.table = torch.nn.functional.pad(self.table, (0, missing))
            if self.graphs:
                self.graphs.reset()

    def write_table(self, batch_slots: Ints, positions: Ints, cache_slots: Ints) -> None:
        """Record the cache slot of one token for each sequence."""
        entries = torch.as_tensor(
            np.stack([batch_slots, positions, cache_slots]), device=self.device
        )
        self.table[entries[0], entries[1]] = entries[2].int()

    def write_prefix(self, batch_slots: Ints, cache_slots: Ints) -> None:
        """Record the same cache slots as the first tokens of each sequence."""
        entries = torch.as_tensor(cache_slots, dtype=torch.int32, device=self.device)
        self.table[torch.as_tensor(batch_slots, device=self.device), : len(cache_slots)] = entries

    def read_table(self, batch_slots: Ints, length: int) -> Ints:
        """Return the cache slots of the first `length` positions, as (sequences, length)."""
        return self.table[torch.as_tensor(batch_slots, device=self.device), :length].cpu().numpy()

    @torch.no_grad()
    def prefill(self, tree: PrefixTree, cache_slots: Ints) -> None:
        """Run the model over `tree`, and store each node's keys and values in its cache slot."""
        self._reserve(int(cache_slots.max()))
        inputs = np.stack([tree.tokens, tree.positions, cache_slots])
        tokens_T, positions_T, cache_slots_T = torch.as_tensor(inputs, device=self.device)
        over_tree = attend_over(tree, self.model.config, self.hardware)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._store(layer, cache_slots_T, key, value)
            return over_tree(layer, query, key, value)

        with self.hardware.autocast():
            hidden_states(self.model, tokens_T, positions_T, attend)

    @torch.no_grad()
    def step(self, tokens: Ints, positions: Ints, batch_slots: Ints, cache_slots: Ints) -> Tensor:
        """Run one new token per sequence, cache it, and return (sequences, vocabulary) logits."""
        self._reserve(int(cache_slots.max()))
        inputs_4B = torch.from_numpy(
            np.stack([tokens, positions, batch_slots, cache_slots], dtype=np.int64)
        )
        if self.graphs:
            return self.graphs.run(self._forward, inputs_4B)
        return self._forward(inputs_4B)

    def _forward(self, inputs_4B: Tensor) -> Tensor:
        tokens_B, positions_B, batch_slots_B, cache_slots_B = inputs_4B
        over_cache = self.attention(self.table, batch_slots_B, positions_B)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._store(layer, cache_slots_B, key, value)
            return over_cache(layer, query, self.keys[layer.number], self.values[layer.number])

        with self.hardware.autocast():
            logits_BV = self.model.lm_head(hidden_states(self.model, tokens_B, positions_B, attend))
        return soft_cap(logits_BV.float(), logit_cap(self.model))

    def _reserve(self, slot: int) -> None:
        """Grow the cache to include `slot`. CUDA graphs forbid moving it, so they reserve all."""
        if slot < len(self.keys[0]):
            return
        count = min(slot * 3 // 2 + 1024, self.max_cache_slots)
        for tensors in self.keys, self.values:
            for layer, old in enumerate(tensors):
                tensors[layer] = old.new_empty(count, *old.shape[1:])
                tensors[layer][: len(old)] = old

    def _store(self, layer: Layer, cache_slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[layer.number].index_copy_(0, cache_slots, key.to(self.dtype))
        self.values[layer.number].index_copy_(0, cache_slots, value.to(self.dtype))
