"""A pretend CUDA device, on which the CUDA branches run unchanged on a CPU.

Tensors stay in the host's memory, and those "on the device" have a mark on their storage. The
device enforces CUDA's rules: no mixing of devices, no waiting for the device during a capture, no
replay over freed memory, the argument checks of FlashAttention, and a limit on memory. It does not
have real kernels, concurrent streams, the caching allocator or NCCL. PyTorch's own FSDP2 runs on it
with one rank, which needs no collective.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns as checkpoint_checks

from pretend_cuda import kernels
from pretend_cuda.device import Device, Pool, resize
from pretend_cuda.graphs import Graph, capturing
from pretend_cuda.operators import Operators
from pretend_cuda.python_api import PythonApi
from pretend_cuda.streams import Event, Stream


class _Autocast(torch.autocast):
    def __init__(self, device_type, *arguments, **options):
        super().__init__("cpu" if device_type == "cuda" else device_type, *arguments, **options)


@contextmanager
def _without_nccl():
    """Start process groups with their gloo half only, and end them with the device."""
    from outrider import distributed

    start, had_group = dist.init_process_group, dist.is_initialized()

    def start_gloo(backend, **options):
        assert backend == "cpu:gloo,cuda:nccl" and options["world_size"] == 1
        start("gloo", **options)

    try:
        with patch.object(dist, "init_process_group", start_gloo):
            yield
    finally:
        if dist.is_initialized() and not had_group:
            distributed._leave(started_here=True)


@contextmanager
def pretend_cuda(gb=80.0, capability=(9, 0), hollow=False) -> Iterator[Device]:
    """Give the process one GPU. On a `hollow` one, tensors have sizes but nothing is computed."""
    # These decide at import whether there is a GPU, and must not remember that there was.
    import peft  # noqa: F401

    if find_spec("bitsandbytes"):
        import bitsandbytes  # noqa: F401
    import outrider.models.sharding
    import outrider.training.run  # noqa: F401
    from outrider.inference import triton_attention

    device = Device(gb * 1e9, hollow, hopper=capability[0] in (9, 10))
    properties = SimpleNamespace(
        major=capability[0], minor=capability[1], total_memory=int(gb * 1e9), name="pretend",
        memory_clock_rate=2_619_000, memory_bus_width=5120,
    )  # fmt: skip
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "is_initialized": lambda: True,
        "_lazy_init": lambda: None,
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: properties,
        "is_bf16_supported": lambda **_: capability >= (8, 0),
        "empty_cache": lambda: None,
        "synchronize": lambda *_: device.wait("synchronize"),
        "mem_get_info": lambda *_: (int(device.capacity - device.used), int(device.capacity)),
        "max_memory_reserved": lambda *_: device.peak,
        "current_stream": lambda *_: Stream(),
        "Stream": Stream,
        "Event": Event,
        "stream": lambda _: nullcontext(),
        "is_current_stream_capturing": lambda: device.capture is not None,
        "graph_pool_handle": partial(Pool, device),
        "CUDAGraph": partial(Graph, device),
        "graph": capturing,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **functions))
        stack.enter_context(patch.object(torch.accelerator, "current_stream", lambda *_: Stream()))
        stack.enter_context(_without_nccl())
        stack.enter_context(patch.object(torch.UntypedStorage, "resize_", resize))
        stack.enter_context(patch.object(torch, "autocast", _Autocast))
        stack.enter_context(patch.multiple(triton_attention, **kernels.triton_kernels(device)))
        # Checkpointing would read `.device` once inside PythonApi and once outside it.
        stack.enter_context(patch.dict(checkpoint_checks, default=lambda x: (x.shape, x.dtype)))
        stack.enter_context(PythonApi(device))
        stack.enter_context(Operators(device))
        yield device
