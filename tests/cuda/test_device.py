"""Planted faults, each of which the pretend device must catch."""

import pytest
import torch
from pretend_cuda import pretend_cuda
from torch.nn.attention.varlen import varlen_attn

from outrider.inference import triton_attention


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def flash(size=8, dtype=torch.bfloat16, starts=torch.int32, longest=4):
    x, edges = ones(4, 2, size, dtype=dtype), torch.tensor([0, 4], dtype=starts, device="cuda")
    return varlen_attn(x, x, x, edges, edges, longest, longest, scale=1.0, window_size=(-1, 0))


def replay_after_free():
    inputs = [ones(3)]
    graph, _ = captured(lambda: inputs[0] * 2)
    inputs[0] = ones(3)
    graph.replay()


def mixed_in_backward():
    x = ones(3, requires_grad=True)
    x.register_hook(lambda grad: grad * torch.ones(3))
    (x * 2).sum().backward()


def read_after_resize():
    x = ones(3)
    x.untyped_storage().resize_(0)
    x.sum()


def store(keys):
    cache = ones(4, 2, 2)
    triton_attention.store_token[(2,)](keys, keys, cache, cache, torch.arange(2, device="cuda"))


FAULTS = {
    "mixed devices": (lambda: ones(3) + torch.ones(3), "same device"),
    "mixed devices in a backward pass": (mixed_in_backward, "same device"),
    "a device's index into the host": (lambda: torch.ones(3)[ones(1).long()], "same device"),
    "a gradient on the host": (lambda: setattr(ones(3), "grad", torch.ones(3)), "same device"),
    "pinning the device's memory": (lambda: ones(3).pin_memory(), "can be pinned"),
    "a read of an emptied storage": (read_after_resize, "illegal memory access"),
    "too large a resize": (lambda: ones(1).untyped_storage().resize_(2_000_000), "out of memory"),
    "numpy": (lambda: ones(3).numpy(), "can't convert"),
    "a read in a capture": (lambda: captured(lambda: int(ones(1))), "capturing"),
    "a list in a capture": (lambda: captured(lambda: ones(2).tolist()), "capturing"),
    "a copy in a capture": (lambda: captured(lambda: torch.ones(2).cuda()), "capturing"),
    "a mask in a capture": (lambda: captured(lambda: ones(2)[ones(2) > 0]), "capturing"),
    "a replay over freed memory": (replay_after_free, "freed"),
    "FlashAttention in fp32": (lambda: flash(dtype=torch.float32), "16 bits"),
    "an odd head size": (lambda: flash(size=12), "head size"),
    "int64 lengths": (lambda: flash(starts=torch.int64), "int32"),
    "too low a maximum length": (lambda: flash(longest=3), "add up"),
    "a host pointer in Triton": (lambda: store(torch.ones(2, 2, 2)), "Pointer"),
    "a strided tensor in Triton": (lambda: store(ones(2, 2, 2).mT), "dense"),
    "too much memory": (lambda: [ones(100_000) for _ in range(3)], "out of memory"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    work, message = FAULTS[fault]
    with pretend_cuda(gb=0.001), pytest.raises((RuntimeError, TypeError), match=message):
        work()


def test_the_same_calls_pass_without_their_faults(pretend_gpu):
    assert flash().is_cuda
    store(ones(2, 2, 2))
    assert (ones(3) + torch.tensor(1.0)).cpu().numpy().tolist() == [2, 2, 2]


def test_a_capture_runs_nothing_and_a_replay_reads_the_current_inputs(pretend_gpu):
    state, step = ones(2), ones(2)
    graph, doubled = captured(lambda: state.add_(step) * 2)
    assert state.tolist() == [1, 1] and doubled.isnan().all()
    step.fill_(5)
    graph.replay()
    assert state.tolist() == [6, 6] and doubled.tolist() == [12, 12]


@pytest.mark.parametrize("hollow", [False, True])
def test_memory_follows_storages_and_a_graph_keeps_its_pool(hollow):
    with pretend_cuda(hollow=hollow) as gpu:
        x = ones(1000)
        view, y = x[:10], x + 1
        del x, y
        assert (gpu.used, gpu.peak) == (4000, 8000)
        graph = captured(lambda: (view * 2).sum())[0]
        assert gpu.used == 4000 + 40 + 4
        del graph
        assert gpu.used == 4000
        for size in 0, 6000:
            view.untyped_storage().resize_(size)
            assert gpu.used == size
        view = None
        assert gpu.used == 0
