"""The model as it was before training: the reference for KL, and the measure of strategies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from outrider import distributed
from outrider.errors import InputError
from outrider.models.forward_passes import forward_passes
from outrider.models.hidden_states import HiddenStates
from outrider.models.policy import Policy
from outrider.models.source import ModelSource
from outrider.types import Floats, Ints

EMBEDDING_TOKENS = 2048


class _DeepEnough(Exception):
    pass


class ReferenceModel:
    def __init__(self, policy: Policy, other: ModelSource | None = None) -> None:
        self.policy, self.other = policy, other
        self.frozen: Policy | None = None

    def load(self) -> Policy:
        """Weights that training does not touch are the base's already."""
        policy = self.policy
        if self.frozen is None and not self.other and (policy.adapters or not policy.trainable()):
            self.frozen = policy
        self.frozen = self.frozen or Policy.load(
            self.other or policy.source,
            policy.hardware,
            policy.fast,
            sharded=bool(policy.root),
            offload=policy.offloaded,
        )
        return self.frozen

    @contextmanager
    def active(self) -> Iterator[Policy]:
        frozen = self.load()
        with frozen.adapters.disable_adapter() if frozen.adapters else nullcontext():
            yield frozen

    def fingerprint(self) -> str:
        return self.load().fingerprint()

    @torch.no_grad()
    def embed(self, pairs: Sequence[tuple[Ints, Ints]]) -> HiddenStates:
        """Of prompts with responses. Only half the layers and two thirds of a response run."""
        thirds = [-(-len(response) // 3) for _, response in pairs]
        inputs = [np.concatenate([p, r[: 2 * n]]) for (p, r), n in zip(pairs, thirds, strict=True)]
        ours = distributed.share(range(len(pairs)), list(map(len, inputs)))
        rows = {}
        with self.active() as frozen, _tapped(frozen.model) as taps:
            passes = forward_passes([inputs[i] for i in ours], EMBEDDING_TOKENS, frozen.fast)
            idle: Any = ([], [], *next(forward_passes([inputs[0][:1]], 1, frozen.fast))[2:])
            for members, paths, _, run in distributed.in_step(passes, lambda: idle):
                frozen.run(partial(_up_to_the_middle, run, frozen))
                early, middle = taps["early"], taps["middle"]
                for member, path in zip(members, paths, strict=True):
                    place = ours[member]
                    prompt, response = np.split(path, [len(pairs[place][0])])
                    parts = response[: thirds[place]], response[-thirds[place] :]
                    pooled = np.concatenate([middle[part].mean(0) for part in parts])
                    end = prompt[-1]
                    rows[place] = pooled, middle[prompt].mean(0), middle[end], early[end]
        ordered = (each[place] for each in distributed.gather(rows) for place in sorted(each))
        return HiddenStates(*map(np.stack, zip(*ordered, strict=True)))


def _up_to_the_middle(run: Callable[[Policy], Tensor], frozen: Policy) -> None:
    with suppress(_DeepEnough):
        run(frozen)


@contextmanager
def _tapped(model: nn.Module) -> Iterator[dict[str, Floats]]:
    """Keeps what the first and the middle layer put out, and ends each pass there."""
    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if not layers:
        raise InputError(f"The layers of a {type(model).__name__} cannot be read for strategies.")
    taps: dict[str, Floats] = {}

    def tap(name: str) -> Any:
        def hook(_: nn.Module, __: Any, output: Any) -> None:
            states: Tensor = output[0] if isinstance(output, tuple) else output
            # Each token counts the same, whatever its norm.
            taps[name] = nn.functional.normalize(states.flatten(0, -2).float(), dim=1).cpu().numpy()
            if name == "middle":
                raise _DeepEnough

        return hook

    with layers[0].register_forward_hook(tap("early")):  # noqa: SIM117
        with layers[len(layers) // 2].register_forward_hook(tap("middle")):
            yield taps
