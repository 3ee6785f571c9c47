import functools
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

import tiny

import outrider

torch.set_num_threads(1)  # tiny tensors gain nothing from more


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def save(family):
        return tiny.save_model(tmp_path_factory.mktemp(family), family)

    return save


@pytest.fixture
def llama(model_of):
    return model_of("llama")


@pytest.fixture
def train(llama, tmp_path):
    """`outrider.train` with settings small enough to take a moment."""

    def run(out="run", **settings):
        small = {
            "model": llama,
            "data": [{"question": f"{i} + {i} =", "answer": 2 * i} for i in range(7)],
            "reward": tiny.digits,
            "steps": 2,
            "prompts_per_step": 3,
            "group_size": 4,
            "max_new_tokens": 8,
            "lr": 1e-3,
            "precision": "fp32",
            "device": "cpu",
        }
        return outrider.train(out=tmp_path / out, **small | settings)

    return run


@pytest.fixture
def evaluate(llama, tmp_path):
    """`outrider.evaluate` in the same way."""

    def run(out="eval", **settings):
        usual = {"model": llama, "data": tiny.HELD_OUT, "reward": tiny.digits, "max_new_tokens": 8}
        usual |= {"samples": 8, "split_by": "", "precision": "fp32", "device": "cpu"}
        return outrider.evaluate(out=tmp_path / out, **usual | settings)

    return run


@pytest.fixture
def pretend_gpu():
    """A pretend GPU, for a test that plants a fault in the device or counts its transfers."""
    from pretend_cuda import pretend_cuda

    with pretend_cuda() as device:
        yield device


@pytest.fixture
def gpu(request, monkeypatch):
    """The machine's GPU if it has one, and else a pretend one."""
    if torch.cuda.is_available():
        from real_cuda import RealGpu

        return RealGpu(monkeypatch)
    return request.getfixturevalue("pretend_gpu")
