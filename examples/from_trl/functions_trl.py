"""GRPO on chat prompts, with two reward functions."""

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import think_format_reward

dataset = load_dataset("trl-lib/DeepMath-103K", split="train")


def has_solution(completions, solution, **kwargs):
    pairs = zip(completions, solution, strict=True)
    return [float(answer.strip("$") in chat[0]["content"][-80:]) for chat, answer in pairs]


GRPOTrainer(
    model="Qwen/Qwen2.5-0.5B-Instruct",
    reward_funcs=[has_solution, think_format_reward],
    train_dataset=dataset,
    args=GRPOConfig(
        output_dir="runs/functions",
        reward_weights=[1.0, 0.2],
        num_generations=4,
        per_device_train_batch_size=16,
        max_completion_length=512,
        max_steps=200,
        lr_scheduler_type="constant",
    ),
).train()
