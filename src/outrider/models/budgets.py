"""Memory budgets, in tokens, for a model on the hardware at hand."""

from typing import Any

from outrider import distributed
from outrider.models.policy import Policy

CPU_CACHE_BYTES = 4 << 30
CPU_MICRO_BATCH_BYTES = 1 << 30
"""Or the weights' size. A CPU gains little from larger batches, so it gets less than is free."""
LOGIT_BYTES = {True: 1 << 30, False: 30 << 20}
"""Of one chunk, on a GPU and on a CPU."""
MOST_MICRO_BATCH_TOKENS = 32768
LEAST_MICRO_BATCH_TOKENS = 512
BUSY_GPU_TOKENS = 4096


def key_value_shape(config: Any) -> tuple[int, int, int]:
    """Layers, key-value heads and head size."""
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or heads, size


def cache_tokens(policy: Policy) -> int:
    layers, heads, size = key_value_shape(policy.model.config.get_text_config())
    free = _spare_bytes(policy)
    if policy.hardware.cuda:
        return int(0.75 * free / (2 * layers * heads * size * policy.hardware.dtype.itemsize))
    return min(free // 2, CPU_CACHE_BYTES) // (2 * layers * heads * size * 4)


def activation_bytes(config: Any, width: int, adapters: bool, recompute: bool) -> int:
    """What is kept of one token for the backward pass. `width` is the arithmetic's."""
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    # The fp32 residuals, then attention and MLP.
    kept = 8 * config.hidden_size + width * (6 * config.hidden_size + 2 * inner)
    if width < 4:
        kept += 5 * width * config.hidden_size  # each projection's own cast of its input
    kept += adapters * width * (6 * config.hidden_size + inner)
    layers = config.num_hidden_layers
    return 4 * config.hidden_size * layers + 2 * kept if recompute else kept * layers


def should_recompute(policy: Policy) -> bool:
    """Each pass moves all of a sharded model's weights, and a GPU idles on small ones anyway."""
    return policy.hardware.cuda and micro_batch_tokens(policy) < BUSY_GPU_TOKENS


def micro_batch_tokens(policy: Policy, recompute: bool = False) -> int:
    config = policy.model.config.get_text_config()
    kept = activation_bytes(
        config, policy.hardware.dtype.itemsize, bool(policy.adapters), recompute
    )
    gradients = _trained_bytes(policy)
    free = (_spare_bytes(policy, sampling=False) - gradients) // 2
    if not policy.hardware.cuda:
        free = min(free, max(CPU_MICRO_BATCH_BYTES, 4 * policy.model.num_parameters()))
    return min(max(free // kept, LEAST_MICRO_BATCH_TOKENS), MOST_MICRO_BATCH_TOKENS)


def logit_rows(policy: Policy) -> int:
    """How many tokens' logits exist at once."""
    chunk_bytes = LOGIT_BYTES[policy.hardware.cuda]
    return max(128, chunk_bytes // (4 * policy.model.config.get_text_config().vocab_size))


def _trained_bytes(policy: Policy) -> int:
    if policy.offloaded and policy.hardware.cuda:
        return 0
    return (
        sum(p.numel() * p.dtype.itemsize for p in policy.trainable().values())
        // distributed.world_size()
    )


def _spare_bytes(policy: Policy, sampling: bool = True) -> int:
    """What the fullest rank has free once AdamW's moments and a compute copy exist."""
    working_copy = policy.model.num_parameters() * policy.hardware.dtype.itemsize
    if policy.root and not sampling:
        working_copy //= 4  # the embeddings and two layers are whole, with their gradients
    free = min(distributed.gather(policy.hardware.free_bytes()))
    return max(0, free - 2 * _trained_bytes(policy) - working_copy)
