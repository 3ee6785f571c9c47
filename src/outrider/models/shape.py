"""The sizes that decide a model's use of memory, read from a copy that has no weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from outrider.models.compiler import decoder_layers
from outrider.models.working_weights import matrices


class Matrix(NamedTuple):
    """The weight of a linear layer, or one matrix of each of a layer's experts."""

    name: str
    inputs: int
    outputs: int
    experts: int
    """The number of experts, or 0 for a linear layer."""
    uses: int
    """How many of the experts a token passes through, or 1."""

    @property
    def numbers(self) -> int:
        """The number of parameters."""
        return self.inputs * self.outputs * (self.experts or 1)


class LayerShape(NamedTuple):
    """One decoder layer. Its sizes are numbers per token, except those of the states."""

    matrices: list[Matrix]
    norms: int
    """The inputs of the norms over the hidden state."""
    head_norms: int
    """The inputs of the norms over single heads."""
    queries: int
    keys: int
    """The keys of attention, which has as many values."""
    channels: int
    """The inputs of a hybrid's convolution."""
    window_state: int
    recurrent_state: int
    """These two are what a hybrid's convolution and recurrence keep for each sequence."""


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model of any family. A vision tower stays on the host, and is left out."""

    parameters: int
    hidden: int
    vocabulary: int
    largest_embedding: int
    layers: list[LayerShape]
    silu: bool
    capped_attention: bool

    @classmethod
    def of(cls, model: Any) -> "ModelShape":
        """Read the sizes from a model's modules."""
        config, decoder = model.config.get_text_config(), model.get_decoder()
        head = model.get_output_embeddings()
        vocabulary, hidden = head.weight.shape
        tables = (each for each in decoder.modules() if isinstance(each, nn.Embedding))
        activation = getattr(config, "hidden_act", None) or getattr(config, "hidden_activation", "")
        return cls(
            model.num_parameters(),
            hidden,
            vocabulary,
            max((each.weight.numel() for each in tables), default=0),
            [_layer_shape(each, config, hidden) for each in decoder_layers(model) or [decoder]],
            activation in ("silu", "swish"),
            bool(getattr(config, "attn_logit_softcapping", None)),
        )

    @property
    def matrices(self) -> list[Matrix]:
        """The matrices of all decoder layers."""
        return [matrix for layer in self.layers for matrix in layer.matrices]

    @property
    def cache_numbers(self) -> int:
        """The size of one token's keys and values, over all layers."""
        return sum(2 * layer.keys for layer in self.layers)


def _layer_shape(layer: nn.Module, config: Any, hidden: int) -> LayerShape:
    names = {module: name for name, module in layer.named_modules()}
    found = [_matrix(names[module], module, w.shape, config) for module, _, w in matrices(layer)]
    queries = keys = norms = head_norms = channels = window_state = recurrent_state = 0
    for module, name in names.items():
        kind = type(module).__name__
        if isinstance(module, nn.Conv1d):
            channels += module.in_channels
            window_state += module.weight.numel()
        elif values := _first_of(module, "head_v_dim"):  # the gated delta rule
            values *= _first_of(module, "num_v_heads")
            recurrent_state += values * _first_of(module, "head_k_dim")
        elif state := _first_of(module, "ssm_state_size"):  # Mamba
            recurrent_state += state * _first_of(module, "intermediate_size")
        elif "Attention" in kind and (
            size := _first_of(module, "qk_head_dim", "head_dim", "head_size")
        ):
            settings = getattr(module, "config", config)
            heads = _first_of(module, "num_heads") or settings.num_attention_heads
            queries = heads * size
            keys = queries // (_first_of(module, "num_key_value_groups") or 1)
        elif "Norm" in kind:
            if "." not in name:
                norms += hidden
            else:
                head_norms += queries if name.rpartition(".")[2].startswith("q") else keys
    return LayerShape(
        found, norms, head_norms, queries, keys, channels, window_state, recurrent_state
    )


def _matrix(name: str, module: nn.Module, shape: tuple[int, ...], config: Any) -> Matrix:
    if len(shape) == 3:
        uses = _first_of(config, "num_experts_per_tok", "top_k_experts", "moe_topk") or shape[0]
        return Matrix(name, shape[2], shape[1], shape[0], uses)
    outputs, inputs = shape if isinstance(module, nn.Linear) else reversed(shape)
    return Matrix(name, inputs, outputs, 0, 1)


def _first_of(owner: Any, *names: str) -> int:
    """Return the first of these attributes that is an integer, or 0. Families name them freely."""
    return next((value for n in names if isinstance(value := getattr(owner, n, None), int)), 0)
