"""Decoding attention in stock PyTorch, for a GPU on which the Triton kernel does not work."""

import torch
from torch import Tensor

from outrider.inference.kv_cache import DecodeRows
from outrider.models.attention import Layer, soft_cap

GATHERED_NUMBERS = 1 << 26
"""The keys of a step's rows are copied out of the cache this many numbers at a time."""


def stock_attention(
    layer: Layer, rows: DecodeRows, query: Tensor, key: Tensor, value: Tensor, cache_2SGD: Tensor
) -> Tensor:
    """Store each row's key and value, attend its query to its tokens, and return (B, H, D)."""
    cache_2SGD[:, rows.cache_slots_B] = torch.stack([key, value])
    longest = int(rows.positions_B.max()) + 1
    # Counting back from the newest token. Padding repeats a row's first token, and is masked.
    back_L = torch.arange(min(longest, layer.window or longest), device=query.device)
    positions_BL = rows.positions_B[:, None] - back_L
    slots_BL = rows.table[rows.batch_slots_B[:, None], positions_BL.clamp(min=0)]
    query_BGRD, outputs = query.unflatten(1, (key.shape[1], -1)), []
    count = max(1, GATHERED_NUMBERS // (len(back_L) * key[0].numel()))
    for part in (slice(start, start + count) for start in range(0, len(query), count)):
        keys_BGLD, values_BGLD = cache_2SGD[:, slots_BL[part]].transpose(2, 3)
        scores = soft_cap((query_BGRD[part] @ keys_BGLD.mT).float() * layer.scale, layer.softcap)
        weights = scores.masked_fill(positions_BL[part, None, None] < 0, -torch.inf).softmax(-1)
        outputs.append(weights.to(value.dtype) @ values_BGLD)
    return torch.cat(outputs).flatten(1, 2)
