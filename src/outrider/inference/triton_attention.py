"""Decoding attention on CUDA: Triton kernels that read each row's tokens through the slot table.

Every shape is fixed by the batch size, and lengths are read on the device, so a CUDA graph can
replay them. As in Flash-Decoding, a row's tokens are split into parts that run in parallel.
Shapes: B rows, H query heads, G key-value heads, D head size, S cache slots, P parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.inference.kv_cache import DecodeRows
from outrider.models.attention import Layer

BUSY_PROGRAMS = 512
"""With fewer (row, head) pairs than this, rows are cut into parts to keep the GPU busy."""
MOST_PARTS = 16


@triton.jit
def attend_part(  # type: ignore[no-untyped-def]
    queries, keys, values, table, batch_slots, positions, outputs, log_sums, table_width, scale,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, REPEATS: tl.constexpr, SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Attend the query heads of one key-value head of one row to one part of that row's tokens.

    It stores the part's output and its log-sum-exp, by which the parts are combined.
    """
    row, group, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    groups, parts = tl.num_programs(1), tl.num_programs(2)
    length = (tl.load(positions + row) + 1).to(tl.int32)
    first = tl.maximum(length - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(length - first, parts), KEY_BLOCK) * KEY_BLOCK
    start = first + part * share
    end = tl.minimum(start + share, length)
    row_slots = table + tl.load(batch_slots + row) * table_width

    repeats, dims = tl.arange(0, HEAD_BLOCK), tl.arange(0, SIZE_BLOCK)
    heads = (row * groups + group) * REPEATS + repeats
    real = (repeats[:, None] < REPEATS) & (dims[None, :] < SIZE)
    query = tl.load(queries + heads[:, None] * SIZE + dims[None, :], mask=real, other=0.0)

    max_score = tl.full([HEAD_BLOCK], -1e30, tl.float32)
    total = tl.zeros([HEAD_BLOCK], tl.float32)
    output = tl.zeros([HEAD_BLOCK, SIZE_BLOCK], tl.float32)
    for block in range(start, end, KEY_BLOCK):
        steps = block + tl.arange(0, KEY_BLOCK)
        slots = tl.load(row_slots + steps, mask=steps < end, other=0).to(tl.int64)
        cells = (slots[:, None] * groups + group) * SIZE + dims[None, :]
        present = (steps[:, None] < end) & (dims[None, :] < SIZE)
        key = tl.load(keys + cells, mask=present, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        scores = tl.where(steps[None, :] < end, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale, weights = tl.exp(max_score - new_max), tl.exp(scores - new_max[:, None])
        value = tl.load(values + cells, mask=present, other=0.0)
        mixed = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        output = output * rescale[:, None] + mixed
        total = total * rescale + tl.sum(weights, 1)
        max_score = new_max

    total = tl.maximum(total, 1e-30)  # a part may be empty
    results = heads * parts + part
    tl.store(outputs + results[:, None] * SIZE + dims[None, :], output / total[:, None], mask=real)
    tl.store(log_sums + results, max_score + tl.log(total), mask=repeats < REPEATS)


def kernel_constants(layer: Layer, repeats: int, size: int) -> dict[str, float]:
    """Return the kernel's compile-time arguments. `repeats` is H / G, and `size` is D."""
    return {
        "WINDOW": layer.window or 1 << 30,
        "SOFTCAP": layer.softcap or 0.0,
        "REPEATS": repeats,
        "SIZE": size,
        # tl.dot needs block sizes that are powers of two, and at least 16.
        "HEAD_BLOCK": max(16, triton.next_power_of_2(repeats)),
        "SIZE_BLOCK": max(16, triton.next_power_of_2(size)),
        "KEY_BLOCK": 64 if size <= 64 else 32 if size <= 128 else 16,
    }


@triton.jit
def store_token(  # type: ignore[no-untyped-def]
    new_keys, new_values, keys, values, cache_slots, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Copy one row's keys and values, of `WIDTH` numbers each, to its cache slot."""
    row, cells = tl.program_id(0), tl.arange(0, BLOCK)
    source, target = row * WIDTH + cells, tl.load(cache_slots + row) * WIDTH + cells
    tl.store(keys + target, tl.load(new_keys + source, mask=cells < WIDTH), mask=cells < WIDTH)
    tl.store(values + target, tl.load(new_values + source, mask=cells < WIDTH), mask=cells < WIDTH)


@triton.jit
def combine_parts(  # type: ignore[no-untyped-def]
    outputs, log_sums, combined, parts,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, PART_BLOCK: tl.constexpr,
):  # fmt: skip
    """Weigh the parts of one query head of one row by their shares of its attention."""
    head, numbers, dims = tl.program_id(0), tl.arange(0, PART_BLOCK), tl.arange(0, SIZE_BLOCK)
    results, real = head * parts + numbers, numbers < parts
    log_sum = tl.load(log_sums + results, mask=real, other=float("-inf"))
    shares = tl.exp(log_sum - tl.max(log_sum, 0))
    present = real[:, None] & (dims[None, :] < SIZE)
    output = tl.load(outputs + results[:, None] * SIZE + dims[None, :], mask=present, other=0.0)
    mixed = tl.sum(output * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(combined + head * SIZE + dims, mixed.to(combined.dtype.element_ty), mask=dims < SIZE)


def triton_attention(
    layer: Layer, rows: DecodeRows, query: Tensor, key: Tensor, value: Tensor, cache_2SGD: Tensor
) -> Tensor:
    """Store each row's key and value, attend its query to its tokens, and return (B, H, D)."""
    (count, heads, size), groups, (keys, values) = query.shape, key.shape[1], cache_2SGD
    width, constants = groups * size, kernel_constants(layer, heads // groups, size)
    store_token[(count,)](
        key, value, keys, values, rows.cache_slots_B, WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
    )  # fmt: skip
    parts = min(triton.cdiv(BUSY_PROGRAMS, count * groups), MOST_PARTS)
    outputs_BHPD = query.new_empty(count, heads, parts, size, dtype=torch.float32)
    log_sums_BHP = query.new_empty(count, heads, parts, dtype=torch.float32)
    attend_part[count, groups, parts](
        query, keys, values, rows.table, rows.batch_slots_B, rows.positions_B, outputs_BHPD,
        log_sums_BHP, rows.table.shape[1], layer.scale, **constants,
    )  # fmt: skip
    output = torch.empty_like(query)
    combine_parts[(count * heads,)](
        outputs_BHPD, log_sums_BHP, output, parts, SIZE=size, SIZE_BLOCK=constants["SIZE_BLOCK"],
        PART_BLOCK=MOST_PARTS,
    )  # fmt: skip
    return output
