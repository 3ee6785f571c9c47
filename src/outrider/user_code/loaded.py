"""Recognising and fingerprinting the models and tokenizers that a user passes in from Python."""

import json
import sys
from typing import Any

import xxhash

from outrider.errors import InputError, first_line
from outrider.fingerprints import of_data

INCIDENTAL = ("transformers_version", "_name_or_path", "use_cache", "pad_token_id", "architectures")
"""The keys of a model's config that scripts and `transformers` change without changing a model."""


def is_model(value: Any) -> bool:
    """Whether the value is a PyTorch module. It does not import torch."""
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def uncompiled(model: Any) -> Any:
    """Return the model inside `torch.compile`'s wrapper, or any other model as it is."""
    return getattr(model, "_orig_mod", model)


def tokenizer_for(model: Any, given: Any, advice: str) -> Any:
    """Return the `given` tokenizer, the one that it names, or the one from the model's origin."""
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(given, PreTrainedTokenizerBase):
        return given
    name = getattr(model, "name_or_path", "") if given is None else given
    if not name:
        raise InputError(f"The {type(model).__name__} was not loaded by name. {advice}")
    if not isinstance(name, str) and not hasattr(name, "__fspath__"):
        raise InputError(f"A {type(name).__name__} is not a tokenizer of transformers. {advice}")
    revision = getattr(model.config, "_commit_hash", None) if given is None else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} has no tokenizer ({first_line(error)}). {advice}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name} has no tokenizer files. {advice}")
    return tokenizer


def model_fingerprint(model: Any) -> str:
    """Hash every weight of a model, and its config."""
    import torch

    digest = xxhash.xxh3_64()
    for name, weight in sorted(model.state_dict().items()):
        digest.update(name.encode())
        if isinstance(weight, torch.Tensor):
            digest.update(weight.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    settings = json.loads(model.config.to_json_string())
    kept = sorted(pair for pair in settings.items() if pair[0] not in INCIDENTAL)
    return of_data(digest.hexdigest(), kept)


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """Hash how a tokenizer encodes text and chats. How it pads and truncates does not count."""
    rules = {}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    ends = tokenizer.bos_token, tokenizer.eos_token
    return of_data(rules or sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, ends)
