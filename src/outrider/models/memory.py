"""Memory estimates. Runs size their budgets by them, and --dry-run predicts with them."""

from dataclasses import dataclass
from typing import Any

from outrider import distributed
from outrider.models.policy import Policy

CPU_CACHE_BYTES = 4 << 30
CPU_MICRO_BATCH_BYTES = 1 << 30
"""The cap on a CPU's activations, unless the fp32 weights are larger, which then are the cap.

A CPU gains little from larger batches, so it gets less memory than is free.
"""
LOGIT_BYTES = {True: 1 << 30, False: 192 << 20}
"""The size of one chunk of logits, keyed by whether the device is a GPU."""
MOST_MICRO_BATCH_TOKENS = 32768
LEAST_MICRO_BATCH_TOKENS = 512
BUSY_GPU_TOKENS = 4096
RUNTIME_BYTES = {True: 2e9, False: 0.7e9}
"""Fixed overhead: on a GPU (True), its context and NCCL's buffers; on a CPU, Python and PyTorch."""
LOGIT_COPIES = 3


def key_value_shape(config: Any) -> tuple[int, int, int]:
    """Return the number of layers, the number of key-value heads, and the head size."""
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or heads, size


@dataclass(frozen=True)
class MemoryModel:
    """How many bytes each part of a run takes on one device."""

    config: Any
    """The model's text config."""
    parameters: int
    trained_bytes: int
    """The size of the trainable weights, summed over all ranks."""
    lora: bool
    width: int
    """The bytes per number in the compute dtype."""
    gpu: bool
    ranks: int
    offload: bool

    @classmethod
    def of(cls, policy: Policy) -> "MemoryModel":
        """Build the memory model of a loaded policy."""
        return cls(
            policy.model.config.get_text_config(),
            policy.model.num_parameters(),
            sum(p.numel() * p.dtype.itemsize for p in policy.trainable().values()),
            bool(policy.adapters),
            policy.hardware.dtype.itemsize,
            policy.hardware.cuda,
            distributed.world_size(),
            policy.offloaded,
        )

    def shard(self, total: int) -> int:
        """Return one device's share of `total` bytes that are sharded over ranks, or offloaded."""
        return 0 if self.offload and self.gpu else total // self.ranks

    @property
    def weight_copy(self) -> int:
        """The bytes of one unsharded copy of the weights, in the compute dtype."""
        return self.parameters * self.width

    @property
    def cache_per_token(self) -> int:
        """The bytes of KV cache per token. A CPU keeps the cache in fp32."""
        layers, heads, size = key_value_shape(self.config)
        return 2 * layers * heads * size * (self.width if self.gpu else 4)

    @property
    def logit_rows(self) -> int:
        """The number of tokens in one chunk of logits."""
        return max(128, LOGIT_BYTES[self.gpu] // (4 * self.config.vocab_size))

    def activations_per_token(self, recompute: bool) -> int:
        """Return the bytes per token that are kept for the backward pass.

        `recompute` says whether gradient checkpointing is on.
        """
        hidden, layers, width = self.config.hidden_size, self.config.num_hidden_layers, self.width
        inner = getattr(self.config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        kept = 8 * hidden + width * (6 * hidden + 2 * inner)  # fp32 residuals, attention and MLP
        if width < 4:
            kept += 5 * width * hidden  # each projection's own cast of its input
        if self.lora:
            kept += width * (6 * hidden + inner)
        return 4 * hidden * layers + 2 * kept if recompute else kept * layers

    def cache_tokens(self, free: int) -> int:
        """Return how many tokens of KV cache fit, given `free` bytes after loading the weights."""
        spare = max(0, free - 2 * self.shard(self.trained_bytes) - self.weight_copy)
        budget = 0.75 * spare if self.gpu else min(spare // 2, CPU_CACHE_BYTES)
        return int(budget // self.cache_per_token)

    def micro_batch_tokens(self, free: int, recompute: bool) -> int:
        """Return how many tokens fit in a micro-batch beside the gradients and AdamW's moments."""
        # FSDP holds only the embeddings and two layers unsharded, with their gradients.
        in_use = self.weight_copy // (4 if self.ranks > 1 or self.offload else 1)
        budget = (free - 3 * self.shard(self.trained_bytes) - in_use) // 2
        if not self.gpu:
            budget = min(budget, max(CPU_MICRO_BATCH_BYTES, 4 * self.parameters))
        tokens = budget // self.activations_per_token(recompute)
        return min(max(tokens, LEAST_MICRO_BATCH_TOKENS), MOST_MICRO_BATCH_TOKENS)

    def should_recompute(self, free: int) -> bool:
        """Return whether gradient checkpointing pays, since a GPU idles on small micro-batches."""
        return self.gpu and self.micro_batch_tokens(free, recompute=False) < BUSY_GPU_TOKENS


def least_free_bytes(policy: Policy) -> int:
    """Return the free memory of the rank that has least. Every rank must call it."""
    return min(distributed.gather(policy.hardware.free_bytes()))
