"""The least memory that a planned run takes on each device, from the model's config alone."""

from typing import NamedTuple

from outrider.config.training import TrainConfig
from outrider.models.memory import (
    LEAST_MICRO_BATCH_TOKENS,
    LOGIT_BYTES,
    LOGIT_COPIES,
    RUNTIME_BYTES,
    MemoryModel,
)
from outrider.models.policy import add_adapters, weightless
from outrider.models.source import ModelSource


class Machine(NamedTuple):
    """The hardware of a planned run: its number of devices, and the memory of each."""

    ranks: int
    bytes: float
    gpu: bool
    width: int
    """The size of one number in the compute dtype, in bytes."""


class Sizing:
    """Estimates a run's memory per device from a copy of the model that has no weights."""

    def __init__(self, source: ModelSource, config: TrainConfig, longest: int) -> None:
        self.model, self.longest = source.config.get_text_config(), longest
        model = weightless(source)
        self.parameters = model.num_parameters()
        self.per_layer = (
            model.num_parameters(exclude_embeddings=True) / self.model.num_hidden_layers
        )
        embeddings = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        self.embedding_parameters = sum(weight.numel() for weight in set(embeddings))
        add_adapters(model, config.lora.model_copy(update={"rank": 1}), None)
        self.per_lora_rank = model.num_parameters(only_trainable=True)

    def stages(
        self, config: TrainConfig, machine: Machine, needs_base: bool
    ) -> dict[str, dict[str, float]]:
        """Return the bytes per device of each item, while sampling and while learning.

        `needs_base` says whether the method computes embeddings with the frozen base model.
        """
        lora, width = config.lora.rank, machine.width
        trained = 4 * (lora * self.per_lora_rank or self.parameters)
        memory = MemoryModel(
            self.model,
            self.parameters,
            trained,
            bool(lora),
            width,
            machine.gpu,
            machine.ranks,
            config.offload,
        )
        copy = memory.weight_copy
        keeps_base = lora or needs_base or (config.loss.kl and not config.reference)
        frozen_models = (1 if keeps_base else 0) + (1 if config.reference else 0)
        lasting = {
            "runtime": RUNTIME_BYTES[machine.gpu],
            "trained weights and moments": 3 * memory.shard(trained),
            "frozen weights": frozen_models * memory.shard(copy),
        }
        cache = (config.cache_tokens or self.longest * config.group_size) * memory.cache_per_token
        sampling = {"sampler's weights": copy / config.team, "cache": cache / config.team}
        if config.sampler == "vllm" and machine.gpu:
            granted = config.vllm.memory_share * machine.bytes
            sampling["vLLM's further cache"] = max(0, granted - sum(sampling.values()))

        if machine.ranks > 1 or config.offload:
            in_use = (self.embedding_parameters + 2 * self.per_layer) * (
                width if lora else 2 * width + 4
            )
        else:
            in_use = copy if width < 4 and not lora else 0
        budget, kept = config.token_budget or LEAST_MICRO_BATCH_TOKENS, memory.activations_per_token
        recompute = machine.gpu if config.recompute is None else config.recompute
        learning = {
            "gradients": memory.shard(trained),
            "weights in use": in_use,
            "activations": max(budget * kept(recompute), self.longest * kept(True)),
            "logits": LOGIT_COPIES * LOGIT_BYTES[machine.gpu],
        }
        return {"sampling": lasting | sampling, "learning": lasting | learning}

    def peak(self, config: TrainConfig, machine: Machine, needs_base: bool) -> float:
        """Return the bytes per device that the larger of the two stages needs."""
        stages = self.stages(config, machine, needs_base)
        if stages["sampling"].get("vLLM's further cache") == 0:
            return float("inf")  # vLLM's share of the memory cannot hold its weights and one group.
        return max(sum(items.values()) for items in stages.values())
