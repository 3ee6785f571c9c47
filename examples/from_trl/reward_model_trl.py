"""Dr. GRPO with a reward model and a length penalty."""

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

dataset = load_dataset("trl-lib/ultrafeedback-prompt", split="train")
too_long = get_soft_overlong_punishment(max_completion_len=256, soft_punish_cache=64)

GRPOTrainer(
    model="Qwen/Qwen2.5-0.5B-Instruct",
    reward_funcs=["trl-lib/Qwen2-0.5B-Reward", too_long],
    train_dataset=dataset,
    args=GRPOConfig(
        output_dir="runs/reward_model",
        loss_type="dr_grpo",
        scale_rewards="none",
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=256,
        max_steps=200,
        lr_scheduler_type="constant",
    ),
).train()
