"""Time Outrider beside TRL, `model.generate` and vLLM on the CPU. Run nothing else meanwhile."""

import argparse
import json
import os
from pathlib import Path

from measure import Result, measure
from workloads import WORKLOADS, build_rows, read_questions

from outrider.models.hardware import choose_hardware

HEADER = """\
| Workload | Side | Tokens a step | ms per token | Sampling alone | Outrider's lead \
| Peak GB | Start-up s |
|---|---|---|---|---|---|---|---|"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["reasoning"], help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl; by default from the Hub")
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one to warm up")
    parser.add_argument("--slow-steps", type=int, help="fewer steps for TRL and `generate`")
    parser.add_argument("--outrider", type=json.loads, default={}, help="JSON for our settings")
    parser.add_argument(
        "--earlier-python", help="the interpreter of an earlier Outrider, to time too"
    )
    parser.add_argument("--lora", type=int, default=0, help="train adapters of this rank")
    parser.add_argument("--trl", type=json.loads, default={}, help="JSON to change TRL's settings")
    parser.add_argument("--vllm-python", help="the interpreter of an environment with vLLM")
    parser.add_argument("--vllm", type=json.loads, default={}, help="JSON to change its settings")
    parser.add_argument("--alone", action="store_true", help="time no other library")
    return parser.parse_args()


def table_row(workload: str, side: str, result: Result, ours: Result) -> str:
    key = "seconds" if "seconds" in result.warm_up else "sample_seconds"
    cells = [
        workload,
        side,
        sum(step["generated_tokens"] for step in result.steps) // len(result.steps),
        f"{result.ms_per_token(key):.2f}{result.spread(key)}",
        f"{result.ms_per_token('sample_seconds'):.2f}{result.spread('sample_seconds')}",
        "" if result is ours else f"{result.ms_per_token(key) / ours.ms_per_token(key):.2f}×",
        "" if side == "vllm" else f"{result.peak_gb:.1f}",  # it may work in child processes
        f"{result.start_up_seconds:.0f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    arguments = parse_arguments()
    questions = read_questions(arguments.gsm8k)
    # Where bf16 is fast, the rivals run wholly in it, which is faster than autocast.
    dtype = str(choose_hardware("cpu", "auto").dtype).removeprefix("torch.")
    print(HEADER, flush=True)
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        rows = build_rows(workload, 1 + arguments.steps, questions, arguments.model)
        task = arguments.model, workload, rows
        lora = {"lora": {"rank": arguments.lora}}
        ours = measure("outrider", *task, lora | arguments.outrider)
        print(table_row(name, "outrider", ours, ours), flush=True)
        if arguments.earlier_python:
            earlier = measure("outrider", *task, lora, arguments.earlier_python)
            print(table_row(name, "earlier outrider", earlier, ours), flush=True)
        if arguments.alone:
            continue
        if workload.mixed_share:
            usual = {"dtype": dtype, "micro_batch": 2, "lora_rank": arguments.lora}
            rivals = [("trl", usual | arguments.trl)]
        else:
            rivals = [("generate", {"dtype": dtype})]
        if name == "reasoning" and arguments.vllm_python:
            rivals.append(("vllm", {"dtype": dtype} | arguments.vllm, arguments.vllm_python))
        for side, *how in rivals:
            steps = arguments.steps if side == "vllm" else arguments.slow_steps or arguments.steps
            own_rows = rows[: (1 + steps) * workload.prompts]
            theirs = measure(side, arguments.model, workload, own_rows, *how)
            print(table_row(name, side, theirs, ours), flush=True)


if __name__ == "__main__":
    main()
