"""How many bytes a run takes on one device. Runs are sized by this, and --dry-run prints it.

The counts follow the tensors of eager code. `benchmarks/memory.py` compares them with a simulation.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from outrider.config.engine import RunConfig
from outrider.config.training import TrainConfig
from outrider.models.shape import Matrix, ModelShape
from outrider.models.token_bytes import TokenBytes

PREFILL_TOKENS = {True: 8192, False: 1024}
"""The tokens of one prefill pass. This and the next two are keyed by whether it runs on a GPU."""
LOGIT_BYTES = {True: 1 << 30, False: 192 << 20}
"""The size of one chunk of the learner's logits in fp32."""
RUNTIME_BYTES = {True: 1e9, False: 0.7e9}
"""A GPU's context and kernels, or Python and PyTorch. NCCL's buffers take as much again."""
LEAST_LOGIT_ROWS = 128
FOUR_BIT_BYTES = 0.5 + 4 / 64
"""A 4-bit weight, with an fp32 scale for every 64."""
MERGING_BYTES = 24
"""The fp32 and int32 copies of a number while a LoRA update is added to it and rounded."""
TRUNCATION_BYTES = 24
"""What top-p adds for each logit: a sorted copy, its indices, probabilities and their sums."""
EXPERT_COPY_BYTES = 1e9
"""On a GPU, transformers copies experts for each token if that is faster, up to about this size."""

Items = dict[str, float]


def logit_rows(vocabulary: int, gpu: bool, token_budget: int) -> int:
    """Return the number of tokens in one chunk of the learner's logits."""
    return max(LEAST_LOGIT_ROWS, min(LOGIT_BYTES[gpu] // (4 * vocabulary), token_budget))


class Machine(NamedTuple):
    """The hardware of a run: its number of devices, and the memory of each."""

    ranks: int
    bytes: float
    gpu: bool
    width: int
    """The size of one number in the compute dtype, in bytes."""
    free: float
    """The part of `bytes` that nothing else uses."""
    host_bytes: float
    """Each rank's share of the host's memory, which offloading uses."""


class Budgets(NamedTuple):
    """The settings that trade speed for memory, and change no result beyond rounding."""

    cache_tokens: int
    concurrent_rollouts: int
    token_budget: int = 0
    recompute: bool = False
    offload: bool = False
    resident: bool = False
    """Whether the sampler keeps its weights, cache and CUDA graphs while the learner runs."""


@dataclass(frozen=True)
class MemoryModel:
    """The bytes of each part of a training run or an evaluation, when every budget is used up."""

    shape: ModelShape
    config: RunConfig
    machine: Machine
    longest_prompt: int
    longest: int
    """The most tokens in a prompt and its response."""
    needs_base: bool = False
    """Whether the method computes embeddings with the frozen base model."""
    four_bit: bool = False
    fast: bool = True

    @property
    def training(self) -> TrainConfig | None:
        """The settings, if they are those of a training run."""
        return self.config if isinstance(self.config, TrainConfig) else None

    def stages(self, budgets: Budgets) -> dict[str, Items]:
        """Return the bytes of each item while sampling and, in training, while learning."""
        stages = {"sampling": self.sampling(budgets)}
        return stages | ({"learning": self.learning(budgets)} if self.training else {})

    def peak(self, budgets: Budgets) -> float:
        """Return the bytes of the larger stage."""
        return max(sum(items.values()) for items in self.stages(budgets).values())

    def sampling(self, budgets: Budgets) -> Items:
        """Return the bytes of each item while the sampler runs."""
        items = self._lasting(budgets) | self._sampler(budgets)
        merging = MERGING_BYTES * max((m.numbers for m in self._adapted), default=0)
        if self.config.sampler == "vllm":
            return items | {"activations": merging}
        tokens = max(PREFILL_TOKENS[self.machine.gpu], self._oversized)
        prefill = (tokens if self.fast else budgets.cache_tokens) * self._tokens.prefill
        return items | {"activations": max(merging, prefill, self._decoding(budgets))}

    def learning(self, budgets: Budgets) -> Items:
        """Return the bytes of each item while the learner runs."""
        assert self.training
        shape, width, gpu = self.shape, self.machine.width, self.machine.gpu
        rows = logit_rows(shape.vocabulary, gpu, budgets.token_budget)
        buffer, head = width * rows * shape.vocabulary, shape.vocabulary * shape.hidden
        copies = 8 + 8 * bool(self.training.loss.entropy)
        copies += TRUNCATION_BYTES * _truncates(self.training.sampling.model_dump())
        at_head = max(copies * rows * shape.vocabulary * gpu, 0 if self._lora else width * head)
        # An embedding's gradient is made whole before it is added, when the activations are gone.
        activations = 0.0 if self._lora else 4 * shape.largest_embedding
        in_use, sharded = self._weights_in_use(budgets), self._sharded(budgets)
        if sharded and self.machine.ranks == 1:
            # FSDP copies each weight as it gathers it. At the end it has the root's gradients in
            # two fp32 buffers, and nothing else.
            reducing = 0 if self._lora else 8 * self._root_numbers - in_use
            activations = max(activations, width * shape.largest_embedding, reducing)
        tokens = budgets.token_budget if self.fast else rows
        # A micro-batch that exceeds the budget is always checkpointed.
        for count, recompute in (tokens, budgets.recompute), (self._oversized, True):
            passing = max(at_head, count * self._tokens.backward(recompute, sharded))
            passing += 0 if self.fast else 3 * width * count * shape.vocabulary
            kept = self.kept_per_token(budgets._replace(recompute=recompute))
            activations = max(activations, count * kept + passing)
        return {
            **self._lasting(budgets),
            **(self._sampler(budgets) if budgets.resident else {}),
            "gradients": self._shard(self._trained_bytes, budgets),
            "weights in use": in_use,
            "activations": activations + buffer,
        }

    def offloaded(self) -> float:
        """Return the bytes that a rank keeps in the host's memory with --offload."""
        # Weights and gradients are pinned, and PyTorch rounds each pinned tensor up to 2ⁿ bytes.
        ranks = self.machine.ranks
        sizes = [self._root_numbers, *(matrix.numbers for matrix in self.shape.matrices)]
        rounding = sum(2 ** math.ceil(math.log2(n / ranks)) for n in sizes if n) / sum(sizes)
        moments = 2 * self._trained_bytes
        return moments / ranks + (2 * self._trained_bytes + self._frozen_bytes) * rounding

    def sampler_needs(self, budgets: Budgets) -> Items:
        """Return the bytes of the sampler's weights, KV cache and recurrent states."""
        width, team, rows = self.machine.width, self.config.team, budgets.concurrent_rollouts
        states = sum(width * x.window_state + 4 * x.recurrent_state for x in self.shape.layers)
        return {
            "sampler's weights": self._sampler_numbers(budgets) * width / team,
            "cache": budgets.cache_tokens * self.shape.cache_numbers * width / team,
            "recurrent states": (rows + 1) * states / team,
        }

    def kept_per_token(self, budgets: Budgets) -> float:
        """Return the bytes of a token that are kept for the backward pass."""
        shape, width = self.shape, self.machine.width
        flash = self.machine.gpu and width == 2 and not shape.capped_attention
        outside = 16 * shape.hidden + (0 if flash else width * self.longest)  # the tiles' masks
        sharded = self._sharded(budgets)
        if budgets.recompute:
            # The hidden states have the dtype of the embedding, which FSDP casts as it gathers.
            state = shape.hidden * (width if self._lora or sharded else 4)
            return outside + len(shape.layers) * state
        return outside + sum(self._tokens.kept_by_layers[sharded])

    def runtime(self, budgets: Budgets) -> float:
        """Return the bytes that are not tensors."""
        nccl = self.machine.gpu and (self.machine.ranks > 1 or budgets.offload)
        return RUNTIME_BYTES[self.machine.gpu] * (2 if nccl else 1)

    def _lasting(self, budgets: Budgets) -> Items:
        return {
            "runtime": self.runtime(budgets),
            "trained weights and moments": 3 * self._shard(self._trained_bytes, budgets),
            "frozen weights": self._shard(self._frozen_bytes, budgets),
        }

    def _sampler(self, budgets: Budgets) -> Items:
        items = self.sampler_needs(budgets)
        if not self.machine.gpu:
            return items
        if self.config.sampler == "vllm":
            granted = self.config.vllm.memory_share * self.machine.bytes
            return items | {"vLLM's further cache": max(0, granted - sum(items.values()))}
        return items | {"CUDA graphs": self._decoding(budgets) * self.fast}

    def _shard(self, total: float, budgets: Budgets) -> float:
        """Return one device's share of bytes that training shards over ranks, or offloads."""
        if not self.training:
            return total
        return 0 if budgets.offload and self.machine.gpu else total / self.machine.ranks

    def _sharded(self, budgets: Budgets) -> bool:
        return bool(self.training) and (self.machine.ranks > 1 or budgets.offload)

    @property
    def _lora(self) -> int:
        return self.training.lora.rank if self.training else 0

    @property
    def _oversized(self) -> int:
        """The most tokens of a prefix tree that no budget can split."""
        return max(self.longest, 2 * self.longest_prompt)

    @cached_property
    def _adapted(self) -> list[Matrix]:
        if not (self.training and self._lora):
            return []
        linear = [matrix for matrix in self.shape.matrices if not matrix.experts]
        endings = tuple(f".{target}" for target in self.training.lora.targets)
        return [m for m in linear if f".{m.name}".endswith(endings)] or linear

    @cached_property
    def _trained_bytes(self) -> int:
        numbers = self._lora * sum(m.inputs + m.outputs for m in self._adapted)
        full = self.training and not self._lora
        return max(4, self.machine.width) * (self.shape.parameters if full else numbers)

    @cached_property
    def _frozen_bytes(self) -> float:
        shape, width, config = self.shape, self.machine.width, self.training
        base = float(width * shape.parameters)
        if self.four_bit:
            linear = sum(m.numbers for m in shape.matrices if not m.experts)
            base -= (width - FOUR_BIT_BYTES) * linear
        if not config:
            return base
        keeps_base = self._lora or self.needs_base or (config.loss.kl and not config.reference)
        return base * (bool(keeps_base) + bool(config.reference))

    @cached_property
    def _layer_numbers(self) -> int:
        return sum(matrix.numbers for matrix in self.shape.matrices)

    @property
    def _root_numbers(self) -> int:
        """The number of weights outside the decoder layers, which FSDP's root holds."""
        return self.shape.parameters - self._layer_numbers

    def _sampler_numbers(self, budgets: Budgets) -> int:
        """Return the number of weights that the sampler does not share with the policy."""
        shape, gpu = self.shape, self.machine.gpu
        if self.config.sampler == "vllm" or self._sharded(budgets):
            return shape.parameters
        if gpu and (self.four_bit or not self.training):
            return 0
        return self._layer_numbers + (0 if gpu and self._lora else shape.vocabulary * shape.hidden)

    def _weights_in_use(self, budgets: Budgets) -> float:
        shape, width = self.shape, self.machine.width
        if self._sharded(budgets):
            largest = max(sum(m.numbers for m in layer.matrices) for layer in shape.layers)
            if self.machine.ranks > 1:
                # FSDP holds the root and two layers unsharded, with their gradients.
                return (self._root_numbers + 2 * largest) * (width if self._lora else 2 * width + 4)
            # One rank prefetches nothing, but still has the previous layer's gradients in fp32.
            gradients = width * shape.vocabulary * shape.hidden + (width + 4) * largest
            return width * (self._root_numbers + largest) + (0 if self._lora else gradients)
        copied = self._layer_numbers + shape.vocabulary * shape.hidden
        return width * copied if width < 4 and not self._lora else 0

    def _decoding(self, budgets: Budgets) -> float:
        """Return the bytes of a decoding step's logits, or of its copies of states or experts."""
        per_logit = self.machine.width + 12 + TRUNCATION_BYTES * self._any_truncation
        per_logit += 8 * bool(self.shape.vocabulary % 128)  # which `draw` has to pad
        states = 4 * 4 * max(layer.recurrent_state for layer in self.shape.layers)
        rows, width = budgets.concurrent_rollouts, self.machine.width
        copies = (rows * m.uses * m.inputs * m.outputs for m in self.shape.matrices if m.experts)
        experts = min(width * max(copies, default=0), EXPERT_COPY_BYTES) * self.machine.gpu
        return max(rows * per_logit * self.shape.vocabulary, rows * states, experts)

    @cached_property
    def _any_truncation(self) -> bool:
        names = {f"{stage}{name}" for stage in ("", "eval_") for name in _SAMPLING}
        return _truncates(self.config.model_dump(include={*names, "sets"}))

    @cached_property
    def _tokens(self) -> TokenBytes:
        return TokenBytes(self.shape, self.machine.width, self._lora)


_SAMPLING = "temperature", "top_p", "top_k"


def _truncates(settings: dict[str, object]) -> bool:
    """Return whether any of these settings, or of their tables, leaves tokens out of sampling."""
    for name, value in settings.items():
        if isinstance(value, dict) and _truncates(value):
            return True
        neutral = {"top_p": (None, 1), "top_k": (None, 0)}.get(name.removeprefix("eval_"))
        if (neutral and value not in neutral) or (name.endswith("temperature") and value == 0):
            return True
    return False
