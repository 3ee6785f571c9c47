"""Saving a model that the user has loaded as a Hugging Face folder, without changing the object."""

import copy
import re
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedModel,
)

from outrider import fingerprints
from outrider.errors import InputError
from outrider.models.architecture import auto_class, is_multimodal, tower_names
from outrider.models.source import processor_files
from outrider.user_code.loaded import model_fingerprint, tokenizer_fingerprint, uncompiled
from outrider.user_code.process import without_progress_bars

OF_ADAPTER = re.compile(r"\.lora_|\.modules_to_save\.")
WRAPPED = re.compile(r"\.(?:base_layer|original_module)(?=\.)")


class ModelInMemory:
    """A causal LM or a `PeftModel`, checked to be one that its saved files describe in full."""

    def __init__(self, model: Any) -> None:
        model = uncompiled(model)
        is_peft = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
        self.adapted = model if is_peft else None
        self.lora = _only_adapter(model) if is_peft else None
        """The `peft.LoraConfig` of a `PeftModel`."""
        self.base = model.get_base_model() if is_peft else model
        _check_plain(self.base)

    @property
    def has_trained_adapter(self) -> bool:
        """Whether it has an adapter that changes the base model's output."""
        weights = self._adapter_weights().items()
        return any(weight.any() for name, weight in weights if ".lora_A." not in name)

    def check_all_trainable(self) -> None:
        """Raise InputError if some of the weights that a run trains are frozen, or the reverse."""
        towers = tuple(f"{name}." for name in tower_names(self.base))
        trained = {
            name: weight.requires_grad == (not self.adapted or bool(OF_ADAPTER.search(name)))
            for name, weight in self.base.named_parameters()
            if not name.startswith(towers)
        }
        if any(p.requires_grad for p in self.base.parameters()) and not all(trained.values()):
            name = next(name for name, as_in_a_run in trained.items() if not as_in_a_run)
            raise InputError(
                f"A run trains all weights or only LoRA adapters, so it cannot follow the model's "
                f"requires_grad, as for {name}. Reset that, and choose layers with lora.targets."
            )

    def fingerprint(self, tokenizer: Any, with_adapter: bool) -> str:
        """Hash what `save_base` writes, and also what `save_adapter` does if `with_adapter`."""
        model: Any = self.adapted if with_adapter else self._plain()
        scales = [vars(layer).get("scaling") for layer in model.modules()] if with_adapter else []
        ends = self.base.generation_config.eos_token_id
        hashes = model_fingerprint(model), tokenizer_fingerprint(tokenizer)
        return fingerprints.of_data(hashes, ends, [s for s in scales if isinstance(s, dict)])

    @without_progress_bars()
    def save_base(self, folder: Path, tokenizer: Any) -> None:
        """Save the model without any adapter, in its own dtype, with the tokenizer."""
        self._plain().save_pretrained(folder)
        # `save_pretrained` refuses generation configs that `from_pretrained` accepts.
        self.base.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
        revision = getattr(self.base.config, "_commit_hash", None)
        files = processor_files(self.base.name_or_path, revision, self.base.config)
        for name, content in files.items():
            (folder / name).write_bytes(content)

    def save_adapter(self, folder: Path, base: Path) -> None:
        """Save the adapter, as one that belongs to the model in `base`."""
        settings: Any = copy.deepcopy(self.lora)
        settings.base_model_name_or_path, settings.revision = str(base), None
        settings.init_lora_weights = True  # PiSSA and its kin would change the base once more
        settings.save_pretrained(folder)
        weights = {name: w.contiguous() for name, w in self._adapter_weights().items()}
        save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})

    def _adapter_weights(self) -> dict[str, torch.Tensor]:
        if not self.adapted:
            return {}
        from peft import get_peft_model_state_dict

        name = self.adapted.active_adapters[0]
        return get_peft_model_state_dict(self.adapted, None, name, save_embedding_layers=False)

    def _plain(self) -> PreTrainedModel:
        """Return a new model that shares the base weights, as saving changes a model's config."""
        weights = self.base.state_dict()
        if self.adapted:
            weights = {
                WRAPPED.sub("", n): w for n, w in weights.items() if not OF_ADAPTER.search(n)
            }
        with torch.device("meta"):
            config = copy.deepcopy(self.base.config)
            plain = auto_class(config).from_config(config, attn_implementation="eager")
        expected = {name: weight.shape for name, weight in plain.state_dict().items()}
        found = {name: weight.shape for name, weight in weights.items()}
        if odd := expected.items() ^ found.items():
            raise InputError(
                f"The model's layers are not those that its config describes, as for "
                f"{min(odd)[0]}. Pass an unchanged model, or the PeftModel around it."
            )
        plain.load_state_dict(weights, assign=True)
        plain.generation_config = type(plain.generation_config)()
        return plain


def _only_adapter(model: Any) -> Any:
    names = list(model.peft_config)
    if len(names) > 1 or model.peft_config[names[0]].peft_type != "LORA":
        raise InputError("A PeftModel must have exactly one adapter, and that must be LoRA.")
    status = model.get_model_status()
    if status.merged_adapters or status.enabled is not True:
        raise InputError("The PeftModel's adapter is merged or disabled. Undo that first.")
    return model.peft_config[names[0]]


def _check_plain(model: Any) -> None:
    kind = type(model).__name__
    config: Any = getattr(model, "config", None)
    multimodal = hasattr(config, "get_text_config") and is_multimodal(config)
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if multimodal else MODEL_FOR_CAUSAL_LM_MAPPING
    if type(model) is not classes.get(type(config), None):
        raise InputError(
            f"A {kind} is not one of transformers' causal language models. Pass what "
            f"AutoModelForCausalLM or AutoModelForImageTextToText loads, without a wrapper or a "
            f"subclass."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"The {kind} is quantised. Give its name, and load_in_4bit=True.")
    if any(p.is_meta or hasattr(p, "full_tensor") for p in model.parameters()):
        raise InputError(f"The {kind} is offloaded or sharded. Give its name or its folder.")
