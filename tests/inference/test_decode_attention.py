import os
import subprocess
import sys

import pytest
import tiny
import torch

from outrider.inference.kv_cache import DecodeRows
from outrider.inference.numba_attention import numba_attention
from outrider.inference.stock_attention import stock_attention
from outrider.models.attention import Layer


@pytest.mark.parametrize("kind", ["numba", "stock", "triton"])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (70, 2.0)])
def test_scattered_rows_of_any_length_equal_dense_attention(kind, window, softcap, monkeypatch):
    attention, device = numba_attention if kind == "numba" else stock_attention, "cpu"
    if kind == "triton":
        kernels = pytest.importorskip("outrider.inference.triton_attention")
        monkeypatch.setattr(kernels, "MOST_PARTS", 2)
        attention, device = kernels.triton_attention, tiny.DEVICES[-1]
    torch.manual_seed(0)
    table = torch.randperm(1200).view(4, 300).int()
    lanes, positions = torch.tensor([3, 0, 1]), torch.tensor([0, 64, 299])
    query, whole = torch.randn(3, 6, 24), torch.randn(2, 1200, 2, 24)
    (keys, values), newest, cache = whole, table[lanes, positions].long(), whole.clone()
    cache[:, table[2]] = cache[:, newest] = torch.nan  # memory that was never written
    rows = DecodeRows(*(x.to(device) for x in (table, lanes, positions, newest)))
    *inputs, cache = (x.to(device) for x in (query, keys[newest], values[newest], cache))
    output = attention(Layer(0.3, window, softcap), rows, *inputs, cache)
    assert cache.cpu()[:, newest].equal(whole[:, newest])

    for row in range(3):
        slots = table[lanes[row], : positions[row] + 1][-(window or 300) :]
        key, value = (x[slots].repeat_interleave(3, dim=1) for x in (keys, values))
        scores = 0.3 * torch.einsum("hd,thd->ht", query[row], key)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        expected = torch.einsum("ht,thd->hd", scores.softmax(-1), value)
        torch.testing.assert_close(output[row].cpu(), expected, atol=1e-5, rtol=1e-4)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from outrider.models.attention import Layer
from outrider.inference import triton_attention as kernels

def shared_memory(kernel, types, constants):
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32)).metadata.shared

shared_memory(kernels.store_token, ["*bf16"] * 4 + ["*i64"], {"WIDTH": 192, "BLOCK": 256})
sizes = {"SIZE": 96, "SIZE_BLOCK": 128, "PART_BLOCK": 16}
shared_memory(kernels.combine_parts, ["*fp32", "*fp32", "*bf16", "i32"], sizes)
constants = kernels.kernel_constants(Layer(1.0, 512, 50.0), repeats=6, size=128)
types = ["*bf16"] * 3 + ["*i32", "*i64", "*i64", "*fp32", "*fp32", "i32", "fp32"]
print(shared_memory(kernels.attend_part, types, constants))
"""


def test_the_kernel_compiles_for_a_gpu_without_one():
    """The interpreter accepts code that the compiler refuses."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    shared_memory = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment)
    assert 0 < int(shared_memory) <= 64 << 10


THREADS = """
import torch
from outrider.inference.numba_attention import numba, share_threads
share_threads()
print(torch.get_num_threads(), numba.get_num_threads())
"""


def test_the_cpu_kernel_keeps_to_the_threads_that_the_user_allows():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", THREADS], env=environment) == b"1 1\n"
