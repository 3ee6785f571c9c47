"""The work that every side of a comparison is given."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    prompts: int
    group_size: int
    new_tokens: int
    mixed_share: float = 1.0
    prompt_tokens: int | None = None


WORKLOADS = {
    "reasoning": Workload(prompts=8, group_size=8, new_tokens=192),
    "hard": Workload(prompts=8, group_size=8, new_tokens=192, mixed_share=0.25),
    "long-prompt": Workload(prompts=4, group_size=8, new_tokens=32, prompt_tokens=600),
    "pass-at-k": Workload(prompts=2, group_size=128, new_tokens=64, mixed_share=0),
    "small": Workload(prompts=2, group_size=8, new_tokens=32),
}


def read_questions(gsm8k: Path | None) -> list[str]:
    if gsm8k:
        return [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="train")["question"])


def build_rows(workload: Workload, steps: int, questions: list[str], model: str) -> list[dict]:
    """Every step gets the same prompts, so that the order a trainer takes them in cannot matter."""
    texts = questions[: workload.prompts]
    if workload.prompt_tokens:
        from transformers import AutoTokenizer

        # Each prompt is made of different questions: there is no common prefix to profit from.
        tokenizer = AutoTokenizer.from_pretrained(model)
        passages = (
            " ".join(questions[i :: workload.prompts][:200]) for i in range(workload.prompts)
        )
        texts = [tokenizer.decode(tokenizer.encode(p)[: workload.prompt_tokens]) for p in passages]
    mixed = round(workload.mixed_share * workload.prompts)
    return steps * [
        {"prompt": [{"role": "user", "content": text}], "mixed": i < mixed}
        for i, text in enumerate(texts)
    ]


def coin_flip(completions, mixed, **_):
    """Heads and tails in turn, so that a group marked `mixed` is certain to train."""
    return [float(flip and i % 2) for i, flip in enumerate(mixed)]


def by_step(rows: list[dict], workload: Workload) -> list[list]:
    prompts = [row["prompt"] for row in rows]
    return [prompts[i : i + workload.prompts] for i in range(0, len(rows), workload.prompts)]
