"""The built-in sampler's copy of the policy, with its matrices in the form that decodes fastest."""

from collections import defaultdict, deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from outrider.inference.packed_linear import PackedExperts, can_pack, pack, packed_linear
from outrider.models.compiler import decoder_layers
from outrider.models.policy import Policy
from outrider.models.working_weights import matrices


class SamplerModel:
    """A frozen copy of the policy's modules. It shares every weight that needs no conversion.

    Matrices are cast to the compute dtype once, and linear layers that read the same input become
    one product.
    """

    def __init__(self, policy: Policy) -> None:
        assert policy.fast_path
        self.policy, hardware = policy, policy.hardware
        self.model = policy.for_sampling(filled=False)
        self.packed = can_pack(hardware)
        first_names = {weight: name for name, weight in self.model.named_parameters()}
        names = {
            name: first_names[weight]  # a tied weight has two names
            for name, weight in self.model.named_parameters(remove_duplicate=False)
        }

        # Joining matrices copies them, which a frozen model on a GPU would otherwise not need.
        copies = self.packed or policy.trainable()
        joined = policy.fast_path.siblings if copies else []
        linear = [name for name, module in self.model.named_modules() if type(module) is nn.Linear]
        alone = set(linear).difference(*joined)
        self.tensors = defaultdict[str, list[Tensor]](list)
        """The tensors that hold each of the policy's weights."""
        groups = [*joined, *([name] for name in alone)]
        for group in self._as_filled(sorted(groups, key=lambda x: linear.index(x[0])), names):
            for name, tensor in self._convert(group).items():
                self.tensors[names[name]].append(tensor)
        cast_matrices(self.model, hardware.dtype)
        for name, module in list(self.model.named_modules()):
            if self.packed and PackedExperts.suits(module):
                self.model.set_submodule(name, PackedExperts(module))
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            self.tensors[names[name]].append(weight.data)
        for layer in decoder_layers(self.model):
            layer.forward = policy.compiler.layer_forward(layer)

    def reload(self) -> None:
        """Copy the policy's current weights into place, so that CUDA graphs stay valid."""
        assert not self.packed
        for name, weight in self.policy.sampling_weights():
            for tensor in self.tensors[name]:
                if tensor.data_ptr() != weight.data_ptr():
                    tensor.copy_(weight)

    def free(self) -> None:
        """Drop the copy now. Its layers refer to themselves, so they would await the collector."""
        for layer in decoder_layers(self.model):
            del layer.forward

    def _as_filled(self, groups: list[list[str]], names: dict[str, str]) -> Iterator[list[str]]:
        """Fill the model with the policy's weights, and yield each group of layers once it can.

        Merged or gathered weights are new tensors, and this way few exist unconverted at a time.
        `names` maps each parameter's name to that of the policy's weight.
        """
        missing = defaultdict[str, list[str]](list)
        for alias, name in names.items():
            missing[name].append(alias)
        waiting = deque(groups)

        def is_filled(layer: str) -> bool:
            return all(names.get(f"{layer}.{kind}") not in missing for kind in ("weight", "bias"))

        for name, weight in self.policy.sampling_weights():
            parameter = nn.Parameter(weight.detach(), requires_grad=False)
            for alias in missing.pop(name, []):
                owner, _, kind = alias.rpartition(".")
                setattr(self.model.get_submodule(owner), kind, parameter)
            while waiting and all(map(is_filled, waiting[0])):
                yield waiting.popleft()
        assert not missing

    def _convert(self, names: list[str]) -> dict[str, Tensor]:
        """Replace these linear layers, and return the tensors that now hold their parameters."""
        layers, dtype = (
            [self.model.get_submodule(name) for name in names],
            self.policy.hardware.dtype,
        )
        sizes = [len(layer.weight) for layer in layers]
        weights = [layer.weight.data.to(dtype) for layer in layers]
        weight, bias = torch.cat(weights) if len(layers) > 1 else weights[0], None
        tensors = {f"{name}.weight": w for name, w in zip(names, weight.split(sizes), strict=True)}
        if any(layer.bias is not None for layer in layers):
            bias = weight.new_zeros(len(weight))
            for name, layer, part in zip(names, layers, bias.split(sizes), strict=True):
                if layer.bias is not None:
                    tensors[f"{name}.bias"] = part.copy_(layer.bias.data)
        product, outputs = InferenceLinear(weight, bias, self.packed), list[Tensor]()
        for name in names:
            member = (
                _Member(product, sizes, outputs, name == names[0]) if len(names) > 1 else product
            )
            self.model.set_submodule(name, member)
        return {} if self.packed else tensors


def cast_matrices(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast a frozen model's matrices once, which autocast would do again for every token."""
    for module, name, weight in list(matrices(model)):
        setattr(module, name, nn.Parameter(weight.to(dtype), False))


class InferenceLinear(nn.Module):
    """A frozen linear layer in the compute dtype.

    With `packed`, its weight is in oneDNN's layout, which is up to 3 times faster on a few rows.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, packed: bool) -> None:
        super().__init__()
        self.dtype, self.bias, self.packed = weight.dtype, bias, packed
        self.weight = pack(weight) if packed else weight

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        x = x.to(self.dtype)
        if self.packed:
            return packed_linear(x, self.weight, self.bias)
        return nn.functional.linear(x, self.weight, self.bias)


class _Member(nn.Module):
    """One of several linear layers that are called in turn. The first call computes them all."""

    def __init__(
        self, product: InferenceLinear, sizes: list[int], outputs: list[Tensor], first: bool
    ) -> None:
        super().__init__()
        self.product, self.sizes, self.outputs, self.first = product, sizes, outputs, first

    def forward(self, x: Tensor) -> Tensor:
        if self.first:
            self.outputs.clear()  # of what a pass that failed has left
            self.outputs.extend(self.product(x).split(self.sizes, -1))
        return self.outputs.pop(0)
