"""Sampling with `model.generate`, one batch per problem."""

import time

from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import Workload, by_step


def measure(model: str, workload: Workload, rows: list[dict], dtype: str) -> list[dict]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    steps = []
    for prompts in by_step(rows, workload):
        began, generated = time.time(), 0
        for prompt in prompts if steps else prompts[:1]:  # one problem is enough to warm up
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt"
            )
            responses = network.generate(
                **inputs,
                do_sample=True,
                top_k=0,
                num_return_sequences=workload.group_size,
                max_new_tokens=workload.new_tokens,
            )[:, inputs["input_ids"].shape[1] :]
            ends = (responses == tokenizer.eos_token_id).long()
            generated += int((ends.cumsum(1) - ends == 0).sum())
        seconds = time.time() - began
        steps.append({"began": began, "sample_seconds": seconds, "generated_tokens": generated})
    return steps
