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
from torch.distributed.tensor import DTensor, distribute_tensor

from outrider import distributed
from outrider.models.compiler import decoder_layers
from outrider.models.hardware import Hardware


class Root(nn.Module):
    """The FSDP root: it owns the parameters that are outside the decoder layers.

    They stay unsharded from a forward pass until its backward pass, so the output layer's weight
    can be used in between.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        """Call `work`, so that FSDP's hooks run around it."""
        return work()


def shard(model: nn.Module, hardware: Hardware, offload: bool) -> Root:
    """Shard the model with FSDP2, and return its root.

    It goes layer by layer, so that the unsharded model is never on a GPU, nor anywhere in fp32.
    """
    options: dict[str, Any] = {
        "mesh": init_device_mesh(hardware.device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(hardware.dtype, hardware.master, None, False),
    }
    if offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=hardware.cuda)
    root: Any = Root(model)
    layers = decoder_layers(model)
    for module in *layers, root:
        for weight in module.parameters():
            if weight.requires_grad and weight.dtype != hardware.master:
                weight.data = weight.data.to(hardware.master)
        unit: Any = fully_shard(module, reshard_after_forward=module is not root, **options)
        # The loss normaliser already covers all ranks, so gradients are summed, not averaged.
        # A single rank would make one more fp32 copy of the gradients, to divide them by 1.
        if dist.get_world_size() > 1:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
    # FSDP takes the gradients' dtype from the weights that are trainable in the first pass. That
    # must not be the reference model's pass, in which peft freezes the adapters.
    with torch.no_grad():
        root(lambda: None)
    root.reshard()
    return root


def copy_into(sharded: Any, weight: Tensor) -> None:
    """Overwrite this rank's slice of a sharded tensor, from a sharded or an unsharded one."""
    if not isinstance(weight, DTensor):
        mesh, placements = sharded.device_mesh, sharded.placements
        weight = distribute_tensor(weight, mesh, placements, src_data_rank=None)
    sharded.to_local().copy_(weight.to_local())


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Save sharded tensors as safetensors, since DCP's default format has pickled metadata."""
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=distributed.group())
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> set[str]:
    """Load in place those of `tensors` that the folder has, and return their names.

    The folder may have been saved with any number of ranks.
    """
    reader = dcp.HuggingFaceStorageReader(str(folder))
    stored = tensors.keys() & reader.read_metadata().state_dict_metadata.keys()
    with torch.no_grad(), warnings.catch_warnings():
        # Each process loads on its own, which is intended.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load({name: tensors[name] for name in stored}, storage_reader=reader, no_dist=True)
    return stored
