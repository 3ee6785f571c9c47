"""Models with random weights, and prompts for them, for benchmarks that download nothing."""

import random
from string import ascii_lowercase as LETTERS

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config
from workloads import Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
SHAPES = {
    "1.5B": (151936, 1536, 8960, 28, 12, 2, True),
    "7B": (152064, 3584, 18944, 28, 28, 4, False),
    "small": (2048, 128, 352, 3, 4, 2, True),
}


def save_random_model(folder: str, shape: str, mean_length: int) -> tuple[Qwen2Config, int]:
    """Its output is near uniform, so the number of end tokens sets a geometric length spread."""
    config = Qwen2Config(**dict(zip(SHAPE_KEYS, SHAPES[shape], strict=True)))
    config.eos_token_id = list(range(config.vocab_size // mean_length))
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)
    return config, model.num_parameters()


def save_tokenizer(folder: str, size: int) -> None:
    """Each letter is a token, and the rest of the vocabulary is filler."""
    names = [*(f"<{i}>" for i in range(size - len(LETTERS))), *LETTERS]
    words = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges=[]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>", pad_token="<0>")
    tokenizer.save_pretrained(folder)


def random_rows(workload: Workload, steps: int) -> list[dict]:
    rng, length = random.Random(0), workload.prompt_tokens or 128
    prompts = ("".join(rng.choices(LETTERS, k=length)) for _ in range(workload.prompts))
    return steps * [{"prompt": prompt, "mixed": True} for prompt in prompts]
