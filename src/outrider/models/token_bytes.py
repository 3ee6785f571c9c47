"""The bytes of one token's activations in the decoder layers, as eager code holds them."""

from dataclasses import dataclass
from functools import cached_property

from outrider.models.shape import LayerShape, ModelShape


@dataclass(frozen=True)
class TokenBytes:
    """The activations of one token. `width` is the size of a number in the compute dtype."""

    shape: ModelShape
    width: int
    lora_rank: int

    @cached_property
    def kept_by_layers(self) -> dict[bool, list[float]]:
        """What each layer keeps for the backward pass, by whether the model is sharded."""
        return {x: [self._kept_by(layer, x) for layer in self.shape.layers] for x in (False, True)}

    def backward(self, recompute: bool, sharded: bool) -> float:
        """Return what one layer's backward pass needs beside that."""
        return self._gradients + recompute * max(self.kept_by_layers[sharded])

    @cached_property
    def prefill(self) -> float:
        """What a pass without gradients needs."""
        return 16 * self.shape.hidden + max(
            self.width * max(4 * _inner(x), 6 * x.queries + 12 * x.keys) + 32 * x.channels
            for x in self.shape.layers
        )

    @cached_property
    def _gradients(self) -> float:
        return 12 * self.shape.hidden + max(
            self.width * max(3 * _inner(x), 8 * x.queries + 16 * x.keys) + 64 * x.channels
            for x in self.shape.layers
        )

    def _kept_by(self, layer: LayerShape, sharded: bool) -> float:
        width, rank, hidden, inner = self.width, self.lora_rank, self.shape.hidden, _inner(layer)
        # Each product keeps its input, and attention and the activation function keep its output.
        numbers = sum(m.uses * (m.inputs + m.outputs) for m in layer.matrices) - 2 * hidden
        numbers += sum(m.uses * hidden for m in layer.matrices if m.experts) + 6 * layer.channels
        numbers += -inner if self.shape.silu else inner  # SiLU and its product are computed again
        if rank:
            numbers -= 3 * hidden  # adapters that read one norm's output share it
        elif width >= 4:
            numbers -= 5 * hidden  # without a cast, the norms' outputs are computed again too
        elif sharded:
            numbers -= 5 * hidden - layer.norms  # likewise, from a copy in the compute dtype
        norms = 4 * layer.norms + (4 if rank else 4 + width) * layer.head_norms
        return width * (numbers + rank * len(layer.matrices)) + norms + _states(layer)


def _inner(layer: LayerShape) -> int:
    """Return the width of a token inside the layer's MLP, or inside all of its experts."""
    widths = (m.uses * m.inputs for m in layer.matrices if m.experts)
    return min(widths, default=0) or max((m.inputs for m in layer.matrices), default=0)


def _states(layer: LayerShape) -> float:
    """Return a token's share of its sequence's recurrent state, if that has 128 tokens."""
    return 4 * layer.recurrent_state / 128
