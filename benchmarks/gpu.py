"""Check parity and time both stages on one GPU, beside TRL and the card's ceilings.

It downloads nothing: the models have random weights in the shapes of Qwen2.5.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from measure import Result, measure
from random_model import DEVICE, random_rows, save_random_model
from torch.utils.benchmark import Timer
from transformers import Qwen2Config
from workloads import Workload

PARITY_TESTS = ["tests/training/test_learner.py", "tests/inference", "-k", "cuda or gpu or triton"]
# (shape, workload, LoRA rank, whether TRL runs too); TRL would take minutes on the long one.
CASES = [
    ("1.5B", Workload(prompts=16, group_size=8, new_tokens=1024), 0, True),
    ("1.5B", Workload(prompts=16, group_size=8, new_tokens=4096), 0, False),
    ("7B", Workload(prompts=8, group_size=8, new_tokens=1024), 16, True),
]
TRIAL_CASES = [("small", Workload(prompts=2, group_size=4, new_tokens=16), 2, True)]


def ceilings() -> tuple[float, float]:
    """Bytes and floating-point operations a second, as this card reaches them."""
    side = 8192 if DEVICE == "cuda" else 128
    a = torch.randn(side, side, dtype=torch.bfloat16, device=DEVICE)
    names = {"a": a, "b": a.clone()}
    copy, product = (Timer(s, globals=names).timeit(20).mean for s in ("b.copy_(a)", "a @ b"))
    return 2 * a.nbytes / copy, 2 * side**3 / product


def shares_of_peak(
    result: Result, config: Qwen2Config, parameters: int, lora: int, peaks: tuple[float, float]
) -> str:
    step = result.steps[-1]
    tokens = step["generated_tokens"]
    head_size = config.hidden_size // config.num_attention_heads
    cache_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * head_size
    # A lower bound: it counts each response's own cache at the mean length, and no prompt's.
    read = 2 * parameters * step["sampler_steps"]
    read += cache_bytes * tokens * step["response_tokens"] / 2
    operations = (4 if lora else 6) * parameters * step["trained_tokens"]
    return (
        f"decoding at {read / step['sample_seconds'] / peaks[0]:.0%} of bandwidth, "
        f"learning at {operations / step['learn_seconds'] / peaks[1]:.0%} of FLOPs, "
        f"log-prob gap {step['logprob_gap']:.4f}"
    )


def run_case(shape: str, workload: Workload, lora: int, rivals: bool, peaks: tuple) -> None:
    with tempfile.TemporaryDirectory() as model:
        config, parameters = save_random_model(model, shape, workload.new_tokens // 2)
        torch.cuda.empty_cache()
        task = model, workload, random_rows(workload, steps=2)
        ours = measure("outrider", *task, {"lora": {"rank": lora}})
        print(
            f"{shape}, {workload.new_tokens} tokens, LoRA rank {lora}: "
            f"{ours.ms_per_token():.3f} ms per token, {ours.peak_gb:.0f} GB, "
            f"{shares_of_peak(ours, config, parameters, lora, peaks)}",
            flush=True,
        )
        trl = {"dtype": "bfloat16", "micro_batch": 4, "lora_rank": lora}
        variants = {"TRL": trl} if rivals else {}
        if rivals and importlib.util.find_spec("vllm"):
            variants["TRL with vLLM"] = trl | {"use_vllm": True, "vllm_max_model_length": 2048}
        for name, settings in variants.items():
            theirs = measure("trl", *task, settings).ms_per_token()
            print(f"  {name}: {theirs:.3f} ms, {theirs / ours.ms_per_token():.1f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trial", action="store_true", help="a small model, to try the script")
    trial = parser.parse_args().trial
    if DEVICE == "cpu" and not trial:
        parser.error("PyTorch finds no GPU")
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *PARITY_TESTS], cwd=root, check=True)
    peaks = ceilings()
    print(f"Ceilings: {peaks[0] / 1e9:.0f} GB/s, {peaks[1] / 1e12:.1f} TFLOP/s in bf16", flush=True)
    for case in TRIAL_CASES if trial else CASES:
        run_case(*case, peaks)


if __name__ == "__main__":
    main()
