"""Multimodal models, experts and saved adapters on two ranks. Under torchrun, this trains them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import policies
import tiny
import torch
from safetensors.torch import load_file

import outrider
from outrider import distributed

RUNS = {"qwen3_5": {}, "adapter": {"loss": {"kl": 0.5}}, "qwen3_moe": {"lora": {"rank": 2}}}


def train(folder, out, name, steps):
    data = [{"question": f"{i} + {i} ="} for i in range(5)]
    settings = {"prompts_per_step": 2, "group_size": 6, "max_new_tokens": 8, "lr": 1e-3}
    settings |= {"precision": "fp32", "device": "cpu", "resume": True, "quiet": True} | RUNS[name]
    return outrider.train(
        model=folder / name, data=data, reward=tiny.digits, out=out / name, steps=steps, **settings
    )


def test_a_run_that_resumes_on_two_ranks_equals_that_of_one_process(tmp_path):
    for family in "qwen3_5", "qwen3_moe", "gemma3":
        tiny.save_model(tmp_path / family, family)
    targets = r".*language_model.*[qv]_proj"
    policies.save_adapter(tmp_path / "adapter", tmp_path / "gemma3", target_modules=targets)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--master-addr 127.0.0.1 --master-port {probe.getsockname()[1]}"
    launcher = f"-m torch.distributed.run --local-addr 127.0.0.1 {address} --nproc-per-node 2"
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")])
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    command = [sys.executable, *launcher.split(), __file__, tmp_path]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=600)
    for name in RUNS:
        alone, spread = train(tmp_path, tmp_path / "alone", name, 2), tmp_path / "spread" / name
        assert all(step["grad_norm"] for step in alone.metrics)
        expected = load_file(alone.model / "model.safetensors")
        for folder in spread / "model", outrider.export(spread, out=tmp_path / f"{name}-exported"):
            found = load_file(folder / "model.safetensors")
            # AdamW turns rounding in a gradient near zero into a step of any size.
            assert found.keys() == expected.keys()
            errors = torch.cat([(found[key] - expected[key]).abs().flatten() for key in found])
            assert errors.quantile(0.999) < 1e-5


if __name__ == "__main__":
    torch.set_num_threads(1)
    with distributed.joined("cpu", 120):
        for name in RUNS:
            for steps in 1, 2:
                train(Path(sys.argv[1]), Path(sys.argv[1], "spread"), name, steps)
