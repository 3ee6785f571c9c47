"""FSDP2: each rank holds a slice of every weight, its gradient and its moments."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from outrider import distributed
from outrider.models.hardware import Hardware


class Root(nn.Module):
    """Holds what no layer does. That stays whole from a forward pass until its backward pass,
    so the output layer's weight can be used in between."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def shard(model: nn.Module, hardware: Hardware, offload: bool) -> Root:
    """Layer by layer, so that the whole model is never on a device, or anywhere in fp32."""
    options: dict[str, Any] = {
        "mesh": init_device_mesh(hardware.device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(hardware.dtype, hardware.master, None, False),
        **({"offload_policy": CPUOffloadPolicy(pin_memory=hardware.cuda)} if offload else {}),
    }
    root = Root(model)
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    for module in *layers, root:
        for weight in module.parameters():
            if weight.requires_grad and weight.dtype != hardware.master:
                weight.data = weight.data.to(hardware.master)
        unit: Any = fully_shard(module, reshard_after_forward=module is not root, **options)
        # The loss is already over the whole batch's divisor.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return root


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """As safetensors: the usual format of torch.distributed.checkpoint has pickled metadata."""
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=distributed.group())
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> set[str]:
    """Fill those that the folder has, however it was sharded, and return their names."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    stored = tensors.keys() & reader.read_metadata().state_dict_metadata.keys()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "torch.distributed is disabled"
        )  # one process loads alone
        dcp.load({name: tensors[name] for name in stored}, storage_reader=reader, no_dist=True)
    return stored
