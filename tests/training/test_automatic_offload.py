import subprocess
import sys
from pathlib import Path

# It sets up a process group, so it runs in a process of its own.
SCRIPT = """
import sys, tiny, torch, outrider
from safetensors.torch import load_file
from outrider.rollouts import runtime
from outrider.training.logprobs import OutputLayer

def train(out):
    run = outrider.train(
        model=sys.argv[1], out=f"{sys.argv[2]}/{out}", data=tiny.HELD_OUT, reward=tiny.digits,
        steps=2, prompts_per_step=3, max_new_tokens=8, lr=1e-3, token_budget=60, precision="fp32",
        device="cpu",
    )
    return load_file(run.model / "model.safetensors")

expected, choose, calls = train("plain"), runtime.choose_budgets, iter(range(10_000))
inputs_grad = OutputLayer._inputs_grad

def failing(*arguments):
    if next(calls) == 1:
        raise torch.OutOfMemoryError
    return inputs_grad(*arguments)

runtime.choose_budgets = lambda memory: choose(memory)._replace(offload=True)
OutputLayer._inputs_grad = failing
torch.testing.assert_close(train("offloaded"), expected, atol=2e-5, rtol=0)
"""


def test_offloading_that_nobody_asked_for_trains_and_survives_a_retry(llama, tmp_path):
    command = [sys.executable, "-c", SCRIPT, llama, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = done.stdout + done.stderr
    assert "this run uses --offload" in said and "ran out of memory" in said
