"""GRPO on chat prompts, with two reward functions."""

from datasets import load_dataset
from trl.rewards import think_format_reward

import outrider

dataset = load_dataset("trl-lib/DeepMath-103K", split="train")


def has_solution(completions, solution, **kwargs):
    pairs = zip(completions, solution, strict=True)
    return [float(answer.strip("$") in chat[0]["content"][-80:]) for chat, answer in pairs]


outrider.train(
    model="Qwen/Qwen2.5-0.5B-Instruct",
    reward=[has_solution, think_format_reward],
    data=dataset,
    out="runs/functions",
    reward_weights=[1.0, 0.2],
    group_size=4,
    prompts_per_step=4,
    max_new_tokens=512,
    steps=200,
    method="grpo",
    loss={"average": "token"},
    verdict_from=has_solution,
)
