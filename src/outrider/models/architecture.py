"""The class that a config describes, copies of its modules, and the towers of multimodal models."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from outrider.errors import InputError, first_line


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether the config holds a language model's beside those of a vision or audio tower."""
    has_parts = config.get_text_config() is not config
    return has_parts and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: PreTrainedConfig, trained: Path | None = None) -> Any:
    """Return the auto class that loads the whole model, with any towers.

    For some multimodal models, `AutoModelForCausalLM` loads only the text side, under other names.
    If the adapter or checkpoint in `trained` has those names, that class is returned.
    """
    if not is_multimodal(config):
        return AutoModelForCausalLM
    if trained and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        names = [name for file in trained.rglob("*.safetensors") for name in tensor_names(file)]
        if names and not any("language_model." in name for name in names):
            return AutoModelForCausalLM
    return AutoModelForImageTextToText


def tensor_names(file: Path) -> list[str]:
    """Return the names in a safetensors file, without reading its tensors."""
    try:
        with safe_open(file, "pt") as tensors:
            return list(tensors.keys())
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load {file}: {first_line(error)}") from error


def on_meta(config: PreTrainedConfig, trained: Path | None = None) -> PreTrainedModel:
    """Build the whole model in full precision on the meta device, where it takes no memory."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return auto_class(config, trained).from_config(config)


def with_weights(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> PreTrainedModel:
    """Copy a model's modules, with `weights` as its frozen parameters. No weight is copied.

    A parameter that `weights` lacks is on the meta device.
    """
    new = {
        id(p): nn.Parameter(weights[name].detach() if name in weights else p.data.to("meta"), False)
        for name, p in model.named_parameters()
    }
    return copy.deepcopy(model, new)


def tower_names(model: PreTrainedModel) -> list[str]:
    """Name the modules of a multimodal model that are outside its text decoder and LM head."""
    if not is_multimodal(model.config):
        return []
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def outside(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            if text.isdisjoint(child.modules()):
                yield from [prefix + name] if list(child.parameters()) else []
            elif child not in text:
                yield from outside(child, f"{prefix}{name}.")

    return list(outside(model, ""))


def detach_towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Take out of a model the towers that text does not pass through, and return them by name."""
    towers = {name: model.get_submodule(name) for name in tower_names(model)}
    used = _run_before_the_decoder(model, towers) if towers and model.device.type != "meta" else ()
    towers = {name: tower for name, tower in towers.items() if name not in used}
    attach(model, dict.fromkeys(towers))
    logging.getLogger("transformers.modeling_utils").addFilter(_is_not_about_a_missing_tower)
    return towers


def attach(model: nn.Module, modules: Mapping[str, nn.Module | None]) -> None:
    """Put each module, or None, into the model under its dotted name."""
    for name, module in modules.items():
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, module)


def _is_not_about_a_missing_tower(record: logging.LogRecord) -> bool:
    return "without finding the associated sub-model" not in record.getMessage()


class _ReachedDecoder(Exception):
    """Ends a forward pass early."""


@torch.no_grad()
def _run_before_the_decoder(model: PreTrainedModel, towers: dict[str, nn.Module]) -> set[str]:
    """Return the towers that a pass over text calls, as Gemma 3n does its audio embeddings."""
    called: set[str] = set()

    def stop(*_: Any) -> None:
        raise _ReachedDecoder

    with ExitStack() as hooks, suppress(_ReachedDecoder):
        hooks.enter_context(model.get_decoder().register_forward_pre_hook(stop))
        for name, tower in towers.items():
            hook = tower.register_forward_pre_hook(lambda *_, name=name: called.add(name))
            hooks.enter_context(hook)
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    return called
