"""One step of the gated delta rule on the CPU, as a Numba kernel that updates states in place.

A head's state is a matrix of up to 64 KB. PyTorch's operators would copy all of them several times
a step. Shapes: B rows, G key heads, H value heads, K key size, V value size, S batch slots.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from outrider.inference.numba_attention import share_threads


def numba_delta_rule(
    inputs: list[Tensor], normalised: bool, states_SHKV: Tensor, batch_slots_B: Tensor
) -> Tensor:
    """Advance the state of each row's batch slot by one token, and return (B, H, V)."""
    arrays = [x.float().contiguous().numpy() for x in inputs]
    output = np.zeros_like(arrays[2])
    share_threads()
    _step(*arrays, normalised, states_SHKV.numpy(), batch_slots_B.numpy(), output)
    return torch.from_numpy(output).to(inputs[0].dtype)


@numba.njit(fastmath=True, error_model="numpy")
def _step_head(query_K, key_K, value_V, decay, strength, normalised, state_KV, output_V):  # type: ignore[no-untyped-def]
    """S ← decay · S, then S ← S + strength · k (v − Sᵀk)ᵀ, and the output is Sᵀq / √K."""
    query_scale, key_scale = np.float32(len(key_K) ** -0.5), np.float32(1)
    if normalised:
        query_squares = key_squares = np.float32(1e-6)
        for k in range(len(key_K)):
            query_squares += query_K[k] * query_K[k]
            key_squares += key_K[k] * key_K[k]
        query_scale, key_scale = (
            query_scale / np.sqrt(query_squares),
            key_scale / np.sqrt(key_squares),
        )
    error_V = value_V.copy()
    for k in range(len(key_K)):
        recall = decay * key_scale * key_K[k]
        for v in range(len(value_V)):
            error_V[v] -= recall * state_KV[k, v]
    for k in range(len(key_K)):
        write, read = strength * key_scale * key_K[k], query_scale * query_K[k]
        for v in range(len(value_V)):
            updated = decay * state_KV[k, v] + write * error_V[v]
            state_KV[k, v] = updated
            output_V[v] += read * updated


@numba.njit(parallel=True, cache=True)
def _step(query, key, value, log_decay, strength, normalised, states, batch_slots, output):  # type: ignore[no-untyped-def]
    rows, heads, _ = value.shape
    for task in numba.prange(rows * heads):
        row, head = np.intp(task) // heads, np.intp(task) % heads
        group = head // (heads // key.shape[1])
        _step_head(
            query[row, group], key[row, group], value[row, head], np.exp(log_decay[row, head]),
            strength[row, head], normalised, states[batch_slots[row], head], output[row, head],
        )  # fmt: skip
