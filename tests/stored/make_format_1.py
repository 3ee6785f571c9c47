"""Write format-1.tar.gz: small runs, evaluations, a study and a repertoire of format version 1.

Run it with the source and the tests of commit d87e0f6 on PYTHONPATH.
"""

import json
import os
import shutil
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import repertoires
import tiny

import outrider

ARCHIVE = Path(__file__).resolve().with_name("format-1.tar.gz")
REWARDS = """
def digits(completions):
    return [float(sum(map(str.isdigit, text)) >= 2) for text in completions]

def count(completions):
    return [sum(map(str.isdigit, text)) / 2 for text in completions]

def short(completions):
    return [float(len(text) < 8) for text in completions]
"""
STUDY = """
model = "model"
data = "problems/train.jsonl"
eval_data = "problems/test.jsonl"
reward = "rewards.py:count"
methods = ["maxrl"]
total_tokens = 200
seeds = 2
evaluations = 1
max_new_tokens = 8
prompts_per_step = 2
eval_samples = 4
precision = "fp32"
lr = 1e-3
"""
SAMPLING = {"model": "model", "max_new_tokens": 8, "precision": "fp32", "device": "cpu"}
TRAINING = {"prompts_per_step": 3, "group_size": 4, "lr": 1e-3, "eval_samples": 4, "eval_every": 2}
RUNS = {
    "default": {"data": "problems/train.jsonl", "reward": "rewards.py:digits"},
    # The first reward decides, and heldout.jsonl and two test problems are trained on.
    "guessed": {
        "data": "problems",
        "reward": ["rewards.py:count", "rewards.py:short"],
        "method": "dars",
        "dars": {"cap": 8},
        "lora": {"rank": 2},
    },
}


def store():
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tiny.save_model("model", **shape, num_attention_heads=2, num_key_value_heads=1)
    Path("rewards.py").write_text(REWARDS)
    Path("study.toml").write_text(STUDY)
    Path("problems").mkdir()
    for name, numbers in {"train": range(7), "heldout": range(20, 22), "test": range(5, 9)}.items():
        rows = (json.dumps({"question": f"{i} + {i} =", "answer": 2 * i}) for i in numbers)
        Path(f"problems/{name}.jsonl").write_text("\n".join(rows))

    continued = {}
    for name, own in RUNS.items():
        settings = SAMPLING | TRAINING | own | {"eval_data": "problems/test.jsonl"}
        outrider.train(out=f"runs/{name}", steps=2, **settings)
        whole = outrider.train(out="whole", steps=4, **settings)
        continued[name] = {
            **{key: [row[key] for row in whole.metrics] for key in ("accuracy", "grad_norm")},
            "pass@1": [each.pass_at[1] for each in whole.evaluations],
        }
        shutil.rmtree("whole")
    Path("continued.json").write_text(json.dumps(continued))

    settings = SAMPLING | {"data": "problems/test.jsonl", "reward": "rewards.py:count"}
    outrider.evaluate(out="runs/eval", samples=4, **settings)
    rows = [{"question": q, "answer": 1, "responses": ["1", "2"]} for q in "abc"]
    outrider.evaluate(out="runs/responses", responses=rows)
    outrider.run_study("study.toml", out="runs/study")
    repertoires.forged("model", Path("runs/repertoire"))


def anonymous(member):
    if member.name.endswith((".html", ".log", ".lock", "__pycache__")):
        return None
    return member


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store()
        with tarfile.open(ARCHIVE, "w:gz") as archive:
            archive.add(".", filter=anonymous)
