"""A batch of sequences in a model's own cache, and the check of how that model may be batched."""

import inspect
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from outrider.models.fast_path import TEXT, TOLERANCE
from outrider.models.hardware import Hardware
from outrider.types import Ints

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""What models call their cache, which depends on the family and on the version of transformers."""
LONG, SHORT, STEPS = 24, 2, 4
"""The check decodes STEPS tokens after prompts of these lengths."""


class Batching(Enum):
    """What a model allows, from best to worst."""

    PADDED = "left padding"
    EQUAL_LENGTHS = "prompts of equal length"
    """Padding changes its results, as when it enters a recurrent state."""
    GENERATE = "transformers' generate"
    """Its cache cannot be driven or reordered from outside."""


class PaddedBatch:
    """Left-padded sequences that grow by a token at a time. Rows can be dropped or repeated."""

    def __init__(self, model: PreTrainedModel, hardware: Hardware, prompts: Sequence[Ints]) -> None:
        """Run the prompts. `logits_BV` then has each row's logits for its next token."""
        self.model, self.hardware = model, hardware
        self.cache: Any = None
        self.accepted = inspect.signature(model.forward).parameters.keys()
        self.cache_name = next(name for name in CACHE_NAMES if name in self.accepted)
        lengths = np.array(list(map(len, prompts)))
        width = lengths.max()
        tokens_BT = np.stack([np.pad(each, (width - len(each), 0), "edge") for each in prompts])
        self.mask_BT = self._tensor(np.arange(width) >= width - lengths[:, None])
        self._forward(self._tensor(tokens_BT), (self.mask_BT.cumsum(1) - 1).clamp(min=0))

    def advance(self, rows_N: Ints, tokens_N: Ints) -> None:
        """Make row i of the batch the old row `rows_N[i]`, followed by `tokens_N[i]`."""
        if not np.array_equal(rows_N, np.arange(len(self.mask_BT))):
            rows = self._tensor(rows_N)
            self.cache.reorder_cache(rows)
            self.mask_BT = self.mask_BT[rows]
        positions_B1 = self.mask_BT.sum(1, keepdim=True)
        self.mask_BT = torch.nn.functional.pad(self.mask_BT, (0, 1), value=1)
        self._forward(self._tensor(tokens_N[:, None]), positions_B1)

    @torch.no_grad()
    def _forward(self, tokens_BT: Tensor, positions_BT: Tensor) -> None:
        # A model without attention multiplies its input by the mask, so only prompts may have one.
        stateful = self.cache is not None and "position_ids" not in self.accepted
        has_keys = not stateful or any(hasattr(layer, "keys") for layer in self.cache.layers)
        offered = {
            "attention_mask": self.mask_BT if has_keys else None,
            "position_ids": positions_BT,
            "logits_to_keep": 1,
            self.cache_name: self.cache,
        }
        inputs = {name: value for name, value in offered.items() if name in self.accepted}
        with self.hardware.autocast():
            output = self.model(input_ids=tokens_BT, use_cache=True, **inputs)
        self.cache = next(output[name] for name in CACHE_NAMES if name in output)
        self.logits_BV = output.logits[:, -1]

    def _tensor(self, array: Ints) -> Tensor:
        return torch.as_tensor(array, device=self.hardware.device).long()


def best_batching(model: PreTrainedModel, hardware: Hardware, tokenizer: Any) -> Batching:
    """Return the best batching under which the model's logits are those of its plain pass."""
    tokens = np.resize(tokenizer.encode(TEXT, add_special_tokens=False), 2 * (LONG + STEPS))
    first, second = np.split(tokens, 2)
    trials = {Batching.PADDED: second[: SHORT + STEPS], Batching.EQUAL_LENGTHS: second}
    for batching, other in trials.items():
        try:
            if _agrees(model, hardware, [first, other]):
                return batching
        except torch.OutOfMemoryError:
            raise
        except Exception:  # whatever the model objects to, a plainer way is left
            continue
    return Batching.GENERATE


@torch.no_grad()
def _agrees(model: PreTrainedModel, hardware: Hardware, sequences: list[Ints]) -> bool:
    """Decode the ends of two sequences while rows are repeated, swapped and dropped."""
    expected = []
    for each in sequences:
        ids = torch.as_tensor(each[None], device=hardware.device).long()
        with hardware.autocast():
            logits = model(
                input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False
            ).logits
        expected.append(logits[0, -STEPS - 1 :].float())
    batch = PaddedBatch(model, hardware, [each[:-STEPS] for each in sequences])
    owners, errors = np.arange(2), [list[float](), list[float]()]
    for step, rows in enumerate([[1, 0, 1], [0, 1, 2], [1, 2], [0, 1], None]):
        for owner, logits_V in zip(owners, batch.logits_BV, strict=True):
            wanted_V = expected[owner][step]
            errors[owner].append(
                float((logits_V - wanted_V).square().mean().sqrt() / wanted_V.std())
            )
        if rows:
            owners = owners[rows]
            batch.advance(np.array(rows), np.array([sequences[i][step - STEPS] for i in owners]))
    # Rounding can send a token to another expert, so one token may differ by more.
    return all(np.isfinite(e).all() and sorted(e)[-2] <= TOLERANCE[hardware.dtype] for e in errors)
