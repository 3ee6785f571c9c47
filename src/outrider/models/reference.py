"""The reference model, which gives the KL penalty its log-probs and embeds responses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outrider import distributed
from outrider.errors import InputError
from outrider.models.compiler import decoder_layers
from outrider.models.forward_passes import forward_passes
from outrider.models.hidden_states import HiddenStates
from outrider.models.policy import Policy
from outrider.models.source import ModelSource
from outrider.types import Floats, Ints

EMBEDDING_TOKENS = 2048


class _StopForward(Exception):
    """Ends a forward pass early, once the middle layer has run."""

    pass


class ReferenceModel:
    """The policy as it was before training, or the model `other`. It loads on first use."""

    def __init__(self, policy: Policy, other: ModelSource | None = None) -> None:
        self.policy, self.other = policy, other
        self.frozen: Policy | None = None

    def load(self) -> Policy:
        """Return the reference as a `Policy`: the policy itself, if its base weights are frozen."""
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
        """Yield the reference model, with any training of its LoRA adapters undone."""
        frozen = self.load()
        with frozen.as_it_started():
            yield frozen

    def fingerprint(self) -> str:
        """Return a hash of the reference model's weights."""
        with self.active() as frozen:
            return frozen.fingerprint()

    @torch.no_grad()
    def embed(self, pairs: Sequence[tuple[Ints, Ints]]) -> HiddenStates:
        """Return the pooled hidden states of (prompt, response) pairs. All ranks share the work.

        Only half of the layers run, and only on the first two thirds of each response.
        """
        thirds = [-(-len(response) // 3) for _, response in pairs]
        inputs = [np.concatenate([p, r[: 2 * n]]) for (p, r), n in zip(pairs, thirds, strict=True)]
        ours = distributed.share(range(len(pairs)), list(map(len, inputs)))
        rows = {}
        with self.active() as frozen, _recording_states(frozen.model) as recorded:
            passes = forward_passes([inputs[i] for i in ours], EMBEDDING_TOKENS, frozen.fast)
            # A rank that runs out of passes runs this one-token pass, which has no members.
            _, _, size, run = next(forward_passes([inputs[0][:1]], 1, frozen.fast))
            filler: Any = ([], [], size, run)
            for members, paths, _, run in distributed.in_step(passes, lambda: filler):
                frozen.run(partial(_up_to_the_middle, run, frozen))
                early, middle = recorded["early"], recorded["middle"]
                for member, path in zip(members, paths, strict=True):
                    index = ours[member]
                    prompt, response = np.split(path, [len(pairs[index][0])])
                    parts = response[: thirds[index]], response[-thirds[index] :]
                    pooled = np.concatenate([middle[part].mean(0) for part in parts])
                    end = prompt[-1]
                    rows[index] = pooled, middle[prompt].mean(0), middle[end], early[end]
            frozen.reshard()
        ordered = (each[index] for each in distributed.gather(rows) for index in sorted(each))
        return HiddenStates(*map(np.stack, zip(*ordered, strict=True)))


def _up_to_the_middle(run: Callable[[Policy], Tensor], frozen: Policy) -> None:
    with suppress(_StopForward):
        run(frozen)


@contextmanager
def _recording_states(model: nn.Module) -> Iterator[dict[str, Floats]]:
    """Record the outputs of the first and the middle layer, and end each pass at the latter."""
    layers = decoder_layers(model)
    if not layers:
        raise InputError(f"The layers of a {type(model).__name__} cannot be read for strategies.")
    recorded: dict[str, Floats] = {}

    def record(name: str) -> Any:
        def hook(_: nn.Module, __: Any, output: Any) -> None:
            states: Tensor = output[0] if isinstance(output, tuple) else output
            # Normalised, so that a token with a large norm does not dominate a mean.
            recorded[name] = (
                nn.functional.normalize(states.flatten(0, -2).float(), dim=1).cpu().numpy()
            )
            if name == "middle":
                raise _StopForward

        return hook

    with layers[0].register_forward_hook(record("early")):  # noqa: SIM117
        with layers[len(layers) // 2].register_forward_hook(record("middle")):
            yield recorded
