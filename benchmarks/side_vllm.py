"""Sampling with vLLM. It returns log-probs, as a trainer needs, but no text."""

import os
import time

from workloads import Workload, by_step

# Left to itself, vLLM keeps a core for its scheduler, which on two cores halves its speed.
ENVIRONMENT = {
    "OMP_NUM_THREADS": str(os.cpu_count()),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def measure(model: str, workload: Workload, rows: list[dict], **settings) -> list[dict]:
    os.environ.update(ENVIRONMENT | dict(os.environ))
    from vllm import LLM, SamplingParams

    settings.setdefault("distributed_executor_backend", "uni")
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
