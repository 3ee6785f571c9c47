"""Base models whose linear layers are held in 4 bits by bitsandbytes, as in QLoRA."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from outrider.models.architecture import tower_names
from outrider.models.working_weights import matrices

logger = logging.getLogger(__name__)


def nf4_config(skeleton: PreTrainedModel) -> BitsAndBytesConfig:
    """Return the config that quantises the linear layers of the model's text decoder."""
    head = skeleton.get_output_embeddings()
    kept = [name for name, module in skeleton.named_modules() if module is head]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=kept + tower_names(skeleton),
    )


def quantised_layers(model: nn.Module) -> dict[str, Any]:
    """Return the model's 4-bit layers by name."""
    return {name: m for name, m in model.named_modules() if "quant_state" in vars(m)}


def compute_in(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, Tensor]:
    """Make a 4-bit model compute in `dtype`, and return the weights that this rounds, as they were.

    The model is quantised from its weights as they are stored, so that it is the same model at
    every precision.
    """
    for layer in quantised_layers(model).values():
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
        layer.compute_type_is_set = True
        # On a CPU, bitsandbytes would rewrite the weight in a layout that has no backward pass.
        layer.support_avx512bf16_for_cpu = False
    stored, exact = model.get_input_embeddings().weight.dtype, {}
    for name, weight in model.named_parameters():
        if weight.dtype == stored != dtype and not hasattr(weight, "quant_state"):
            if dtype == torch.bfloat16:
                exact[name] = weight.data.cpu()
            weight.data = weight.data.to(dtype)
    if experts := sum(weight.numel() for *_, weight in matrices(model) if weight.ndim == 3):
        logger.warning(
            f"bitsandbytes cannot quantise fused experts, so {experts:,} of this model's "
            f"{model.num_parameters():,} parameters stay in full precision."
        )
    return exact


def dequantised(layer: Any) -> Tensor:
    """Return a 4-bit layer's weight in fp32, in the layout of the layer that it replaced."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = layer.weight.quant_state
    in_fp32 = QuantState(
        state.absmax, state.shape, state.code, state.blocksize, state.quant_type, torch.float32,
        state.offset, state.state2,
    )  # fmt: skip
    weight = dequantize_4bit(layer.weight.data, in_fp32).view(state.shape)
    return weight.T.contiguous() if getattr(layer, "source_cls", None) is Conv1D else weight


class FourBitView(nn.Module):
    """A 4-bit layer and its LoRA adapter for sampling. It computes with the learner's own tensors.

    The adapter stays separate, since merging it would need the weight in full precision.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        from bitsandbytes import matmul_4bit

        adapted = hasattr(layer, "lora_A")
        base = layer.base_layer if adapted else layer
        self.product, self.dtype = matmul_4bit, base.compute_dtype
        self.packed, self.state = base.weight.data, base.weight.quant_state
        self.bias = None if base.bias is None else base.bias.data.to(self.dtype)
        self.factors = (
            [x["default"].weight.data for x in (layer.lora_A, layer.lora_B)] if adapted else []
        )
        self.scaling = layer.scaling["default"] if adapted else 0

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        output = self.product(x.to(self.dtype), self.packed, self.state, bias=self.bias)
        if not self.factors:
            return output
        a, b = self.factors
        update = nn.functional.linear(nn.functional.linear(x.to(a.dtype), a), b)
        return output.add(update, alpha=self.scaling).to(self.dtype)
