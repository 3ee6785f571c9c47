"""A linear layer whose weight is converted once per sampling phase, not once per token."""

import torch
from torch import Tensor, nn

from outrider.models.hardware import Hardware

TYPICAL_ROWS = 64


class InferenceLinear(nn.Module):
    """A frozen `nn.Linear` whose weight is already in the compute dtype.

    On x86 the weight is also packed for oneDNN, which is up to 3 times faster on a few rows.
    """

    def __init__(self, linear: nn.Linear, hardware: Hardware) -> None:
        super().__init__()
        self.dtype = hardware.dtype
        self.weight = linear.weight.detach().to(self.dtype)
        self.bias = None if linear.bias is None else linear.bias.detach().to(self.dtype)
        self.packed = not hardware.cuda and _can_pack(self.dtype)
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROWS)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer in the compute dtype."""
        x = x.to(self.dtype)
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return nn.functional.linear(x, self.weight, self.bias)


def _can_pack(dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (x86 and torch.backends.mkldnn.is_available()):
        return False
    bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or bf16
