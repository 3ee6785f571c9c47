"""What Python code sees of the pretend device: `.device`, `.to`, `device=` and the like."""

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode

from pretend_cuda import hollow
from pretend_cuda.device import CUDA, on_device, tensors_in

PROPERTIES = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
AUTOCAST_TO_FP32 = {"exp", "log", "pow", "__pow__", "rsqrt", "softplus", "layer_norm"}
AUTOCAST_TO_FP32 |= {"softmax", "log_softmax", "sum", "cumsum"}
"""Functions that CUDA's autocast runs in fp32, and the CPU's does not."""


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class PythonApi(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name == "__get__":
            if function.__self__ in PROPERTIES and on_device(arguments[0]):
                return PROPERTIES[function.__self__]
            return function(*arguments)
        if name in ("to", "cpu", "cuda"):
            target = arguments[1:] if name == "to" else [name]
            return self._to(arguments[0], *target, **options)
        if name == "__set__" and function.__self__ is Tensor.grad:  # noqa: SIM102
            if len(set(map(on_device, tensors_in(arguments)))) > 1:
                raise RuntimeError("A tensor and its gradient must be on the same device.")
        if name == "pin_memory":
            return _pinned(arguments[0])
        if name == "is_pinned":
            return hasattr(arguments[0].untyped_storage(), "pinned")
        if options.get("device") is not None:
            return self._make(function, name, arguments, options)
        cuda = any(map(on_device, tensors_in(arguments)))
        with self.device.setting("computing", cuda):
            if cuda:
                return self._compute(function, name, list(arguments), options)
            return function(*arguments, **options)

    def _compute(self, function, name, arguments, options):
        first = arguments[0]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist":
            return self._move(first, False).tolist()
        if name == "new_tensor":
            return self._move(torch.tensor(arguments[1], **{"dtype": first.dtype} | options), True)
        if function is Tensor.backward:
            return self._backward(first, options["gradient"], options["retain_graph"])
        if name == "__setitem__" and on_device(first):
            value = arguments[2]
            if isinstance(value, Tensor) and value.ndim and not on_device(value):
                arguments[2] = self._move(value, True)
        if name in AUTOCAST_TO_FP32 and torch.is_autocast_enabled("cpu"):  # noqa: SIM102
            if first.dtype == torch.bfloat16 and not options.get("dtype"):
                if name != "layer_norm":
                    arguments[0] = first.float()
                else:
                    return function(first.float(), *arguments[1:], **_in_fp32(options))
        return function(*arguments, **options)

    def _backward(self, output, gradient, retain_graph):
        """Run the backward pass with this mode on, since it calls Python code."""
        gradient = torch.ones_like(output) if gradient is None else gradient
        with self:
            _engine_run_backward(
                (output,), (gradient,), bool(retain_graph), False, (),
                allow_unreachable=True, accumulate_grad=True,
            )  # fmt: skip

    def _make(self, function, name, arguments, options):
        cuda = _is_cuda(options["device"])
        options = options | {"device": "cpu"} if cuda else options
        if name in ("tensor", "as_tensor", "asarray"):
            with self.device.setting("computing", False):
                made = function(*arguments, **options)
            return made if made.is_meta or on_device(made) == cuda else self._move(made, cuda)
        with self.device.setting("placing", cuda):
            return function(*arguments, **options)

    def _to(self, tensor, *arguments, copy=False, **options):
        if arguments and isinstance(arguments[0], Tensor):
            other = arguments[0]
            target, dtype = CUDA if on_device(other) else other.device, other.dtype
        else:
            target, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        if target is not None and target.type == "meta":
            return tensor.to(target, dtype)
        if target is not None and _is_cuda(target) != on_device(tensor):
            return self._move(tensor, _is_cuda(target), dtype)
        return tensor.to(dtype or tensor.dtype, copy=copy)

    def _move(self, tensor, cuda, dtype=None):
        self.device.wait("to device" if cuda else "to host")
        if self.device.hollow and not cuda and not hollow.is_large(tensor):
            with self.device.setting("placing", False):
                return torch.zeros(tensor.shape, dtype=dtype or tensor.dtype)
        with self.device.setting("placing", cuda):
            return tensor.to(dtype or tensor.dtype, copy=True)


def _pinned(tensor):
    if on_device(tensor):
        raise RuntimeError("only dense CPU tensors can be pinned")
    copy = tensor.clone()
    copy.untyped_storage().pinned = True
    return copy


def _in_fp32(options):
    return {k: v.float() if isinstance(v, Tensor) else v for k, v in options.items()}
