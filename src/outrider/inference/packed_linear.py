"""Linear layers on x86 whose weights are in oneDNN's layout, through PyTorch's own operators."""

from typing import Any

import torch
from torch import Tensor, nn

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


class PackedExperts(nn.Module):
    """Takes the place of a layer's experts, each of which sees only a few rows while decoding."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate = experts._apply_gate
        self.first, self.second = (
            [pack(weight) for weight in stacked.data]
            for stacked in (experts.gate_up_proj, experts.down_proj)
        )
        del experts.gate_up_proj, experts.down_proj

    @staticmethod
    def suits(module: nn.Module) -> bool:
        """Return whether a module is `transformers`' usual experts: gated, and with no extras."""
        extras = "has_bias", "is_transposed", "has_post_expert_norm"
        return getattr(module, "has_gate", False) and not any(getattr(module, x, 0) for x in extras)

    @torch.compiler.disable
    def forward(self, states_TD: Tensor, chosen_TK: Tensor, shares_TK: Tensor) -> Tensor:
        """Return the sum of each token's K chosen experts' outputs, weighted by their shares."""
        experts, order = chosen_TK.flatten().sort(stable=True)
        used, counts = (x.tolist() for x in experts.unique_consecutive(return_counts=True))
        tokens = order // chosen_TK.shape[1]

        def by_expert(x: Tensor, weights: list[Tensor]) -> Tensor:
            parts = zip(x.to(weights[0].dtype).split(counts), used, strict=True)
            return torch.cat([packed_linear(part, weights[e], None) for part, e in parts])

        inner = self.gate(by_expert(states_TD.index_select(0, tokens), self.first))
        outputs = by_expert(inner, self.second).index_select(0, order.argsort())
        weighted = outputs.unflatten(0, chosen_TK.shape) * shares_TK[:, :, None]
        return weighted.sum(1).to(states_TD.dtype)
