"""The check that decides whether a model may take the fast path, by what the model does.

It takes three forward passes over a few dozen tokens:

1. The model's own pass gives the expected logits, and shows what follows its LM head.
2. A pass on one sequence shows each layer's attention mask, which must be causal, with or without
   a sliding window. A short input could not show a window of thousands of tokens in its results.
3. A pass over a prefix tree must give the expected logits. The tree also holds sequences whose
   embeddings are NaN, so any other way in which tokens see each other shows, at any precision.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from outrider.errors import first_line
from outrider.models.attention import (
    IMPLEMENTATION,
    DeltaRule,
    Layer,
    attention_forward,
    hidden_states,
)
from outrider.models.hardware import Hardware
from outrider.models.linear_attention import hook_linear_attention
from outrider.models.logits import Head
from outrider.models.prefix_tree import PrefixTree, pack
from outrider.models.tree_mixer import TreeMixer
from outrider.types import Ints

PROBE = "outrider_probe"
TEXT = "A farm has 12 hens and 7 geese. 3 + 4 = 7, and 9 - 5 = 4. How many birds are left at noon?"
TOKENS, SHARED_TOKENS = 16, 5
FAR = 1 << 20
"""The position at which masks are read. No sliding window is this long."""
TOLERANCE = {torch.bfloat16: 0.15, torch.float16: 0.15, torch.float32: 2e-3, torch.float64: 2e-3}
"""The largest error of a token's logits, as a share of their standard deviation."""


class Obstacle(Exception):
    """A reason why a model cannot take the fast path."""


class AttentionShape(NamedTuple):
    """An attention layer's settings, its numbers of query and key-value heads, and their size."""

    layer: Layer
    heads: int
    groups: int
    size: int


@dataclass(frozen=True)
class FastPath:
    """What the check has learnt of a model that passed it."""

    head: Head
    attention: list[AttentionShape]
    """The shape of each attention layer, in order."""
    state_numbers: int
    """The size of one sequence's recurrent state. It is 0 unless the model is a hybrid."""
    siblings: list[list[str]]
    """Sets of linear layers that read the same input, such as the three before attention."""

    @property
    def cache_numbers(self) -> int:
        """The size of one token's keys and values, over all layers."""
        return sum(2 * shape.groups * shape.size for shape in self.attention)


@torch.no_grad()
def enter_fast_path(model: PreTrainedModel, tokenizer: Any) -> FastPath:
    """Check the model and switch it to Outrider's attention, or raise Obstacle and leave it."""
    if not getattr(model, "_can_set_attn_implementation", model.is_backend_compatible)():
        raise Obstacle("it does not use the attention interface of transformers")
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        raise Obstacle("its LM head is not a linear layer")
    tokens = np.resize(tokenizer.encode(TEXT, add_special_tokens=False), 2 * TOKENS)
    first, second = tokens[:TOKENS], np.append(tokens[:SHARED_TOKENS], tokens[TOKENS:])[:TOKENS]
    original = model.config._attn_implementation
    hook_linear_attention(model)
    try:
        model.set_attn_implementation("eager")  # the others ignore a soft cap
        expected, head = _plain_pass(model, np.stack([first, second]))
        model.set_attn_implementation(PROBE)
        sizes, siblings = _structure_pass(model, first)
        model.set_attn_implementation(IMPLEMENTATION)
        _check_tree_pass(model, [first, second], expected)
    except Exception as error:
        model.set_attn_implementation(original)
        if isinstance(error, Obstacle | torch.OutOfMemoryError):
            raise
        raise Obstacle(f"it cannot read packed sequences: {first_line(error)}") from error
    return FastPath(head, sizes.attention, sizes.state_numbers, siblings)


def _plain_pass(model: PreTrainedModel, tokens_BT: Ints) -> tuple[Tensor, Head]:
    """Return the output of the LM head, and what the model makes of known values in its place."""
    linear, outputs = model.get_output_embeddings(), []
    known_V = torch.linspace(-50, 50, linear.out_features, device=model.device)
    small, large = 2.0**-12, 2.0**30
    known_V[0], known_V[1] = small, large

    def substitute(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        outputs.append(output)
        return known_V.expand_as(output).clone()

    with linear.register_forward_hook(substitute):
        ids = torch.as_tensor(tokens_BT, device=model.device)
        logits_V = model(input_ids=ids, use_cache=False).logits[0, 0].float()
    scale, highest = float(f"{logits_V[0] / small:.7g}"), float(logits_V[1])
    head = Head(
        1.0 if abs(scale - 1) < 1e-6 else scale, highest if highest < small * large else None
    )
    if logits_V.shape != known_V.shape or not logits_V.allclose(
        head.tempered(known_V, 1), 1e-4, 1e-5
    ):
        raise Obstacle("it does more to its logits than to scale and cap them")
    return outputs[0], head


class _Sizes(TreeMixer):
    """A mixer that adds up what a sampler would have to store."""

    def __init__(self, tree: PrefixTree, hardware: Hardware) -> None:
        super().__init__(tree, hardware)
        self.attention: list[AttentionShape] = []
        self.state_numbers = 0

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.attention.append(AttentionShape(layer, query.shape[1], *key.shape[1:]))
        return super().attend(layer, query, key, value)

    def convolve(self, x_TC: Tensor, weight_CK: Tensor) -> Tensor:
        self.state_numbers += weight_CK.numel()
        return super().convolve(x_TC, weight_CK)

    def delta_rule(self, rule: DeltaRule, inputs: list[Tensor]) -> Tensor:
        output, (state,) = self.recurrence.delta_rule(rule, inputs)
        self.state_numbers += state.numel()
        return output


def _structure_pass(model: PreTrainedModel, sequence: Ints) -> tuple[_Sizes, list[list[str]]]:
    """Record each attention module's window on it, and return the sizes and the siblings."""
    (tree,) = pack([sequence], len(sequence))
    sizes = _Sizes(tree, Hardware(model.device, model.dtype))
    with _inputs_of_linear_layers(model) as inputs:
        _run(model, tree, sizes)
    if not sizes.attention:
        raise Obstacle("it has no attention layer")
    readers = defaultdict[tuple[str, int], list[str]](list)
    for name, tensors in inputs.items():
        if len(tensors) == 1:
            readers[name.rpartition(".")[0], id(tensors[0])].append(name)
    return sizes, [names for names in readers.values() if len(names) > 1]


@contextmanager
def _inputs_of_linear_layers(model: nn.Module) -> Iterator[dict[str, list[Tensor]]]:
    names = {module: name for name, module in model.named_modules() if type(module) is nn.Linear}
    inputs = defaultdict[str, list[Tensor]](list)
    with ExitStack() as hooks:
        for module in names:
            hook = module.register_forward_pre_hook(lambda m, x: inputs[names[m]].append(x[0]))
            hooks.enter_context(hook)
        yield inputs


def _check_tree_pass(model: PreTrainedModel, sequences: list[Ints], expected_BTV: Tensor) -> None:
    tree, (first, second) = PrefixTree(), sequences
    for member, added in enumerate([(first, 0), (first, 0), (second, SHARED_TOKENS), (first, 0)]):
        tree.add(member, *added)
    poisoned = torch.as_tensor(np.append(tree.paths[0], tree.paths[3]), device=model.device)

    def poison(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.index_fill(1, poisoned, torch.nan) if output.ndim == 3 else output

    with model.get_input_embeddings().register_forward_hook(poison):
        states = _run(model, tree, TreeMixer(tree, Hardware(model.device, model.dtype)))
    nodes_BT = torch.as_tensor(np.stack(tree.paths[1:3]), device=model.device)
    logits_BTV, expected_BTV = model.get_output_embeddings()(states[nodes_BT]), expected_BTV.float()
    if logits_BTV.isnan().any() and not expected_BTV.isnan().any():
        raise Obstacle("its tokens also mix outside of attention")
    errors_BT = (logits_BTV - expected_BTV).square().mean(-1).sqrt() / expected_BTV.std(-1)
    # Rounding can send a token to another expert, so a few tokens may differ by more.
    if errors_BT.quantile(0.8) > TOLERANCE[model.dtype]:
        raise Obstacle("its logits for packed sequences differ from those of its own forward pass")


def _run(model: PreTrainedModel, tree: PrefixTree, mixer: TreeMixer) -> Tensor:
    tokens, positions = torch.as_tensor(
        np.stack([tree.tokens, tree.positions]), device=model.device
    )
    return hidden_states(model, tokens, positions, mixer)


def _read_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """Return, in place of a mask, a tensor of one integer: its sliding window, or 0 for none."""
    keys, zero = torch.arange(FAR + 3), torch.tensor(0)
    queries_Q1 = torch.tensor([[FAR], [FAR + 1]])
    visible_QK = mask_function(zero, zero, queries_Q1, keys)
    window = 0 if visible_QK[0, 0] else int(visible_QK[0].sum())
    distance_QK = queries_Q1 - keys
    if not visible_QK.equal((distance_QK >= 0) & (distance_QK < (window or 2 * FAR))):
        raise Obstacle("its attention mask is neither causal nor a sliding window")
    return torch.full((1, 1, 1, 1), window)


def _probe_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is None or attention_mask.dtype != torch.int64:
        raise Obstacle("it makes attention masks of its own")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
            raise Obstacle(f"its attention takes a further input, {name}")
    module.outrider_window = int(attention_mask) or None
    return attention_forward(module, query, key, value, None, **options)


AttentionInterface.register(PROBE, _probe_attention)
AttentionMaskInterface.register(PROBE, _read_mask)
