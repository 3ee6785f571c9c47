"""GRPO with LoRA and a KL penalty, on a model and a tokenizer that the script loads."""

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import outrider

name = "Qwen/Qwen2.5-0.5B-Instruct"
model = AutoModelForCausalLM.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
peft_config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
dataset = load_dataset("trl-lib/tldr", split="train")


def near_25_words(completions, **kwargs):
    return [-abs(25 - len(text.split())) for text in completions]


outrider.train(
    model=model,
    tokenizer=tokenizer,
    lora=peft_config,
    reward=near_25_words,
    data=dataset,
    out="runs/lora",
    method="grpo",
    loss={"kl": 0.04},
    lr=1e-5,
    group_size=8,
    prompts_per_step=2,
    max_new_tokens=64,
    steps=200,
    chat_template=False,
)
