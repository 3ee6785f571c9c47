"""CUDA graphs. A capture has no effect, and a replay repeats its operators on the same memory."""

import weakref
from contextlib import contextmanager

import torch
from torch import Tensor

from pretend_cuda.device import Pool, map_nested, on_device, on_host, tensors_in


class _Address:
    """Where a tensor was, without keeping its memory alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if self.storage() is None:
            raise RuntimeError("A CUDA graph uses memory that has been freed.")
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Graph:
    def __init__(self, device):
        self.device, self.pool, self.steps = device, None, []
        self.own = {}
        """The storages that were made during the capture, by their ids."""
        self.overwritten = {}
        """Each other storage that the capture wrote to, with a copy from before."""

    def record(self, kernel, arguments, options, written):
        """Note an operator. It runs to give its outputs' shapes, and `finish` undoes that."""
        for storage in (each.untyped_storage() for each in written):
            if id(storage) not in self.own and id(storage) not in self.overwritten:
                self.overwritten[id(storage)] = storage, storage.clone()
        result = kernel(*arguments, **options)
        for tensor in tensors_in(result):
            if not on_device(tensor):
                self.own[id(tensor.untyped_storage())] = tensor.untyped_storage()
        # A scalar on the host is a constant of the graph.
        inputs = map_nested(
            lambda x: _Address(x) if on_device(x) else x.clone(), Tensor, [arguments, options]
        )
        self.steps.append((kernel, inputs, list(map(_Address, tensors_in(result)))))
        return result

    def finish(self):
        """Leave memory as a real capture does: unchanged, and with nothing useful in its own."""
        with on_host():
            while self.overwritten:
                storage, before = self.overwritten.popitem()[1]
                storage.copy_(before)
            for storage in self.own.values():
                storage.fill_(0xFF)

    def replay(self):
        self.device.counts["replay"] += 1
        with on_host():
            for kernel, inputs, outputs in self.steps:
                arguments, options = map_nested(_Address.tensor, _Address, inputs)
                results = tensors_in(kernel(*arguments, **options))
                for address, new in zip(outputs, results, strict=True):
                    if (old := address.tensor()).data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def capturing(graph, pool=None):
    graph.pool = pool or Pool(graph.device)
    graph.device.counts["capture"] += 1
    try:
        with graph.device.setting("capture", graph):
            yield
    finally:
        graph.finish()
