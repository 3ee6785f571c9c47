"""Decoding attention on CUDA: one kernel that reads each row's tokens through the slot table.

Every shape is fixed by the batch size, and lengths are read on the device, so a CUDA graph can
replay the kernel. As in Flash-Decoding, a row's tokens are split into parts that run in parallel.
Shapes: B rows, H query heads, G key-value heads, D head size, S cache slots, P parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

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

    It stores the part's output and its log-sum-exp, by which the caller combines the parts.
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


class TritonAttention:
    """Attention for one decoding step, computed by the Triton kernel."""

    def __init__(self, table: Tensor, batch_slots_B: Tensor, positions_B: Tensor) -> None:
        self.table, self.batch_slots_B, self.positions_B = table, batch_slots_B, positions_B

    def __call__(
        self, layer: Layer, query_BHD: Tensor, keys_SGD: Tensor, values_SGD: Tensor
    ) -> Tensor:
        """Attend each row's query to its cached tokens, and return (B, H, D)."""
        (rows, heads, size), groups = query_BHD.shape, keys_SGD.shape[1]
        parts = min(triton.cdiv(BUSY_PROGRAMS, rows * groups), MOST_PARTS)
        outputs_BHPD = query_BHD.new_empty(rows, heads, parts, size, dtype=torch.float32)
        log_sums_BHP = query_BHD.new_empty(rows, heads, parts, dtype=torch.float32)
        attend_part[rows, groups, parts](
            query_BHD.contiguous(), keys_SGD, values_SGD, self.table, self.batch_slots_B,
            self.positions_B, outputs_BHPD, log_sums_BHP, self.table.shape[1], layer.scale,
            **kernel_constants(layer, heads // groups, size),
        )  # fmt: skip
        if parts > 1:
            outputs_BHPD = (outputs_BHPD * log_sums_BHP.softmax(-1)[..., None]).sum(2, keepdim=True)
        return outputs_BHPD[:, :, 0].to(query_BHD.dtype)
