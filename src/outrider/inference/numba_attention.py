"""Decoding attention on the CPU: one Numba kernel that reads the KV cache in place.

Each cached key and value is read and widened to fp32 once for all of its query heads.

Shapes: B rows, H query heads, G key-value heads, R = H / G, D head size, S cache slots, L a row's
visible tokens.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from outrider.inference import simd
from outrider.inference.kv_cache import DecodeRows
from outrider.inference.simd import LANES, load, multiply_add, splat, store
from outrider.models.attention import Layer

BLOCK = 8
"""The tokens that are worked on at a time. Each has a register of its own."""
f32 = np.float32
kernel = numba.njit(fastmath=True, error_model="numpy", inline="always")


def numba_attention(
    layer: Layer, rows: DecodeRows, query: Tensor, key: Tensor, value: Tensor, cache_2SGD: Tensor
) -> Tensor:
    """Store each row's key and value, attend its query to its tokens, and return (B, H, D)."""
    output = torch.empty(query.shape, dtype=torch.float32)
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    _attend(
        *map(_array, (query, key, value, *cache_2SGD, *rows, output)),
        f32(layer.scale), layer.window or 1 << 30, f32(layer.softcap or 0),
    )  # fmt: skip
    return output.to(query.dtype)


def _array(tensor: Tensor) -> Any:
    """Return a tensor's memory as an array. NumPy has no bf16, so those numbers come as bits."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@kernel
def _widen(source: Any, start: int, size: int, target: Any, row: int) -> None:
    """Copy `size` numbers from a flat index of `source` to a row of the fp32 array `target`."""
    whole, offset = size - size % LANES, row * target.shape[1]
    for d in range(0, whole, LANES):
        store(target, offset + d, load(source, start + d))
    for d in range(whole, size):
        target[row, d] = simd.load_one(source, start + d)


@kernel
def _read_block(cache_SGD: Any, slots_L: Any, first: int, group: int, block: Any) -> None:
    """Widen the vectors of BLOCK tokens. Past the row's end, its last token is repeated."""
    (_, groups, size), last = cache_SGD.shape, len(slots_L) - 1
    for i in range(BLOCK):
        # Cache slots are scattered, so the processor cannot foresee them by itself.
        ahead = (slots_L[min(first + i + 2 * BLOCK, last)] * groups + group) * size
        for d in range(0, size, 2 * LANES):
            simd.prefetch(cache_SGD, ahead + d)
        _widen(cache_SGD, (slots_L[min(first + i, last)] * groups + group) * size, size, block, i)


@kernel
def _score_four(queries: Any, r: int, block: Any, i: int, scores: Any, first: int) -> None:
    """Compute the scores of query head r with four tokens of the block, from its i-th on."""
    width = block.shape[1]
    a = b = c = e = splat(f32(0))
    for d in range(0, width, LANES):
        query, at = load(queries, r * width + d), i * width + d
        a = multiply_add(query, load(block, at), a)
        b = multiply_add(query, load(block, at + width), b)
        c = multiply_add(query, load(block, at + 2 * width), c)
        e = multiply_add(query, load(block, at + 3 * width), e)
    for j, lanes in enumerate((a, b, c, e)):
        scores[r, np.uintp(first + i + j)] = simd.total(lanes)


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


@numba.njit(fastmath=True, error_model="numpy")
def _attend_group(  # type: ignore[no-untyped-def]
    query_RD, keys_SGD, values_SGD, slots_L, group, output_RD, scale, softcap
):
    """Attend the query heads of one key-value head of one row."""
    (repeats, size), count = query_RD.shape, len(slots_L)
    width = -(-size // LANES) * LANES  # what is added stays zero
    queries, mixed = np.zeros((repeats, width), f32), np.zeros((repeats, width), f32)
    block, scores = np.zeros((BLOCK, width), f32), np.empty((repeats, count + BLOCK), f32)
    for r in range(repeats):
        _widen(query_RD, r * size, size, queries, r)

    for first in range(0, count, BLOCK):
        _read_block(keys_SGD, slots_L, first, group, block)
        for r in range(repeats):
            for i in range(0, BLOCK, 4):
                _score_four(queries, r, block, i, scores, first)

    for r in range(repeats):
        _softmax(scores[r, :count], scale, softcap)
        scores[r, count:] = 0

    for first in range(0, count, BLOCK):
        _read_block(values_SGD, slots_L, first, group, block)
        for r in range(repeats):
            for d in range(0, width, LANES):
                sums = load(mixed, r * width + d)
                for i in range(BLOCK):
                    weight = splat(simd.load_one(scores, r * scores.shape[1] + first + i))
                    sums = multiply_add(weight, load(block, i * width + d), sums)
                store(mixed, r * width + d, sums)

    for r in range(repeats):
        for d in range(size):
            output_RD[r, d] = mixed[r, d]


@numba.njit(parallel=True, cache=True)
def _attend(  # type: ignore[no-untyped-def]
    query, key, value, keys, values, table, batch_slots, positions, cache_slots, output, scale,
    window, softcap,
):  # fmt: skip
    rows, groups, size = key.shape
    repeats = query.shape[1] // groups
    # Rows are the inner index, so that a group's prompt stays in the processor's cache.
    for task in numba.prange(groups * rows):
        group, row = np.intp(task) // rows, np.intp(task) % rows
        for d in range(size):
            keys[cache_slots[row], group, d] = key[row, group, d]
            values[cache_slots[row], group, d] = value[row, group, d]
        end, heads = positions[row] + 1, slice(group * repeats, (group + 1) * repeats)
        slots = table[batch_slots[row], max(0, end - window) : end]
        _attend_group(
            query[row, heads], keys, values, slots, group, output[row, heads], scale, softcap
        )
