"""How much of a LoRA update reaches the sampler's bf16 weights.

    python benchmarks/lora_lag.py RUN

RUN is a LoRA run with its checkpoints. On the run's own rollouts, each token's change in log-prob
from the base model is regressed on the change that the exact weights give, and a slope of 1 keeps
the whole update. All arithmetic is in fp32, as that of bf16 adds noise far above the change.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from outrider.config.training import LoraConfig
from outrider.models.hardware import choose_hardware
from outrider.models.policy import Policy
from outrider.models.source import inspect_model
from outrider.storage import read_rows, read_toml

SEQUENCES = 64


@torch.no_grad()
def logprobs(model, sequences: list[list[int]]) -> np.ndarray:
    found = []
    for ids in map(torch.tensor, sequences):
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        found.append(logits.log_softmax(-1).gather(1, ids[1:, None]))
    return torch.cat(found)[:, 0].numpy()


def main(run: Path) -> None:
    transformers.logging.disable_progress_bar()
    settings = read_toml(run / "config.toml")
    source, lora = inspect_model(settings["model"]), LoraConfig(**settings["lora"])
    rows = read_rows(run / "rollouts.jsonl")
    texts = [f"{row['prompt']}\n{row['rollouts'][0]['text']}" for row in rows]
    sequences = source.tokenizer(texts[:SEQUENCES])["input_ids"]
    model = Policy.load(source, choose_hardware("cpu", "fp32"), fast=False).model
    base = logprobs(model, sequences)
    print(f"{len(base):,} tokens\nstep | mean change in nats | slope, with its 95% interval")
    for checkpoint in sorted(run.glob("checkpoints/step-*")):
        hardware, changes = choose_hardware("cpu", "bf16"), []
        policy = Policy.load(source, hardware, fast=False, lora=lora, checkpoint=checkpoint)
        for dtype in torch.float32, torch.bfloat16:
            model.load_state_dict(dict(policy.weights(dtype)), strict=False)
            changes.append(logprobs(model, sequences) - base)
        exact, sampled = changes
        slope = exact @ sampled / (exact @ exact)
        error = np.sqrt((sampled - slope * exact) ** 2 @ exact**2) / (exact @ exact)
        print(f"{checkpoint.name} | {np.abs(exact).mean():.4f} | {slope:.2f} ± {1.96 * error:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
