"""TRL's GRPOTrainer, with everything that costs time and is not needed switched off."""

import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import Workload, coin_flip


def measure(model: str, workload: Workload, rows: list[dict], **settings) -> list[dict]:
    steps = []
    rollouts = workload.prompts * workload.group_size
    micro_batch, lora_rank = settings.pop("micro_batch"), settings.pop("lora_rank", 0)
    lora = LoraConfig(r=lora_rank, target_modules="all-linear") if lora_rank else None

    # TRL compiles nothing, so a short step warms it up as well as one that takes minutes.
    short = [{"role": "user", "content": "Hi"}] if isinstance(rows[0]["prompt"], list) else "Hi"
    warm_up = [{"prompt": short, "mixed": True}] * workload.prompts

    def reward(completions, completion_ids, mixed, **_):
        steps[-1]["generated_tokens"] = sum(map(len, completion_ids))
        steps[-1]["sample_seconds"] = time.time() - steps[-1]["began"]
        return coin_flip(completions, mixed)

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            trainer.generation_config.max_new_tokens = workload.new_tokens if steps else 8
            steps.append({"began": time.time()})

        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            steps[-1]["seconds"] = time.time() - steps[-1]["began"]

    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            output_dir=out,
            model_init_kwargs={"dtype": settings.pop("dtype")},
            use_cpu=not torch.cuda.is_available(),
            num_generations=workload.group_size,
            max_completion_length=workload.new_tokens,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rollouts // micro_batch,
            max_steps=len(rows) // workload.prompts,
            shuffle_dataset=False,
            disable_dropout=True,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{"bf16": False, "activation_checkpointing": False, **settings},
        )
        data = Dataset.from_list(warm_up + rows[workload.prompts :])
        trainer = GRPOTrainer(model, reward, config, data, peft_config=lora)
        trainer.add_callback(Stopwatch())
        trainer.train()
    return steps
