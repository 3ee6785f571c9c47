"""Sampling with vLLM. It returns log-probs, as a trainer needs, but no text."""

import time

from vllm import LLM, SamplingParams
from workloads import Workload, by_step


def measure(model: str, workload: Workload, rows: list[dict], **settings) -> list[dict]:
    engine = LLM(model, max_model_len=1024, generation_config="vllm", **settings)
    sampling = SamplingParams(
        n=workload.group_size, max_tokens=workload.new_tokens, logprobs=0, detokenize=False
    )
    steps = []
    for prompts in by_step(rows, workload):
        engine.reset_prefix_cache()  # as after an update of the weights
        began = time.time()
        results = engine.chat(prompts, sampling, use_tqdm=False)
        generated = sum(len(output.token_ids) for result in results for output in result.outputs)
        seconds = time.time() - began
        steps.append({"began": began, "sample_seconds": seconds, "generated_tokens": generated})
    return steps
