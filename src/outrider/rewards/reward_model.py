"""A reward model: a sequence classifier that scores each prompt and completion, as in TRL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outrider import fingerprints
from outrider.config.fields import BUILT_IN_REWARDS
from outrider.config.grading import GradingConfig
from outrider.errors import InputError, first_line
from outrider.user_code import loaded
from outrider.user_code.references import IN_MEMORY, describe_object

BATCH_TOKENS = 8192
"""The most tokens, padding included, in one forward pass of several texts."""
PASS_ONE = "Give the reward as outrider.RewardModel(model, tokenizer)."


class RewardModel:
    """A reward model with its tokenizer, for `reward`. Each is an object, a folder or a Hub name.

    A model alone is a reward too, and then gets the tokenizer from where it was loaded.
    """

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self.model, self.tokenizer = loaded.uncompiled(model), tokenizer

    @property
    def reference(self) -> str:
        """What a run stores as this reward: a name that loads it, or else `python:model/NAME`."""
        if not loaded.is_model(self.model) and self.tokenizer is None:
            return str(self.model)
        name = (
            getattr(self.model, "name_or_path", "") if loaded.is_model(self.model) else self.model
        )
        return f"{IN_MEMORY}:model/{Path(name).name or type(self.model).__name__}"


def as_reward_model(reward: Any) -> RewardModel | None:
    """Return an entry of `reward` as a reward model, or None if it is anything else."""
    if isinstance(reward, RewardModel):
        return reward
    is_name = isinstance(reward, str) and ":" not in reward and reward not in BUILT_IN_REWARDS
    if is_name and not reward.endswith(".py") and ("/" in reward or Path(reward).is_dir()):
        return RewardModel(reward)
    # A module without a config is the user's own, and is called like a function.
    return RewardModel(reward) if loaded.is_model(reward) and hasattr(reward, "config") else None


def reward_reference(reward: Any) -> str:
    """Return the text under which a run stores an entry of `reward`."""
    if isinstance(reward, str):
        return reward
    return model.reference if (model := as_reward_model(reward)) else describe_object(reward)


class ModelScorer:
    """A loaded reward model as a reward function. The reward is the model's first logit."""

    def __init__(self, reward: RewardModel, config: GradingConfig) -> None:
        by_name = not loaded.is_model(reward.model)
        self.model = _load(os.fspath(reward.model), config) if by_name else reward.model
        inner = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        if getattr(inner, "can_generate", lambda: False)():
            raise InputError(
                f"The reward {type(inner).__name__} is a language model. A reward model is one "
                f"that AutoModelForSequenceClassification loads."
            )
        self.tokenizer = loaded.tokenizer_for(self.model, reward.tokenizer, PASS_ONE)
        pads = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        if (pad := next((each for each in pads if each is not None), None)) is None:
            raise InputError("The reward model's tokenizer needs a pad token or an end token.")
        self.pad, self.variables = pad, dict(getattr(config, "template_options", {}))
        if (thinking := getattr(config, "thinking", None)) is not None:
            self.variables["enable_thinking"] = thinking
        hashes = loaded.model_fingerprint(self.model), loaded.tokenizer_fingerprint(self.tokenizer)
        self.fingerprint = fingerprints.of_data(hashes, pad, self.variables)

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        """Return the score of each completion."""
        import torch

        texts = list(map(self._text, prompts, completions))
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)
        lengths = [len(ids) for ids in encoded["input_ids"]]
        order, scores = sorted(range(len(texts)), key=lambda i: -lengths[i]), [0.0] * len(texts)
        with self._scoring(), torch.inference_mode():
            while order:
                width = max(lengths[order[0]], 1)
                count = max(BATCH_TOKENS // width, 1)
                batch, order = order[:count], order[count:]
                inputs = {}
                for key, rows in encoded.items():
                    filler = self.pad if key == "input_ids" else 0
                    padded = [rows[i] + [filler] * (width - lengths[i]) for i in batch]
                    inputs[key] = torch.tensor(padded, device=self.model.device)
                for i, score in zip(batch, self.model(**inputs).logits[:, 0].tolist(), strict=True):
                    scores[i] = score
        return scores

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return prompt + completion
        if not self.tokenizer.chat_template:
            raise InputError("The prompts are chats, and the reward model has no chat template.")
        chat = prompt + completion
        return self.tokenizer.apply_chat_template(chat, tokenize=False, **self.variables)

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        """Switch off dropout and name the pad token, and then give the model back as it was."""
        config = self.model.config.get_text_config()
        pad, modes = (
            getattr(config, "pad_token_id", None),
            {m: m.training for m in self.model.modules()},
        )
        config.pad_token_id = self.pad  # the model scores the last token that is not this one
        self.model.eval()
        try:
            yield
        finally:
            config.pad_token_id = pad
            for module, training in modes.items():
                module.training = training


def _load(name: str, config: GradingConfig) -> Any:
    import torch
    from transformers import AutoModelForSequenceClassification

    from outrider.user_code.process import seeded, without_progress_bars

    try:
        with seeded(0), without_progress_bars():
            model, report = AutoModelForSequenceClassification.from_pretrained(
                name, dtype="auto", trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:
        raise InputError(
            f"The reward {name} is not FILE.py:NAME, and as a reward model it fails: "
            f"{first_line(error)}"
        ) from error
    if missing := report["missing_keys"]:  # transformers has filled them with random numbers
        raise InputError(f"{name} is not a reward model: it has no weights for {min(missing)}.")
    if model.config.num_labels != 1:
        raise InputError(
            f"{name} has {model.config.num_labels} outputs, and a reward model has one. Write a "
            f"reward function that chooses among them."
        )
    on_gpu = getattr(config, "device", "auto") != "cpu" and torch.cuda.is_available()
    return model.cuda() if on_gpu and not getattr(config, "dry_run", False) else model
