"""`--model lab:NAME`: a 0.6M-parameter Llama, pre-trained for a task on first use and cached.

A task's pre-training examples are called lessons.
"""

import logging
import os
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from outrider import console
from outrider.errors import InputError
from outrider.lab import countdown, sums
from outrider.lab.splits import BATCH
from outrider.storage import atomic_folder
from outrider.user_code.process import seeded, without_progress_bars

logger = logging.getLogger(__name__)

LABS = {"countdown": countdown, "sums": sums}
"""A lab's REVISION is in its cache folder's name. Raise it when its lessons or training change."""
STEPS, LEARNING_RATE = 2000, 3e-3
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}:"


@without_progress_bars()
def lab_model(name: str) -> Path:
    """Return the folder of a lab model, pre-training it first if it is not in the cache."""
    if name not in LABS:
        raise InputError(f"There is no lab:{name}. The lab models are lab:{', lab:'.join(LABS)}.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outrider")
    folder = cache / f"lab-{name}-{LABS[name].REVISION}"
    with FileLock(cache / f".lab-{name}.lock"):  # runs that start together train it once
        if not folder.exists():
            logger.warning(f"Pre-training lab:{name} into {folder}. It takes a few minutes, once.")
            with console.activity("pre-training", STEPS):
                model, tokenizer = _pretrain(LABS[name])
            with atomic_folder(folder) as staging:
                model.save_pretrained(staging)
                tokenizer.save_pretrained(staging)
    return folder


def _tokenizer(words: list[str]) -> PreTrainedTokenizerFast:
    vocabulary = {word: number for number, word in enumerate(["<end>", "<unknown>", ":", *words])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=CHAT_TEMPLATE
    )


def _batches(lab: ModuleType, ids: dict[str, int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield (B, T) token ids, and labels that mask the prompt and the padding."""
    lessons = lab.lessons(random.Random(0))
    while True:
        tokens, labels = [], []
        for prompt, reply in islice(lessons, BATCH):
            tokens.append(torch.tensor([ids[w] for w in f"{prompt} : {reply} <end>".split()]))
            labels.append(tokens[-1].clone())
            labels[-1][: len(prompt.split()) + 1] = -100
        pad = torch.nn.utils.rnn.pad_sequence
        yield pad(tokens, batch_first=True), pad(labels, batch_first=True, padding_value=-100)


@without_progress_bars()
def untrained(folder: Path) -> None:
    """Save a lab model with random weights, and its tokenizer, for checks that need any model."""
    for each in _new(countdown):
        each.save_pretrained(folder)


def _new(lab: ModuleType) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    tokenizer = _tokenizer(lab.WORDS)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=320,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=128,
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with seeded(0):
        return LlamaForCausalLM(config), tokenizer


def _pretrain(lab: ModuleType) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    model, tokenizer = _new(lab)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        LEARNING_RATE,
        STEPS,
        pct_start=0.05,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    batches = islice(_batches(lab, tokenizer.get_vocab()), STEPS)
    for tokens, labels in batches:
        console.advance(1)
        model(input_ids=tokens, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model, tokenizer
