"""Decoding attention on the CPU: one Numba kernel that reads the KV cache in place.

Each cached key and value is fetched once for all of its query heads, and bf16 is widened to fp32 in
registers.

Shapes: B rows, H query heads, G key-value heads, R = H / G, D head size, S cache slots, L a row's
visible tokens.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from outrider.inference import simd
from outrider.inference.kv_cache import DecodeRows
from outrider.inference.simd import LANES, load, load_one, multiply_add, splat, store
from outrider.models.attention import Layer

AHEAD = 12
"""A token's memory is asked for this many tokens before it is read."""
f32 = np.float32
kernel = numba.njit(fastmath=True, error_model="numpy", inline="always")


def numba_attention(
    layer: Layer, rows: DecodeRows, query: Tensor, key: Tensor, value: Tensor, cache_2SGD: Tensor
) -> Tensor:
    """Store each row's key and value, attend its query to its tokens, and return (B, H, D)."""
    output = np.empty(query.shape, f32)
    share_threads()
    _attention_kernel(query.shape[1] // key.shape[1], query.shape[2])(
        *map(_array, (query, key, value, *cache_2SGD, *rows)), output,
        f32(layer.scale), layer.window or 1 << 30, f32(layer.softcap or 0),
    )  # fmt: skip
    return torch.from_numpy(output).to(query.dtype)


def share_threads() -> None:
    """Let Numba's kernels use as many threads as PyTorch does."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # starting Numba has reset the OpenMP that they share
        torch.set_num_threads(threads)


def _array(tensor: Tensor) -> Any:
    """Return a tensor's memory as an array. NumPy has no bf16, so those numbers come as bits."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@kernel
def _four_tokens(cache_SGD: Any, slots_L: Any, first: int, group: int, size: int) -> Any:
    """Return the flat indices of four tokens' vectors. Past the end, the last token is repeated."""
    groups, last = cache_SGD.shape[1], len(slots_L) - 1
    # Cache slots are scattered, so the processor cannot foresee them by itself.
    for t in range(4):
        ahead = (slots_L[np.uintp(min(first + AHEAD + t, last))] * groups + group) * size
        for d in range(0, size, 2 * LANES):
            simd.prefetch(cache_SGD, ahead + d)
    return (
        (slots_L[np.uintp(first)] * groups + group) * size,
        (slots_L[np.uintp(min(first + 1, last))] * groups + group) * size,
        (slots_L[np.uintp(min(first + 2, last))] * groups + group) * size,
        (slots_L[np.uintp(min(first + 3, last))] * groups + group) * size,
    )


@kernel
def _score(
    queries_RD: Any, keys_SGD: Any, tokens: Any, scores_RL: Any, first: int, repeats: int, size: int
) -> None:
    """Write the products of every query with the keys of four tokens."""
    (i, j, k, m), whole = tokens, size - size % LANES
    for r in range(repeats):
        a = b = c = e = splat(f32(0))
        for d in range(0, whole, LANES):
            query = load(queries_RD, r * size + d)
            a = multiply_add(query, load(keys_SGD, i + d), a)
            b = multiply_add(query, load(keys_SGD, j + d), b)
            c = multiply_add(query, load(keys_SGD, k + d), c)
            e = multiply_add(query, load(keys_SGD, m + d), e)
        simd.store_totals(scores_RL, r * scores_RL.shape[1] + first, a, b, c, e)
    for d in range(whole, size):
        for r in range(repeats):
            for t in range(4):
                scores_RL[r, first + t] += queries_RD[r, d] * load_one(keys_SGD, tokens[t] + d)


@kernel
def _mix(
    sums_RD: Any, values_SGD: Any, tokens: Any, weights_RL: Any, first: int, repeats: int, size: int
) -> None:
    """Add the weighted values of four tokens to the output of every query."""
    (i, j, k, m), whole = tokens, size - size % LANES
    for d in range(0, whole, LANES):
        a, b = load(values_SGD, i + d), load(values_SGD, j + d)
        c, e = load(values_SGD, k + d), load(values_SGD, m + d)
        for r in range(repeats):
            at, sums = r * weights_RL.shape[1] + first, load(sums_RD, r * size + d)
            sums = multiply_add(splat(load_one(weights_RL, at)), a, sums)
            sums = multiply_add(splat(load_one(weights_RL, at + 1)), b, sums)
            sums = multiply_add(splat(load_one(weights_RL, at + 2)), c, sums)
            sums = multiply_add(splat(load_one(weights_RL, at + 3)), e, sums)
            store(sums_RD, r * size + d, sums)
    for d in range(whole, size):
        for r in range(repeats):
            for t in range(4):
                sums_RD[r, d] += weights_RL[r, first + t] * load_one(values_SGD, tokens[t] + d)


@kernel
def _softmax(scores_L: Any, scale: Any, softcap: Any) -> None:
    highest, total = f32(-1e30), f32(0)
    if softcap > 0:
        for t in range(len(scores_L)):
            scores_L[t] = softcap * np.tanh(scores_L[t] * scale / softcap)
        scale = f32(1)
    for t in range(len(scores_L)):
        highest = scores_L[t] if scores_L[t] > highest else highest
    for t in range(len(scores_L)):
        # e^x to about 2e-7. Unlike a call of the C library, this can be vectorised.
        x = (scores_L[t] - highest) * scale
        x = x if x > f32(-80) else f32(-80)
        whole = np.floor(x * f32(1 / np.log(2)) + f32(0.5))
        x -= whole * f32(np.log(2))
        tail = f32(1 / 6) + x * (f32(1 / 24) + x * (f32(1 / 120) + x * f32(1 / 720)))
        scores_L[t] = (f32(1) + x * (f32(1) + x * (f32(0.5) + x * tail))) * simd.power_of_two(whole)
        total += scores_L[t]
    for t in range(len(scores_L)):
        scores_L[t] /= total


@kernel
def _attend_group(  # type: ignore[no-untyped-def]
    query_RD, keys_SGD, values_SGD, slots_L, group, output_RD, scale, softcap, repeats, size
):
    """Attend the query heads of one key-value head of one row."""
    count = len(slots_L)
    queries_RD, scores_RL = np.empty((repeats, size), f32), np.empty((repeats, count + 3), f32)
    for r in range(repeats):
        for d in range(size):
            queries_RD[r, d], output_RD[r, d] = load_one(query_RD, r * size + d), 0
    for first in range(0, count, 4):
        tokens = _four_tokens(keys_SGD, slots_L, first, group, size)
        _score(queries_RD, keys_SGD, tokens, scores_RL, first, repeats, size)
    for r in range(repeats):
        _softmax(scores_RL[r, :count], scale, softcap)
        scores_RL[r, count:] = 0
    for first in range(0, count, 4):
        tokens = _four_tokens(values_SGD, slots_L, first, group, size)
        _mix(output_RD, values_SGD, tokens, scores_RL, first, repeats, size)


@cache
def _attention_kernel(repeats: int, size: int) -> Any:
    """Return the kernel for one R and D. As constants, they let LLVM unroll the inner loops."""

    @numba.njit(parallel=True, cache=True, fastmath=True, error_model="numpy")
    def attend(  # type: ignore[no-untyped-def]
        query, key, value, keys, values, table, batch_slots, positions, cache_slots, output, scale,
        window, softcap,
    ):  # fmt: skip
        rows, groups, _ = key.shape
        # Rows are the inner index, so that a group's prompt stays in the processor's cache.
        for task in numba.prange(groups * rows):
            group, row = np.intp(task) // rows, np.intp(task) % rows
            for d in range(size):
                keys[cache_slots[row], group, d] = key[row, group, d]
                values[cache_slots[row], group, d] = value[row, group, d]
            end, heads = positions[row] + 1, slice(group * repeats, (group + 1) * repeats)
            slots = table[batch_slots[row], max(0, end - window) : end]
            _attend_group(
                query[row, heads], keys, values, slots, group, output[row, heads], scale, softcap,
                repeats, size,
            )  # fmt: skip

    return attend
