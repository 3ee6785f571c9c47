"""Dr. GRPO with a reward model and a length penalty."""

from datasets import load_dataset
from trl.rewards import get_soft_overlong_punishment

import outrider

dataset = load_dataset("trl-lib/ultrafeedback-prompt", split="train")
too_long = get_soft_overlong_punishment(max_completion_len=256, soft_punish_cache=64)

outrider.train(
    model="Qwen/Qwen2.5-0.5B-Instruct",
    reward=["trl-lib/Qwen2-0.5B-Reward", too_long],
    data=dataset,
    out="runs/reward_model",
    method="dr-grpo",
    group_size=4,
    prompts_per_step=2,
    max_new_tokens=256,
    steps=200,
)
