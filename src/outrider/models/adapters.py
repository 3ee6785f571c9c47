"""LoRA adapters: adding new ones, loading saved ones, and the update that they make to a weight."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from outrider.config.training import LoraConfig
from outrider.errors import InputError
from outrider.models.rounding import rounded
from outrider.models.source import MERGE_FIRST

DOTTED_NAME = re.compile(r"[\w.]+")


def add_adapters(
    model: PreTrainedModel, lora: LoraConfig, checkpoint: Path | None, revision: str | None = None
) -> Any:
    """Wrap the model in a `PeftModel`, with new adapters or with those saved in `checkpoint`."""
    import peft  # slow to import, and only runs with LoRA need it

    if checkpoint:
        with _loading(checkpoint):
            adapters = peft.PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
        # The name under which the adapter was trained may be relative, or out of date.
        settings = adapters.peft_config["default"]
        settings.base_model_name_or_path, settings.revision = model.name_or_path, revision
        return adapters
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=target_pattern(lora) or lora.targets or "all-linear",
    )
    return peft.get_peft_model(model, settings, revision=revision)


def target_pattern(lora: LoraConfig) -> str | None:
    """Return the regular expression that `targets` holds in place of names, if it does."""
    is_pattern = len(lora.targets) == 1 and not DOTTED_NAME.fullmatch(lora.targets[0])
    return lora.targets[0] if is_pattern else None


def exclude_towers(adapters: Any, towers: list[str]) -> None:
    """Note in the adapters' config that they leave out the towers, whose layers have like names."""
    settings = adapters.peft_config["default"]
    patterns, given = [rf"{re.escape(name)}(\..*)?" for name in towers], settings.exclude_modules
    if isinstance(given, str):
        patterns = [given, *(each for each in patterns if each not in given)]
    else:
        patterns += [rf"(.*\.)?{re.escape(name)}" for name in sorted(given or ())]
    if towers:
        settings.exclude_modules = "|".join(patterns)


def adapted_weights(model: nn.Module) -> dict[str, str]:
    """Map the name of each adapted weight, as the plain model has it, to the name of its adapter.

    peft adapts a linear layer, or else a parameter such as the stacked matrices of all experts.
    """
    return {
        plain_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): name
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A")
    }


def plain_name(name: str) -> str:
    """Return the name that a weight or module has in the model without adapters."""
    return name.replace(".base_layer", "")


def lora_update(layer: Any, a: Tensor, b: Tensor) -> Tensor:
    """Return what a peft layer adds to its weight, given its two unsharded factors."""
    experts = getattr(layer, "num_experts", 1)
    if experts == 1:
        update = layer.scaling["default"] * b @ a
        # GPT-2's layers hold their weights transposed. `source_cls` is what a 4-bit layer replaced.
        base = layer.get_base_layer()
        return update.T if getattr(base, "source_cls", type(base)) is Conv1D else update
    a_ERI, b_EOR = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    update_EOI = layer.scaling["default"] * b_EOR @ a_ERI
    return update_EOI if getattr(layer, "_did_swap_in_out_features", False) else update_EOI.mT


def with_adapter_merged(model: PreTrainedModel, adapter: Path) -> PreTrainedModel:
    """Merge a saved LoRA adapter into the model, without rounding its update away in bf16."""
    import peft
    from peft.tuners.lora import LoraLayer

    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    with _loading(adapter):
        adapted = peft.PeftModel.from_pretrained(model, adapter)
    layers = [layer for layer in adapted.modules() if isinstance(layer, LoraLayer)]
    bases = [layer.get_base_layer() for layer in layers]
    if head.weight is embeddings.weight and (head in bases or embeddings in bases):
        head.weight = nn.Parameter(head.weight.detach().clone())  # or both would get the update
        model.config.tie_word_embeddings = False
    for layer, base in zip(layers, bases, strict=True):
        weight = getattr(base, getattr(layer, "parameter_name", "weight"), None)
        if weight is not None and weight.dtype == torch.bfloat16:
            weight.data = weight.data.float()
            layer.merge()
            weight.data = rounded(weight.data, torch.bfloat16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(All adapters are|Already following|Model with `tie_)")
        return adapted.merge_and_unload()


def restore_adapters(adapters: Any, checkpoint: Path) -> None:
    """Overwrite the adapters' weights with those of a checkpoint."""
    import peft

    with _loading(checkpoint):
        stored = peft.load_peft_weights(str(checkpoint), device="cpu")
        report = peft.set_peft_model_state_dict(adapters, stored)
    if missing := [name for name in report.missing_keys if ".lora_" in name]:
        raise InputError(f"{checkpoint} lacks {len(missing)} weights, such as {min(missing)}.")


@contextmanager
def _loading(adapter: Path) -> Iterator[None]:
    """Turn peft's complaints about a saved adapter into an InputError."""
    try:
        with warnings.catch_warnings():
            # peft would go on with an adapter that does nothing.
            warnings.filterwarnings("error", "Found missing adapter keys")
            warnings.filterwarnings("ignore", "You have passed exclude_modules")  # the towers
            yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, OSError, SafetensorError, UserWarning) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{adapter} does not fit its base model ({cause:.300}). Name that with --base-model. "
            f"If tokens were added to it: {MERGE_FIRST}"
        ) from error
