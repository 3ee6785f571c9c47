"""What can be known of a model before its weights load."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from outrider.errors import InputError, first_line
from outrider.lab.pretrain import lab_model

FAST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")


@dataclass(frozen=True)
class ModelSource:
    name: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    end_tokens: frozenset[int]

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def fast_path_obstacle(self) -> str | None:
        if self.config.model_type not in FAST_FAMILIES:
            return f"{self.config.model_type} models have no fast path"
        if getattr(self.config, "use_bidirectional_attention", False):
            return "its attention is not causal"
        # These rescale by the longest sequence in the batch, so packing would change the result.
        rope = self.config.rope_parameters
        variants = [rope] if "rope_type" in rope else rope.values()
        if any(variant["rope_type"] in ("dynamic", "longrope") for variant in variants):
            return "its rotary embedding depends on the sequence length"
        return None


def inspect_model(name: str) -> ModelSource:
    if name.startswith("lab:"):
        name = str(lab_model(name.removeprefix("lab:")))
    folder = Path(name)
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{name} is a LoRA adapter. Give the run's merged model/ folder instead.")
    if (folder.is_dir() or name.startswith(("/", "."))) and not (folder / "config.json").is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise InputError(f"{name} is not a model folder: it has no config.json.{hint}")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        advice = "Check its name, and that you have access to it."
        raise InputError(f"Cannot open the model {name}. {advice} ({first_line(error)})") from error
    # BERT and its kin have causal heads too, but attend both ways unless they are decoders.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or encoder:
        raise InputError(f"{name} is a {config.model_type} model, not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantised. Give the model with its full-precision weights.")
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name} has no tokenizer files. Save its tokenizer to the same folder.")
    return ModelSource(name, config, tokenizer, _end_tokens(name, config, tokenizer))


def _end_tokens(
    name: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """A model may declare them in three places, and chat models often differ between them."""
    declared = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    with contextlib.suppress(OSError):  # the file is optional
        declared.append(GenerationConfig.from_pretrained(name).eos_token_id)
    lists = (ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None)
    return frozenset(token for ids in lists for token in ids)
