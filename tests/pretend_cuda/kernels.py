"""Stand-ins for the kernels that only a GPU has, which check their arguments as those do.

Outrider's real Triton kernels are tested in Triton's interpreter, which is too slow for whole runs.
"""

from itertools import pairwise

import torch

from pretend_cuda.device import on_device, on_host, tensors_in


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _sequences(query, key, query_starts, key_starts, scale, window):
    """Yield each sequence's rows of queries and of keys, and its attention weights."""
    for queries, keys in zip(
        *(pairwise(x.tolist()) for x in (query_starts, key_starts)), strict=True
    ):
        queries, keys = slice(*queries), slice(*keys)
        q, k = query[queries].float(), _per_query_head(key[keys], query)
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        left, right = (len(k) if size < 0 else size for size in window)
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        hidden = (distance > left) | (distance < -right)
        yield queries, keys, scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _per_query_head(x, query):
    return x.float().repeat_interleave(query.shape[-2] // x.shape[-2], -2)


def flash(query, key, value, query_starts, key_starts, max_q, max_k, causal, scale, window, *_):
    _require(query.dtype in (torch.bfloat16, torch.half), "FlashAttention only supports 16 bits")
    _require(query.dtype == key.dtype == value.dtype, "the inputs must have one dtype")
    _require(query_starts.dtype == key_starts.dtype == torch.int32, "cu_seqlens must be int32")
    _require(all(x.stride(-1) == 1 for x in (query, key, value)), "a last dimension has gaps")
    _require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "unsupported head size")
    for x, starts, most in (query, query_starts, max_q), (key, key_starts, max_k):
        _require(starts[-1] == len(x) and starts.diff().max() <= most, "the lengths do not add up")
    output = torch.empty_like(query)
    for queries, keys, weights in _sequences(query, key, query_starts, key_starts, scale, window):
        output[queries] = torch.einsum("hqk,khd->qhd", weights, _per_query_head(value[keys], query))
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def flash_backward(grad, query, key, value, out, lse, query_starts, key_starts, *rest):
    *_, scale, window = rest
    query_grad, key_grad, value_grad = map(torch.empty_like, (query, key, value))
    for queries, keys, weights in _sequences(query, key, query_starts, key_starts, scale, window):
        q, g = query[queries].float(), grad[queries].float()
        k, v = (_per_query_head(x[keys], query) for x in (key, value))
        of_weights = torch.einsum("qhd,khd->hqk", g, v)
        of_scores = scale * weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        query_grad[queries] = torch.einsum("hqk,khd->qhd", of_scores, k)
        for total, left, right in (key_grad, of_scores, q), (value_grad, weights, g):
            per_head = torch.einsum("hqk,qhd->khd", left, right)
            total[keys] = per_head.unflatten(1, (key.shape[1], -1)).sum(2)
    return query_grad, key_grad, value_grad


def histogram(values, *arguments):
    """CUDA's `histc` takes integers too."""
    return torch.histc(values.float(), *arguments).to(values.dtype)


OPERATORS = {"_varlen_attn": flash, "_varlen_attn_backward": flash_backward, "histc": histogram}


def store_token(new_keys, new_values, keys, values, cache_slots, **_):
    keys[cache_slots], values[cache_slots] = new_keys, new_values


def attend_part(
    query, keys, values, table, batch_slots, positions, outputs, log_sums, width, scale, **constants
):
    """The first part takes all of a row's tokens, and the others are empty."""
    _require(query.dtype == keys.dtype == values.dtype, "tl.dot needs operands of one dtype")
    steps = torch.arange(int(positions.max()) + 1)
    seen = (steps <= positions[:, None]) & (steps > positions[:, None] - constants["WINDOW"])
    slots = table.flatten()[batch_slots[:, None] * width + steps.where(seen, positions[:, None])]
    k, v = (_per_query_head(x[slots], query) for x in (keys, values))
    scores = torch.einsum("bhd,blhd->bhl", query.float(), k) * scale
    if cap := constants["SOFTCAP"]:
        scores = cap * (scores / cap).tanh()
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    outputs.zero_(), log_sums.fill_(-1e30)
    outputs[:, :, 0] = torch.einsum("bhl,blhd->bhd", scores.softmax(-1), v)
    log_sums[:, :, 0] = scores.logsumexp(-1)


def combine_parts(outputs, log_sums, combined, parts, **_):
    combined.copy_((outputs * log_sums.softmax(-1)[..., None]).sum(2))


class Launcher:
    """Called as a Triton kernel is: `kernel[grid](arguments)`."""

    def __init__(self, device, function):
        self.device, self.function = device, function

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *arguments, **constants):
        device, pointers = self.device, tensors_in(arguments)
        device.counts["triton"] += 1
        with on_host():
            _require(all(map(on_device, pointers)), "Pointer argument cannot be accessed (cpu?)")
            _require(all(x.is_contiguous() for x in pointers), "a kernel assumes dense tensors")
            if device.hollow:
                return
            if device.capture:
                device.capture.record(self.function, arguments, constants, written=pointers)
            else:
                self.function(*arguments, **constants)


def triton_kernels(device):
    return {f.__name__: Launcher(device, f) for f in (store_token, attend_part, combine_parts)}
