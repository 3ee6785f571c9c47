"""`--model lab:NAME`: a 0.6M-parameter Llama, pre-trained for a task on first use and cached.

A task's pre-training examples are called lessons.
"""

import logging
import os
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from outrider import console
from outrider.errors import InputError
from outrider.lab import countdown, dial_lessons, sums
from outrider.lab.splits import BATCH
from outrider.storage import atomic_folder
from outrider.user_code.process import seeded, without_progress_bars

logger = logging.getLogger(__name__)

LABS = {"countdown": countdown, "sums": sums, "dial": dial_lessons}
"""A lab's REVISION is in its cache folder's name. Raise it when its lessons or training change."""
STEPS = {"countdown": 2000, "sums": 2000, "dial": 3500}
LEARNING_RATE = 3e-3
PACKED = {"dial"}
"""The labs whose lessons are long and differ much in length. To save time they are packed instead
of padded, and learned in bf16 where the CPU has it."""
LESSONS_PER_ROW = 3
IGNORED = -100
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
            with console.activity("pre-training", STEPS[name]):
                model, tokenizer = _pretrain(name)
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


def as_batch(
    lessons: Iterable[tuple[str, str]], ids: dict[str, int], packed: bool
) -> dict[str, torch.Tensor]:
    """Return a model's inputs for the lessons, with labels that mask the prompts and the padding.

    A packed row holds several lessons, which do not attend to each other.
    """
    encoded = []
    for prompt, reply in lessons:
        tokens = [ids[word] for word in f"{prompt} : {reply} <end>".split()]
        unlearned = len(prompt.split()) + 1
        labels = [IGNORED] * unlearned + tokens[unlearned:]
        encoded.append(list(zip(tokens, labels, range(len(tokens)), strict=True)))
    rows = encoded
    if packed:
        rows = [[] for _ in encoded[::LESSONS_PER_ROW]]
        for lesson in sorted(encoded, key=len, reverse=True):
            min(rows, key=len).extend(lesson)
    width = max(map(len, rows))
    padded = torch.tensor([row + [(0, IGNORED, 0)] * (width - len(row)) for row in rows])
    batch = {"input_ids": padded[..., 0], "labels": padded[..., 1]}
    if packed:
        lesson_of = (padded[..., 2] == 0).cumsum(1)
        visible = (lesson_of[:, :, None] == lesson_of[:, None]).tril()
        mask = torch.where(visible, 0.0, -torch.inf)
        batch |= {"position_ids": padded[..., 2], "attention_mask": mask[:, None]}
    return batch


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


def _pretrain(name: str) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    model, tokenizer = _new(LABS[name])
    lessons, ids = LABS[name].lessons(random.Random(0)), tokenizer.get_vocab()
    teach(model, lessons, ids, STEPS[name], LEARNING_RATE, name in PACKED)
    return model, tokenizer


def teach(
    model: LlamaForCausalLM,
    lessons: Iterator[tuple[str, str]],
    ids: dict[str, int],
    steps: int,
    learning_rate: float,
    packed: bool,
) -> None:
    """Train the model on BATCH lessons a step, at a rate that warms up and then falls to 0."""
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        learning_rate,
        steps,
        pct_start=0.05,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    bf16 = packed and torch.cpu._is_avx512_bf16_supported()
    if bf16:
        model.set_attn_implementation("eager")  # SDPA's backward pass is slow in bf16 on a CPU
    for _ in range(steps):
        console.advance(1)
        batch = as_batch(islice(lessons, BATCH), ids, packed)
        with torch.autocast("cpu", torch.bfloat16, bf16):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
