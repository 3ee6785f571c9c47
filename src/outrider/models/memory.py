"""The one model of memory. Runs size their budgets by it, and --dry-run predicts with it."""

from dataclasses import dataclass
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
RUNTIME_BYTES = {True: 2e9, False: 0.7e9}
"""On a GPU, its context and NCCL's buffers; on a CPU, Python and PyTorch."""
LOGIT_COPIES = 3


def key_value_shape(config: Any) -> tuple[int, int, int]:
    """Layers, key-value heads and head size."""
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
    """Of the weights that are trained, over all ranks."""
    lora: bool
    width: int
    """Bytes in a number of the arithmetic."""
    gpu: bool
    ranks: int
    offload: bool

    @classmethod
    def of(cls, policy: Policy) -> "MemoryModel":
        """The model of a policy that is loaded."""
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
        """A device's share of something that is sharded over the ranks, or offloaded."""
        return 0 if self.offload and self.gpu else total // self.ranks

    @property
    def weight_copy(self) -> int:
        """A whole copy of the weights, in the precision of the arithmetic."""
        return self.parameters * self.width

    @property
    def cache_per_token(self) -> int:
        """Keys and values of one token. The CPU keeps them in fp32."""
        layers, heads, size = key_value_shape(self.config)
        return 2 * layers * heads * size * (self.width if self.gpu else 4)

    @property
    def logit_rows(self) -> int:
        """How many tokens' logits exist at once."""
        return max(128, LOGIT_BYTES[self.gpu] // (4 * self.config.vocab_size))

    def activations_per_token(self, recompute: bool) -> int:
        """What is kept of one token for the backward pass."""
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
        """The size of KV cache that fits, if `free` bytes are left with the weights loaded."""
        spare = max(0, free - 2 * self.shard(self.trained_bytes) - self.weight_copy)
        budget = 0.75 * spare if self.gpu else min(spare // 2, CPU_CACHE_BYTES)
        return int(budget // self.cache_per_token)

    def micro_batch_tokens(self, free: int, recompute: bool) -> int:
        """The size of micro-batch that fits beside the gradients and AdamW's two moments."""
        # Of a sharded model, the embeddings and two layers are whole, with their gradients.
        in_use = self.weight_copy // (4 if self.ranks > 1 or self.offload else 1)
        budget = (free - 3 * self.shard(self.trained_bytes) - in_use) // 2
        if not self.gpu:
            budget = min(budget, max(CPU_MICRO_BATCH_BYTES, 4 * self.parameters))
        tokens = budget // self.activations_per_token(recompute)
        return min(max(tokens, LEAST_MICRO_BATCH_TOKENS), MOST_MICRO_BATCH_TOKENS)

    def should_recompute(self, free: int) -> bool:
        """Whether gradient checkpointing pays: a GPU idles on small micro-batches."""
        return self.gpu and self.micro_batch_tokens(free, recompute=False) < BUSY_GPU_TOKENS


def least_free_bytes(policy: Policy) -> int:
    """The free memory of the fullest rank."""
    return min(distributed.gather(policy.hardware.free_bytes()))
