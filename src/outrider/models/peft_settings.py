"""Turning peft's `LoraConfig` into Outrider's LoRA settings, with the same layers and scale."""

import copy
from dataclasses import fields
from typing import Any

import peft
import torch
from transformers import PreTrainedConfig

from outrider.config.adapters import lora_table
from outrider.errors import InputError, first_line
from outrider.models.architecture import detach_towers, on_meta

MAPPED = (
    *("r", "lora_alpha", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
WITHOUT_EFFECT = (
    *("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("runtime_config", "fan_in_fan_out"),  # peft sets the last from each layer's type
)


def lora_settings(config: Any, architecture: PreTrainedConfig) -> dict[str, Any]:
    """Return the `lora` table that gives a model of this architecture the same adapters.

    It raises InputError for any field that the table cannot express, also one that is new in peft.
    """
    if type(config) is not peft.LoraConfig:
        raise InputError(
            f"`lora` takes a dict or peft's LoraConfig, not a {type(config).__name__}."
        )
    usual = peft.LoraConfig(task_type="CAUSAL_LM" if config.task_type else None)
    unsupported = [
        f"{name}={getattr(config, name)!r:.40}"
        for name in (field.name for field in fields(config))
        if name not in MAPPED + WITHOUT_EFFECT
        and (getattr(config, name) or False) != (getattr(usual, name) or False)
    ]
    if unsupported:
        why = ""
        if config.lora_dropout:
            why = " Dropout would make the trained policy differ from the sampled one."
        raise InputError(
            f"The LoraConfig has {', '.join(unsupported)}, which Outrider does not support. Leave "
            f"that at peft's default.{why}"
        )
    return lora_table(vars(config)) | {"targets": _targets(config, architecture)}


def _targets(config: Any, architecture: PreTrainedConfig) -> list[str]:
    """Let peft choose the layers, so that its defaults, patterns and exclusions all apply."""
    with torch.device("meta"):
        model = on_meta(architecture)
        detach_towers(model)
        names = [name for name, _ in model.named_modules()]
        try:
            adapted = peft.inject_adapter_in_model(copy.deepcopy(config), model)
        except ValueError as error:
            raise InputError(f"The LoraConfig does not fit: {first_line(error)}") from error
    only_all_linear = not (config.exclude_modules or config.layers_to_transform is not None)
    if config.target_modules == "all-linear" and only_all_linear:
        return []
    layers = [(name, m) for name, m in adapted.named_modules() if hasattr(m, "lora_A")]
    if fused := [name for name, layer in layers if hasattr(layer, "parameter_name")]:
        raise InputError(f"The LoraConfig's target_modules name {fused[0]}, which is no layer.")
    chosen, targets = {name for name, _ in layers}, set()
    for name in chosen:
        kind = name.rpartition(".")[2]
        has_all = all(each in chosen for each in names if each.rpartition(".")[2] == kind)
        targets.add(kind if has_all else name.partition(".")[2])
    return sorted(targets)
