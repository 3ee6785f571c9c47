"""Linear layers on x86 whose weights are in oneDNN's layout, through PyTorch's own operators."""

import torch
from torch import Tensor

from outrider.models.compiler import opaque
from outrider.models.hardware import Hardware

TYPICAL_ROWS = 64


def can_pack(hardware: Hardware) -> bool:
    """Return whether oneDNN has products for this processor and dtype."""
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if hardware.cuda or not (x86 and torch.backends.mkldnn.is_available()):
        return False
    bf16 = hardware.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return hardware.dtype == torch.float32 or bf16


def pack(weight: Tensor) -> Tensor:
    """Return a copy of a linear layer's weight for `packed_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)


# Inductor can call this operator only with a weight that is a constant of the graph.
@opaque(lambda x, weight, bias=None: x.new_empty(*x.shape[:-1], weight.shape[0]))
def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return x · weightᵀ + bias."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
