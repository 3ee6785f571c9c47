"""The state of the pretend device: which storages it holds, and what has been asked of it."""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

CUDA = torch.device("cuda", 0)


def tensors_in(value):
    """Return the tensors in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return tensors_in(list(value.values())) if isinstance(value, dict) else []


def map_nested(function, kind, value):
    """Apply `function` to each instance of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_nested(function, kind, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_nested(function, kind, each) for key, each in value.items()}
    return value


def on_device(tensor):
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_device")


def resize(storage, size):
    """Resize a storage in place, which is how FSDP frees gathered weights and gets them back."""
    if block := getattr(storage, "on_device", None):
        block.resize(size)
    return torch._C.StorageBase.resize_(storage, size)


@contextmanager
def on_host():
    """Run plain PyTorch, unseen by the device, as the inside of a kernel does."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        yield


class Device:
    def __init__(self, capacity, hollow, hopper):
        self.capacity, self.hollow, self.hopper = capacity, hollow, hopper
        self.used = self.peak = 0
        self.counts = Counter()
        """The numbers of transfers, captures, replays and launches of each special kernel."""
        self.capture = None
        self.placing = None
        """True or False while a tensor is made on a named device."""
        self.computing = False
        """True inside a call on the device's tensors, where PyTorch makes helper tensors there."""
        self.watcher = None
        """Called after each allocation, with the operator and an output's shape and dtype."""

    def place(self, tensor):
        """Put a tensor's storage on the device, and return whether it was not there yet."""
        storage = tensor.untyped_storage()
        if tensor.is_meta or hasattr(storage, "on_device"):
            return False
        storage.on_device = block = Block(self, storage.nbytes())
        weakref.finalize(storage, block.free).atexit = False
        return True

    def allocate(self, size):
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)

    def release(self, size):
        self.used -= size

    def wait(self, reason):
        """Count an event for which the host waits. None is allowed during a capture."""
        if self.capture:
            raise RuntimeError(f"operation not permitted when stream is capturing ({reason})")
        self.counts[reason] += 1

    @contextmanager
    def setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


class Block:
    """The memory of one storage. It comes from a graph's pool during a capture."""

    def __init__(self, device, size):
        self.device, self.owner = device, device.capture.pool if device.capture else device
        self.owner.allocate(size)
        self.size = size

    def resize(self, size):
        self.owner.allocate(size)
        if size and self.device.watcher:
            self.device.watcher("resize", (size,), torch.uint8)
        self.owner.release(self.size)
        self.size = size

    def free(self):
        self.owner.release(self.size)


class Pool:
    """The private memory of CUDA graphs. It keeps all that it ever held, until they are gone."""

    def __init__(self, device):
        self.device, self.used, self.reserved = device, 0, 0

    def allocate(self, size):
        growth = max(0, self.used + size - self.reserved)
        self.device.allocate(growth)
        self.used, self.reserved = self.used + size, self.reserved + growth

    def release(self, size):
        self.used -= size

    def __del__(self):
        self.device.release(self.reserved)
