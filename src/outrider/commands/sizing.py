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
    ranks: int
    bytes: float
    gpu: bool
    width: int
    """Bytes in a number of the arithmetic."""


class Sizing:
    def __init__(self, source: ModelSource, config: TrainConfig, longest: int) -> None:
        self.model, self.longest = source.config.get_text_config(), longest
        model = weightless(source)
        self.parameters = model.num_parameters()
        self.layer = model.num_parameters(exclude_embeddings=True) / self.model.num_hidden_layers
        ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        self.ends = sum(weight.numel() for weight in set(ends))
        add_adapters(model, config.lora.model_copy(update={"rank": 1}), None)
        self.per_lora_rank = model.num_parameters(only_trainable=True)

    def stages(
        self, config: TrainConfig, machine: Machine, base: bool
    ) -> dict[str, dict[str, float]]:
        """By stage and item. `base` is whether the method embeds with the frozen base."""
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
        copy, keeps_base = (
            memory.weight_copy,
            lora or base or (config.loss.kl and not config.reference),
        )
        lasting = {
            "runtime": RUNTIME_BYTES[machine.gpu],
            "trained weights and moments": 3 * memory.shard(trained),
            "frozen weights": (bool(keeps_base) + bool(config.reference)) * memory.shard(copy),
        }
        cache = (config.cache_tokens or self.longest * config.group_size) * memory.cache_per_token
        sampling = {"sampler's weights": copy / config.team, "cache": cache / config.team}
        if config.sampler == "vllm" and machine.gpu:
            granted = config.vllm.memory_share * machine.bytes
            sampling["vLLM's further cache"] = max(0, granted - sum(sampling.values()))

        if machine.ranks > 1 or config.offload:
            in_use = (self.ends + 2 * self.layer) * (width if lora else 2 * width + 4)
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

    def peak(self, config: TrainConfig, machine: Machine, base: bool) -> float:
        stages = self.stages(config, machine, base)
        if (
            config.sampler == "vllm"
            and machine.gpu
            and not stages["sampling"]["vLLM's further cache"]
        ):
            return float("inf")  # its share does not hold its weights and one group
        return max(sum(items.values()) for items in stages.values())
