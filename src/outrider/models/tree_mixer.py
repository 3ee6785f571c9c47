"""The `TokenMixer` of a forward pass over a prefix tree."""

import torch
from torch import Tensor

from outrider.models.attention import DeltaRule, Layer
from outrider.models.hardware import Hardware
from outrider.models.prefix_tree import PrefixTree
from outrider.models.tree_attention import TiledAttention
from outrider.models.tree_recurrence import TreeRecurrence
from outrider.models.varlen_attention import VarlenAttention, suits_flash


class TreeMixer:
    """Lets each node of a tree see the nodes on its path.

    Its work differs from tree to tree, so it stays outside the graph of a compiled layer.
    """

    def __init__(self, tree: PrefixTree, hardware: Hardware) -> None:
        self.hardware = hardware
        self.tiled = TiledAttention(tree, hardware)
        self.varlen = VarlenAttention(tree, hardware.device)
        self.recurrence = TreeRecurrence(tree, hardware.device)

    @torch.compiler.disable
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend with FlashAttention where it can run, and else with tiles."""
        flash = self.hardware.flash_attention and suits_flash(layer, query)
        return (self.varlen if flash else self.tiled)(layer, query, key, value)

    @torch.compiler.disable
    def convolve(self, x_TC: Tensor, weight_CK: Tensor) -> Tensor:
        """Convolve along each node's path."""
        return self.recurrence.convolve(x_TC, weight_CK)

    @torch.compiler.disable
    def delta_rule(self, rule: DeltaRule, inputs: list[Tensor]) -> Tensor:
        """Carry the recurrent state along each node's path."""
        return self.recurrence.delta_rule(rule, inputs)[0]
