"""Refusing LoRA settings and saved adapters that a run cannot follow, before any weights load."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

from outrider.config.adapters import lora_table
from outrider.config.training import LoraConfig
from outrider.errors import InputError, first_line
from outrider.models.adapters import adapted_weights, add_adapters, target_pattern
from outrider.models.architecture import on_meta, tower_names
from outrider.models.folders import ADAPTER_FILE
from outrider.models.loading import weightless
from outrider.models.source import MERGE_FIRST, ModelSource
from outrider.storage import read_json

FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern"),
    "lora_dropout",  # dropout is always off
}
"""The fields of a saved adapter's config that may have any value."""


def check_lora(source: ModelSource, lora: LoraConfig) -> None:
    """Refuse settings that name no layer, or that differ from those of the source's adapter."""
    if source.adapter:
        check_adapter(source)
        _check_same_settings(source, source.adapter, lora)
    elif lora.rank and lora.targets:
        _layers_of(source, lora)


def check_adapter(source: ModelSource) -> None:
    """Refuse the source's adapter unless it is only low-rank updates to the text decoder.

    Any LoRA adapter can be merged, but only these can be trained further or run on a 4-bit base.
    """
    import peft

    from outrider.models.peft_settings import WITHOUT_EFFECT

    assert source.adapter
    settings = read_json(source.adapter / ADAPTER_FILE)
    usual = peft.LoraConfig(task_type="CAUSAL_LM" if settings.get("task_type") else None).to_dict()
    if settings.get("init_lora_weights") in (False, "gaussian"):  # these leave the base as it is
        del settings["init_lora_weights"]
    found = [
        f"{name}={value!r:.40}"
        for name, value in settings.items()
        if name not in FOLLOWED.union(WITHOUT_EFFECT) and value and value != usual.get(name)
    ]
    if settings.get("peft_type") != "LORA":
        found = [f"peft_type={settings.get('peft_type')!r}"]
    if found := found or _weights_outside_the_decoder(source, source.adapter):
        raise InputError(
            f"{source.adapter} has {', '.join(found)}, so it can be neither trained further nor "
            f"run on a 4-bit base. {MERGE_FIRST}"
        )


def _weights_outside_the_decoder(source: ModelSource, adapter: Path) -> list[str]:
    model = on_meta(source.config, adapter)
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [name for name, module in model.named_modules() if module in embeddings]
    found = set()
    for key, weight in _saved_weights(adapter).items():
        parts = key.split(".")
        found |= {name for name in tables if name.rpartition(".")[2] in parts}
        # Training on text leaves the adapters of a tower at zero, and those can be dropped.
        if "lora_B" in parts and weight.any():
            found |= {name for name in tower_names(model) if name.rpartition(".")[2] in parts}
    return [f"weights for {name}" for name in sorted(found)]


def _saved_weights(adapter: Path) -> dict[str, Any]:
    import peft
    from safetensors import SafetensorError

    if not any(adapter.glob("adapter_model.*")):
        raise InputError(f"{adapter} has no adapter_model.safetensors.")
    try:
        return peft.load_peft_weights(str(adapter), device="cpu")
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load {adapter}: {first_line(error)}") from error


def _check_same_settings(source: ModelSource, adapter: Path, lora: LoraConfig) -> None:
    import peft

    own = LoraConfig(**lora_table(read_json(adapter / ADAPTER_FILE)))
    same = {"rank": lora.rank == own.rank, "alpha": math.isclose(lora.alpha, own.alpha)}
    if all(same.values()) and lora.targets != own.targets:
        with warnings.catch_warnings(action="ignore"):
            model = peft.inject_adapter_in_model(
                peft.LoraConfig.from_pretrained(adapter), weightless(source)
            )
        same["targets"] = adapted_weights(model).keys() == _layers_of(source, lora)
    for name in (name for name, agrees in same.items() if not agrees):
        raise InputError(
            f"--lora.{name} differs from that of the adapter {adapter}, which is "
            f"{getattr(own, name)}. Leave it out to train that adapter further. To start anew from "
            f"it: {MERGE_FIRST}"
        )


def _layers_of(source: ModelSource, lora: LoraConfig) -> set[str]:
    """Return the weights that these settings adapt, or refuse a target that names none."""
    model = weightless(source)
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {f"{name}.weight" for name, module in model.named_modules() if module in embeddings}
    layers = [
        name
        for name, module in model.named_modules()
        if module not in embeddings and any(p.ndim == 2 for p in module.parameters(recurse=False))
    ]
    known = f"Choose from {', '.join(sorted({name.rpartition('.')[2] for name in layers}))}."
    try:
        with warnings.catch_warnings(action="ignore"):
            add_adapters(model, lora, None)
        adapted, cause = set(adapted_weights(model)), None
    except (ValueError, re.error) as error:
        adapted, cause = set(), first_line(error)
    for target in [] if target_pattern(lora) else lora.targets:
        # peft finds the gate_proj and up_proj of experts in their fused gate_up_proj.
        stem = target.removesuffix("_proj")
        in_experts = any(stem in name.partition(".experts.")[2] for name in adapted)
        if not (in_experts or any(name.endswith(f".{target}") for name in layers)):
            raise InputError(f"--lora.targets: {target} leaves nothing to train. {known}")
    if cause or adapted & tables:
        cause = cause or "The embeddings and the LM head cannot be adapted."
        raise InputError(f"--lora.targets: {cause} {known}")
    return adapted
