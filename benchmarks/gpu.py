"""Check parity and time both stages on one GPU, beside TRL and the card's ceilings.

It downloads nothing: the models have random weights in the shapes of Qwen2.5.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from measure import Result, measure
from random_model import DEVICE, random_rows, save_random_model
from torch.utils.benchmark import Timer
from transformers import Qwen2Config
from workloads import Workload

PARITY_TESTS = [
    *("tests/training/test_learner.py", "tests/inference", "tests/cuda"),
    *("-k", "(cuda or gpu or triton) and not real_shapes"),
]


class Case(NamedTuple):
    shape: str
    workload: Workload
    lora: int
    trl_micro_batch: int | None
    """None leaves TRL out, where it would take minutes."""


CASES = {
    "1.5B": Case("1.5B", Workload(prompts=16, group_size=8, new_tokens=1024), 0, 16),
    "1.5B-long": Case("1.5B", Workload(prompts=16, group_size=8, new_tokens=4096), 0, None),
    "7B": Case("7B", Workload(prompts=8, group_size=8, new_tokens=1024), 16, 4),
}
TRIAL = Case("small", Workload(prompts=2, group_size=4, new_tokens=16), 2, 4)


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


def run_case(case: Case, peaks: tuple[float, float], steps: int, settings: dict) -> None:
    shape, workload, lora, micro_batch = case
    with tempfile.TemporaryDirectory() as model:
        config, parameters = save_random_model(model, shape, workload.new_tokens // 2)
        torch.cuda.empty_cache()
        settings = {"lora": {"rank": lora}, "saves": False} | settings
        ours = measure("outrider", model, workload, random_rows(workload, 1 + steps), settings)
        print(f"{shape}, {workload.new_tokens} tokens, LoRA rank {lora}: {summary(ours)}")
        print(f"  {shares_of_peak(ours, config, parameters, lora, peaks)}", flush=True)
        trl = {"dtype": "bfloat16", "micro_batch": micro_batch, "lora_rank": lora}
        variants = {"TRL": trl} if micro_batch else {}
        if micro_batch and importlib.util.find_spec("vllm"):
            variants["TRL with vLLM"] = trl | {"use_vllm": True, "vllm_max_model_length": 2048}
        for name, options in variants.items():
            theirs = measure("trl", model, workload, random_rows(workload, 2), options)
            lead = theirs.ms_per_token() / ours.ms_per_token()
            print(f"  {name}: {summary(theirs)}, {lead:.1f}×", flush=True)


def summary(result: Result) -> str:
    step, sampling = (
        f"{result.ms_per_token(key):.3f}{result.spread(key, 3)}"
        for key in ("seconds", "sample_seconds")
    )
    return (
        f"{step} ms per token, sampling {sampling}, {result.steps[-1]['generated_tokens']} tokens, "
        f"{result.peak_gb:.0f} GB, start-up {result.start_up_seconds:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=3, help="our timed steps; TRL takes one")
    parser.add_argument("--outrider", type=json.loads, default={}, help="JSON for our settings")
    parser.add_argument("--no-tests", action="store_true", help="leave out the parity tests")
    parser.add_argument("--trial", action="store_true", help="a small model, to try the script")
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.trial:
        parser.error("PyTorch finds no GPU")
    if not arguments.no_tests:
        tests = [sys.executable, "-m", "pytest", "-q", *PARITY_TESTS]
        subprocess.run(tests, cwd=Path(__file__).parents[1], check=True)
    peaks = ceilings()
    print(f"Ceilings: {peaks[0] / 1e9:.0f} GB/s, {peaks[1] / 1e12:.1f} TFLOP/s in bf16", flush=True)
    for case in [TRIAL] if arguments.trial else map(CASES.get, arguments.cases):
        run_case(case, peaks, arguments.steps, {"compile": DEVICE == "cuda"} | arguments.outrider)


if __name__ == "__main__":
    main()
