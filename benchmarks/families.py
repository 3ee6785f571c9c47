"""Time a training step of model families at equal size, on random weights, and some beside TRL."""

import argparse
import random
import statistics
import tempfile
from string import ascii_lowercase as LETTERS

import side_outrider
import side_trl
import torch
from random_model import save_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import Workload

from outrider.models.hardware import choose_hardware

WORKLOAD = Workload(prompts=4, group_size=8, new_tokens=96)
PROMPT_TOKENS = 70, 85, 104, 141
"""The lengths of typical GSM8K prompts, with their chat template."""
SHAPE = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
    "bos_token_id": 0,
    "pad_token_id": 0,
}
DENSE = "llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "olmo3", "granite", "ministral3"
FAMILIES = {name: {} for name in (*DENSE, "gemma2", "gemma3_text")} | {
    "gemma4_text": {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 352},
    "qwen3_5_text": {"linear_num_key_heads": 4, "linear_num_value_heads": 4},
}
BESIDE_TRL = "qwen3_moe", "qwen3_5_text"


def ms_per_token(steps: list[dict]) -> tuple[float, str]:
    """Return the median of the steps after the first, and that with their range as text."""
    each = [1000 * step["seconds"] / step["generated_tokens"] for step in steps[1:]]
    median = statistics.median(each)
    return median, f"{median:.2f} ({min(each):.2f} to {max(each):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--compile", action="store_true", help="compile, as a long run would")
    arguments, rng = parser.parse_args(), random.Random(0)
    prompts = ["".join(rng.choices(LETTERS, k=length)) for length in PROMPT_TOKENS]
    rows = (1 + arguments.steps) * [{"prompt": prompt, "mixed": True} for prompt in prompts]
    dtype, first, lines = choose_hardware("auto", "auto").dtype, None, []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            config = AutoConfig.for_model(family, **SHAPE | FAMILIES[family])
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(folder)
            save_tokenizer(folder, config.vocab_size)
            settings = {"quiet": True, "compile": arguments.compile}
            ours, text = ms_per_token(side_outrider.measure(folder, WORKLOAD, rows, **settings))
            first = first or ours
            cells = [family, f"{model.num_parameters() / 1e6:.1f}M", text, f"{ours / first:.2f}"]
            if family in BESIDE_TRL:
                steps = side_trl.measure(folder, WORKLOAD, rows, dtype=dtype, micro_batch=8)
                theirs, text = ms_per_token(steps)
                cells += [text, f"{theirs / ours:.1f}×"]
        lines.append(f"| {' | '.join(cells)} |")
    print("| Family | Parameters | ms per token | Over the first | TRL | Outrider's lead |")
    print("|---|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
