"""The pretend device below autograd, where it sees every operator and every allocation."""

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from pretend_cuda import hollow
from pretend_cuda.device import on_device, tensors_in
from pretend_cuda.kernels import OPERATORS

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
READS_VALUES = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
READS_VALUES |= {"_unique2", "unique_consecutive", "unique_dim"}
"""Operators whose result, or the shape of it, the host must wait for."""


class Operators(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        device, options = self.device, options or {}
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local tensors
        with torch._C.DisableTorchFunction():
            # DTensor works out shapes with fake tensors, which take no memory.
            faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
            if faking or operator.is_view or operator.namespace in ("prim", "profiler"):
                return operator(*arguments, **options)
            inputs = tensors_in([arguments, options])
            cuda = any(map(on_device, inputs))
            name = operator.overloadpacket.__name__
            if cuda and device.placing is None:
                self._check(operator, name, arguments, options, inputs)
            if name == "copy_":
                cuda = on_device(arguments[0])
            elif device.placing is not None:
                cuda = device.placing
            elif not inputs:
                cuda = device.computing
            if options.get("device") == torch.device("meta"):
                return operator(*arguments, **options)
            if cuda:
                return self._run(operator, name, arguments, options)
            if device.hollow and any(map(hollow.is_large, inputs)):
                return hollow.run(operator, arguments, options)
            return operator(*arguments, **options)

    def _run(self, operator, name, arguments, options):
        device, kernel = self.device, OPERATORS.get(name, operator)
        if name in OPERATORS:
            device.counts[name] += 1
        if device.hollow:
            result = hollow.run(operator, arguments, options)
        elif device.capture:
            written = hollow.written_by(operator, arguments, options)
            result = device.capture.record(kernel, arguments, options, written)
        else:
            result = kernel(*arguments, **options)
        outputs = [each for each in tensors_in(result) if device.place(each)]
        if outputs and device.watcher:
            device.watcher(operator, outputs[0].shape, outputs[0].dtype)
        return result

    def _check(self, operator, name, arguments, options, inputs):
        """Raise for mixed devices or freed memory, and count the operator's transfers."""
        device = self.device
        if any(on_device(x) and x.numel() and not x.untyped_storage().nbytes() for x in inputs):
            raise RuntimeError(f"an illegal memory access was encountered: {operator}")
        indices = tensors_in(arguments[1]) if name in INDEXING else []
        of_host = [x for x in inputs if x.ndim and x.numel() and not (on_device(x) or x.is_meta)]
        if name == "copy_" and on_device(arguments[0]) != on_device(arguments[1]):
            if arguments[1].ndim or on_device(arguments[1]):
                device.wait("to device" if on_device(arguments[0]) else "to host")
        elif of_host:
            if not all(any(x is index for index in indices) for x in of_host):
                raise RuntimeError(f"Expected all tensors to be on the same device: {operator}")
            device.wait("to device")
        repeats = operator is torch.ops.aten.repeat_interleave.Tensor
        masks = name == "index" and any(index.dtype == torch.bool for index in indices)
        if name == "_grouped_mm" and not (device.hopper and inputs[0].dtype == torch.bfloat16):
            device.wait("to host")  # PyTorch then loops over the groups
        if name in READS_VALUES or masks or (repeats and options.get("output_size") is None):
            device.wait("to host")
