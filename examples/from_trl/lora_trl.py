"""GRPO with LoRA and a KL penalty, on a model and a tokenizer that the script loads."""

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

name = "Qwen/Qwen2.5-0.5B-Instruct"
model = AutoModelForCausalLM.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
peft_config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
dataset = load_dataset("trl-lib/tldr", split="train")


def near_25_words(completions, **kwargs):
    return [-abs(25 - len(text.split())) for text in completions]


GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    peft_config=peft_config,
    reward_funcs=near_25_words,
    train_dataset=dataset,
    args=GRPOConfig(
        output_dir="runs/lora",
        loss_type="grpo",
        beta=0.04,
        learning_rate=1e-5,
        num_generations=8,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        max_completion_length=64,
        max_steps=200,
        lr_scheduler_type="constant",
    ),
).train()
