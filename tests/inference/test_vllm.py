"""With a real vLLM, where one is installed. Its engine takes a process, so each run has one."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import tiny
from transformers import GenerationConfig

from outrider.storage import read_rows

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, ""), (1, "--lora.rank 4"), (2, ""), (2, "--vllm.tensor-parallel 2 --method dars")],
)
def test_its_logprobs_follow_the_weights(tmp_path, ranks, flags):
    model = tiny.save_model(tmp_path / "model", hidden_size=256, initializer_range=0.05)
    GenerationConfig(do_sample=True, top_k=2, repetition_penalty=3.0).save_pretrained(model)
    (data := tmp_path / "data.jsonl").write_text('{"question": "1 + 1"}\n{"question": "2 + 3"}\n')
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node {ranks}"
    command = (
        f"{launcher if ranks > 1 else ''} -m outrider train --model {model} --data {data} "
        f"--eval-data {data} --eval-stop 7 --reward {tiny.__file__}:digits --out {tmp_path}/run "
        f"--sampler vllm --precision fp32 --temperature 0.7 --max-new-tokens 8 --steps 4 --lr 3e-4 "
        f'--prompts-per-step 4 --vllm.options {{"enforce_eager":true}} {flags}'
    )
    subprocess.run([sys.executable, *command.split()], check=True, timeout=900)
    steps = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert max(step["logprob_gap"] or 0 for step in steps) < 1e-3
    before, after = read_rows(tmp_path / "run" / "evals.jsonl")
    assert after["avg"] > before["avg"] + 0.1
