import os
import subprocess
import sys

import pytest
import tiny
import torch

from outrider.inference.sparse_attention import SparseAttention
from outrider.models.attention import Layer


@pytest.mark.parametrize("kind", ["sparse", "triton"])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (70, 2.0)])
def test_scattered_rows_of_any_length_equal_dense_attention(kind, window, softcap, monkeypatch):
    attention, device = SparseAttention, "cpu"
    if kind == "triton":
        kernels = pytest.importorskip("outrider.inference.triton_attention")
        monkeypatch.setattr(kernels, "MOST_PARTS", 2)
        attention, device = kernels.TritonAttention, tiny.DEVICES[-1]
    torch.manual_seed(0)
    table = torch.randperm(1200).view(4, 300).int()
    lanes, positions = torch.tensor([3, 0, 1]), torch.tensor([0, 64, 299])
    query, keys, values = torch.randn(3, 6, 24), *torch.randn(2, 1200, 2, 24)
    keys[table[2]] = values[table[2]] = torch.nan  # memory that was never written
    attend = attention(*(x.to(device) for x in (table, lanes, positions)))
    output = attend(Layer(0, 0.3, window, softcap), *(x.to(device) for x in (query, keys, values)))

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
from outrider.inference.triton_attention import attend_part, kernel_constants

constants = kernel_constants(Layer(0, 1.0, 512, 50.0), repeats=6, size=128)
types = ["*bf16"] * 3 + ["*i32", "*i64", "*i64", "*fp32", "*fp32", "i32", "fp32"]
signature = dict(zip(attend_part.arg_names, types + ["constexpr"] * len(constants), strict=True))
source = triton.compiler.ASTSource(attend_part, signature, constants)
print(triton.compile(source, GPUTarget("cuda", 90, 32)).metadata.shared)
"""


def test_the_kernel_compiles_for_a_gpu_without_one():
    """The interpreter accepts code that the compiler refuses."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    shared_memory = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment)
    assert 0 < int(shared_memory) <= 64 << 10
