"""Small TRL runs. Under torchrun, this file is the program of the two-process test."""

import json
import sys
from pathlib import Path

import numpy as np
import tiny
from datasets import Dataset
from trl import GRPOConfig

from outrider.integrations.trl import OutriderGRPOTrainer, PassAtKCallback

TRAIN = Dataset.from_list([{"prompt": f"{i} + {i} ="} for i in range(12)])
HELD_OUT = [{"prompt": f"{i} + 1 ?", "level": i} for i in range(5)]
GROUP = 4


def config(out, **changes):
    settings = {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
    settings |= {"num_generations": GROUP, "per_device_train_batch_size": 12, "max_steps": 2}
    settings |= {"max_completion_length": 8, "learning_rate": 1e-3, "disable_dropout": True}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings |= {"activation_checkpointing": False, "logging_steps": 1}
    return GRPOConfig(output_dir=str(out), **settings | changes)


def reward_of(text):
    return float(sum(map(str.isdigit, text)) >= 3)


def error_of(text):
    return str(sum(map(str.isdigit, text)))


def digits(completions, log_extra, **_):
    log_extra("error_class", list(map(error_of, completions)))
    return list(map(reward_of, completions))


class Watched(OutriderGRPOTrainer):
    """Keeps each training batch of this process: the texts, and the advantages of TRL's loss."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.batches = []

    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        if self.model.training:
            decode = self.processing_class.batch_decode
            texts = decode(output["completion_ids"], skip_special_tokens=True)
            self.batches.append({"texts": texts, "advantages": output["advantages"].tolist()})
        return output


def our_advantages(method, texts, reward=reward_of, error=error_of):
    """What Outrider's own trainer would credit these texts with. `method` keeps its state."""
    groups = [
        tiny.group_of(list(map(reward, each)), errors=list(map(error, each)))
        for each in np.reshape(np.array(texts, object), (-1, GROUP))
    ]
    batch, _ = method.credit(groups)
    return [s.advantage * s.weight for group in batch.groups for s in group]


def by_level(prompts, completions, log_extra, level=None, **_):
    """Held-out problems are solved always if their level is odd, and otherwise never."""
    return [float(n % 2) for n in level] if level else digits(completions, log_extra)


if __name__ == "__main__":
    model, out = sys.argv[1], Path(sys.argv[2])
    # Each process gets one and a half groups, and 5 × 3 evaluation samples do not divide by 2.
    args = config(out, per_device_train_batch_size=6, ddp_backend="gloo")
    trainer = Watched(model, by_level, args, TRAIN, method="maxrl+edas+bbg")
    trainer.add_callback(PassAtKCallback(trainer, HELD_OUT, samples=3))
    trainer.train()
    (out / f"batches-{args.process_index}.json").write_text(json.dumps(trainer.batches))
