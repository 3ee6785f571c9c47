"""The sampler's work on the device: the key-value cache, and forward passes that fill it."""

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
    """A lane holds one rollout; `table[lane, position]` is the cache slot of its token there."""

    def __init__(self, policy: Policy, slots: int, lanes: int, static: bool) -> None:
        self.model, self.hardware = policy.for_sampling(), policy.hardware
        self.device = self.hardware.device
        layers, heads, size = key_value_shape(self.model.config)
        # The CPU's sparse products exist in fp32 only.
        self.dtype = self.hardware.dtype if static else torch.float32
        empty = torch.empty(0, heads, size, dtype=self.dtype, device=self.device)
        self.keys, self.values, self.most_slots = [empty] * layers, [empty] * layers, slots + 1
        if static:
            self._reserve(slots)
        self.table = torch.zeros(lanes + 1, 1, dtype=torch.int32, device=self.device)
        self.static = CudaGraphRunner(self.device, spare_lane=lanes) if static else None
        self.attention: Callable[..., Callable[..., Tensor]] = SparseAttention
        if static:
            from outrider.inference.triton_attention import TritonAttention

            self.attention = TritonAttention

    def widen(self, length: int) -> None:
        if length > self.table.shape[1]:
            missing = 2 * length - self.table.shape[1]
            self.table = torch.nn.functional.pad(self.table, (0, missing))
            if self.static:
                self.static.forget()

    def write(self, lanes: Ints, positions: Ints, slots: Ints) -> None:
        entries = torch.as_tensor(np.stack([lanes, positions, slots]), device=self.device)
        self.table[entries[0], entries[1]] = entries[2].int()

    def begin(self, lanes: Ints, slots: Ints) -> None:
        """Give each of the lanes the same first tokens."""
        entries = torch.as_tensor(slots, dtype=torch.int32, device=self.device)
        self.table[torch.as_tensor(lanes, device=self.device), : len(slots)] = entries

    def read(self, lanes: Ints, length: int) -> Ints:
        return self.table[torch.as_tensor(lanes, device=self.device), :length].cpu().numpy()

    @torch.no_grad()
    def prefill(self, tree: PrefixTree, slots: Ints) -> None:
        """Cache each node of `tree` in its slot."""
        self._reserve(int(slots.max()))
        inputs = np.stack([tree.tokens, tree.positions, slots])
        tokens_T, positions_T, slots_T = torch.as_tensor(inputs, device=self.device)
        over_tree = attend_over(tree, self.model.config, self.hardware)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._store(layer, slots_T, key, value)
            return over_tree(layer, query, key, value)

        with self.hardware.autocast():
            hidden_states(self.model, tokens_T, positions_T, attend)

    @torch.no_grad()
    def step(self, tokens: Ints, positions: Ints, lanes: Ints, slots: Ints) -> Tensor:
        """Cache one more token in each of `lanes`, and return the logits that follow it."""
        self._reserve(int(slots.max()))
        inputs_4B = torch.from_numpy(np.stack([tokens, positions, lanes, slots], dtype=np.int64))
        if self.static:
            return self.static.run(self._forward, inputs_4B)
        return self._forward(inputs_4B)

    def _forward(self, inputs_4B: Tensor) -> Tensor:
        tokens_B, positions_B, lanes_B, slots_B = inputs_4B
        over_cache = self.attention(self.table, lanes_B, positions_B)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._store(layer, slots_B, key, value)
            return over_cache(layer, query, self.keys[layer.number], self.values[layer.number])

        with self.hardware.autocast():
            logits_BV = self.model.lm_head(hidden_states(self.model, tokens_B, positions_B, attend))
        return soft_cap(logits_BV.float(), logit_cap(self.model))

    def _reserve(self, slot: int) -> None:
        """The cache grows with use, except under CUDA graphs, where it must never move."""
        if slot < len(self.keys[0]):
            return
        count = min(slot * 3 // 2 + 1024, self.most_slots)
        for tensors in self.keys, self.values:
            for layer, old in enumerate(tensors):
                tensors[layer] = old.new_empty(count, *old.shape[1:])
                tensors[layer][: len(old)] = old

    def _store(self, layer: Layer, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[layer.number].index_copy_(0, slots, key.to(self.dtype))
        self.values[layer.number].index_copy_(0, slots, value.to(self.dtype))
