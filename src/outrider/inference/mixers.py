"""The sampler's kinds of `TokenMixer`, for prefill and for decoding, and the memory they share.

Shapes: S cache slots, B rows, G key-value heads, D head size, C channels, K kernel size.
"""

from collections.abc import Callable
from contextvars import ContextVar
from itertools import count

import numpy as np
import torch
from torch import Tensor

from outrider.inference.kv_cache import DecodeRows
from outrider.models.attention import DeltaRule, Layer, hidden_states
from outrider.models.compiler import opaque
from outrider.models.linear_attention import convolved
from outrider.models.tree_mixer import TreeMixer

DecodeAttention = Callable[[Layer, DecodeRows, Tensor, Tensor, Tensor, Tensor], Tensor]
"""(layer, rows, query, key, value, cache_2SGD) -> output. It also stores the keys and values."""


class ModelMemory:
    """What a model remembers of the running sequences, in one tensor for each mixing operation.

    Attention has a KV cache, indexed by cache slot. A hybrid's convolutions and recurrent layers
    have a state for each batch slot. The operations of a pass always come in the same order, which
    identifies their tensors. Each is allocated when it is first asked for.
    """

    def __init__(self, cache_slots: int, batch_slots: int) -> None:
        self.cache_slots, self.batch_slots = cache_slots, batch_slots
        self.tensors: list[Tensor] = []
        self._states: list[Tensor] = []
        self.rewind()

    def rewind(self) -> None:
        """Begin a forward pass."""
        self._numbers = count()

    def cache(self, key_BGD: Tensor) -> Tensor:
        """Return the next operation's keys and values, as (2, S, G, D)."""
        return self._next(lambda: key_BGD.new_empty(2, self.cache_slots, *key_BGD.shape[1:]))

    def states(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return the next operation's states, with one of this shape for each batch slot."""

        def allocate() -> Tensor:
            self._states.append(
                _zeros((self.batch_slots, *shape), dtype or like.dtype, like.device)
            )
            return self._states[-1]

        return self._next(allocate)

    def forget(self, batch_slots: Tensor) -> None:
        """Give these batch slots the states of a sequence that has no token yet."""
        for states in self._states:
            states[batch_slots] = 0

    def recurrent_states(self, inputs: list[Tensor]) -> Tensor:
        """Return the states of the delta rule that has these inputs."""
        _, key, value, *_ = inputs
        return self.states(key, value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)

    def _next(self, allocate: Callable[[], Tensor]) -> Tensor:
        number = next(self._numbers)
        if number == len(self.tensors):
            self.tensors.append(allocate())
        return self.tensors[number]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's zeros take no memory until they are written, and most batch slots may never be.
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)


class Prefill:
    """Mixes the tokens of a tree of prompts, and stores what their sequences need to go on.

    The sequence in `batch_slots_N[i]` continues member `members_N[i]` of the tree.
    """

    def __init__(
        self,
        memory: ModelMemory,
        tree: TreeMixer,
        cache_slots_T: Tensor,
        batch_slots_N: Tensor,
        members_N: Tensor,
    ) -> None:
        self.memory, self.tree, self.cache_slots_T = memory, tree, cache_slots_T
        self.batch_slots_N, self.members_N = batch_slots_N, members_N

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for cached, new in zip(self.memory.cache(key), (key, value), strict=True):
            cached.index_copy_(0, self.cache_slots_T, new)
        return self.tree.attend(layer, query, key, value)

    def convolve(self, x_TC: Tensor, weight_CK: Tensor) -> Tensor:
        channels, size = weight_CK.shape
        last_inputs = self.tree.recurrence.last_inputs(x_TC, size)
        self.memory.states(x_TC, size, channels)[self.batch_slots_N] = last_inputs[self.members_N]
        return self.tree.convolve(x_TC, weight_CK)

    def delta_rule(self, rule: DeltaRule, inputs: list[Tensor]) -> Tensor:
        output, last_states = self.tree.recurrence.delta_rule(rule, inputs)
        states = self.memory.recurrent_states(inputs)
        states[self.batch_slots_N] = torch.stack(last_states)[self.members_N]
        return output


class Decode:
    """Mixes one new token of each running sequence with what the model remembers of it."""

    def __init__(self, memory: ModelMemory, rows: DecodeRows, attention: DecodeAttention) -> None:
        self.memory, self.rows, self.attention = memory, rows, attention

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attention(layer, self.rows, query, key, value, self.memory.cache(key))

    def convolve(self, x_BC: Tensor, weight_CK: Tensor) -> Tensor:
        (channels, size), slots = weight_CK.shape, self.rows.batch_slots_B
        states = self.memory.states(x_BC, size, channels)
        windows_BKC = torch.cat([states[slots, 1:], x_BC[:, None]], dim=1)
        states.index_copy_(0, slots, windows_BKC)
        return convolved(windows_BKC, weight_CK)

    def delta_rule(self, rule: DeltaRule, inputs: list[Tensor]) -> Tensor:
        states, slots = self.memory.recurrent_states(inputs), self.rows.batch_slots_B
        if states.is_cpu:
            from outrider.inference.numba_delta_rule import numba_delta_rule

            return numba_delta_rule(inputs, rule.normalised, states, slots)
        output, after = rule.stepwise([x[:, None] for x in inputs], states.index_select(0, slots))
        states.index_copy_(0, slots, after.float())
        return output[:, 0]


class Extend(Decode):
    """Like `Decode`, for rows of which several may be consecutive tokens of one sequence.

    It does not serve hybrids, whose states advance by one token in a pass.
    """

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache_2SGD = self.memory.cache(key)
        for cached, new in zip(cache_2SGD, (key, value), strict=True):
            cached.index_copy_(0, self.rows.cache_slots_B, new)  # before any row reads them
        return self.attention(layer, self.rows, query, key, value, cache_2SGD)


_current: ContextVar[Prefill | Decode] = ContextVar("mixer")


def run_model(
    model: torch.nn.Module, tokens: Tensor, positions: Tensor, mixer: Prefill | Decode
) -> Tensor:
    """Run one forward pass of the sampler's model, and return its hidden states."""
    mixer.memory.rewind()
    previous = _current.set(mixer)
    try:
        return hidden_states(model, tokens, positions, _CurrentMixer())
    finally:
        _current.reset(previous)


class _CurrentMixer:
    """Stands for the mixer of the running pass, which `torch.compile` must not look into.

    Attention is a custom operator, so one unbroken graph serves every layer in both kinds of pass.
    """

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _attend(query, key, value, *layer)

    @torch.compiler.disable
    def convolve(self, x_TC: Tensor, weight_CK: Tensor) -> Tensor:
        return _current.get().convolve(x_TC, weight_CK)

    @torch.compiler.disable
    def delta_rule(self, rule: DeltaRule, inputs: list[Tensor]) -> Tensor:
        return _current.get().delta_rule(rule, inputs)


@opaque(lambda query, *_: torch.empty_like(query))
def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
) -> Tensor:
    return _current.get().attend(Layer(scale, window, cap), query, key, value)
