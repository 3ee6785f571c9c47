"""Operators that give outputs of the right size and compute nothing.

Their outputs are never written to, so the operating system gives them addresses but no memory.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pretend_cuda.device import map_nested, tensors_in

LARGE = 1 << 20
_layouts = {}


def is_large(tensor):
    """Return whether a tensor is hollow on the host too, as offloaded weights have to be."""
    return tensor.is_floating_point() and tensor.numel() >= LARGE and not tensor.is_meta


class _Layout(NamedTuple):
    shape: tuple
    stride: tuple
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def empty(self, device="cpu"):
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


def written_by(operator, arguments, options):
    """Return the tensors that an operator changes in place."""
    schema = operator._schema
    if not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | options
    names = (x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write)
    return tensors_in([given.get(name) for name in names])


def run(operator, arguments, options):
    name = operator.overloadpacket.__name__
    if name == "_local_scalar_dense":
        return 1.0 if arguments[0].is_floating_point() else 1
    if name in ("_unsafe_view", "set_"):
        return operator(*arguments)
    if operator._schema.is_mutable:
        return written_by(operator, arguments, options)[0] if operator._schema.returns else None
    described = map_nested(_Layout.of, Tensor, [arguments, options])
    key = operator, repr(described)
    if key not in _layouts:
        arguments, options = map_nested(lambda x: x.empty("meta"), _Layout, described)
        if "device" in options:
            options["device"] = torch.device("meta")
        _layouts[key] = map_nested(_Layout.of, Tensor, operator(*arguments, **options))
    return map_nested(_Layout.empty, _Layout, _layouts[key])
