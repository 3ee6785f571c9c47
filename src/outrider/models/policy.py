"""The model being trained: loading, LoRA, saving, and the copy that the sampler runs."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from outrider import distributed
from outrider.config.training import LoraConfig
from outrider.errors import InputError
from outrider.models import adapters as lora_layers
from outrider.models.adapters import add_adapters, plain_name
from outrider.models.architecture import attach, with_weights
from outrider.models.compiler import Compiler
from outrider.models.fast_path import FastPath, Obstacle, enter_fast_path
from outrider.models.folders import MERGED_FILE, SHARDS
from outrider.models.four_bit import FourBitView, dequantised, quantised_layers
from outrider.models.hardware import CPU, Hardware, return_freed_memory
from outrider.models.loading import read_in_four_bits, read_model, skeleton_of
from outrider.models.loading import weightless as weightless
from outrider.models.rounding import rounded
from outrider.models.saving import save_pretrained
from outrider.models.source import ModelSource
from outrider.models.working_weights import WorkingWeights
from outrider.user_code.process import seeded

NO_SHARDING = (
    "A 4-bit model cannot be sharded, so it trains in one process, without torchrun or --offload."
)


@dataclass
class Policy:
    """A loaded causal LM, with its LoRA adapters and its FSDP sharding if it has them."""

    source: ModelSource
    hardware: Hardware
    fast_path: FastPath | None
    """Set if the model uses Outrider's attention, and with it prefix trees and the fast sampler."""
    model: PreTrainedModel
    """The text side. It is always in eval mode, as dropout would set learner and sampler apart."""
    skeleton: PreTrainedModel
    """A copy of `model` on the meta device, without adapters, sharding or quantisation."""
    adapters: Any = None
    """The `PeftModel` around `model`, or None without LoRA."""
    root: nn.Module | None = None
    """The FSDP root of a sharded model. If it is set, all ranks must call each method together."""
    offloaded: bool = False
    unrounded: dict[str, Tensor] = field(default_factory=dict)
    """The base weights as stored, if they are more precise than the bf16 in which LoRA trains.

    Only the first rank keeps them, so that the merged model that it saves loses no precision.
    """
    obstacle: str | None = None
    """Why the model failed the check for the fast path, if it did."""
    towers: dict[str, nn.Module] = field(default_factory=dict)
    """A multimodal model's vision and audio towers, which stay on the CPU until it is saved."""
    first_adapters: dict[str, Tensor] = field(default_factory=dict)
    """The weights of the source's adapter, on the CPU, if they are being trained further."""

    def __post_init__(self) -> None:
        # Kept here, because during a pass FSDP puts unsharded tensors under the same names.
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())
        self.adapted = lora_layers.adapted_weights(self.model)
        self.quantised = quantised_layers(self.model)
        self.compiler = Compiler()
        # FSDP casts the weights as it gathers them.
        self.working = WorkingWeights(nn.Module() if self.root else self.model, self.hardware.dtype)

    @property
    def fast(self) -> bool:
        """Whether the model is on the fast path."""
        return self.fast_path is not None

    @classmethod
    def load(
        cls,
        source: ModelSource,
        hardware: Hardware,
        fast: bool,
        *,
        train: bool = False,
        lora: LoraConfig | None = None,
        checkpoint: Path | None = None,
        sharded: bool = False,
        offload: bool = False,
        seed: int = 0,
    ) -> "Policy":
        """Load the model, add LoRA adapters and shard it, as the arguments ask.

        With `fast`, it takes the fast path if it can. `checkpoint` is a folder from which the
        trained weights are restored. `seed` fixes any random initialisation, such as that of new
        adapters. The source's own adapter is trained further if there is `lora`, and else merged.
        """
        lora = lora if lora and lora.rank else None
        full_training = train and not lora
        if source.four_bit and sharded:
            raise InputError(NO_SHARDING)
        shards = checkpoint / SHARDS if checkpoint and (checkpoint / SHARDS).is_dir() else None
        kept_apart = source.adapter if lora or source.four_bit else None
        dtype: Any = hardware.dtype
        if full_training:
            dtype = "auto" if sharded else hardware.master  # sharding casts layer by layer
        saves, trained = train and distributed.is_first(), checkpoint or kept_apart
        with seeded(seed):
            if source.four_bit:
                model, towers, unrounded = read_in_four_bits(source, hardware, trained)
            else:
                base = replace(source, adapter=None) if kept_apart else source
                model, towers, unrounded = read_model(
                    base, dtype, trained, frozen=not full_training, exact=bool(lora and saves)
                )
                model.to(CPU if sharded else hardware.device)
        model.requires_grad_(full_training).eval()
        fast_path = obstacle = None
        try:
            fast_path = enter_fast_path(model, source.tokenizer) if fast else None
        except Obstacle as error:
            obstacle = str(error)
        skeleton, adapters, first_adapters = skeleton_of(model), None, {}
        if lora or kept_apart:
            resumed = None if shards else checkpoint
            with seeded(seed):
                saved = kept_apart or resumed
                adapters = add_adapters(model, lora or LoraConfig(), saved, source.revision)
            lora_layers.exclude_towers(adapters, list(towers))
            if not lora:
                model.requires_grad_(False)
            elif kept_apart:
                pairs = model.named_parameters()
                first_adapters = {n: p.data.to(CPU, copy=True) for n, p in pairs if p.requires_grad}
                if resumed:
                    lora_layers.restore_adapters(adapters, resumed)
        model.eval()
        root = None
        if sharded or shards:
            from outrider.models import sharding  # slow to import

            root = sharding.shard(model, hardware, offload) if sharded else None
        policy = cls(
            source, hardware, fast_path, model, skeleton, adapters, root, offload and sharded,
            unrounded if saves else {}, obstacle, towers if saves else {}, first_adapters,
        )  # fmt: skip
        weights = policy.trainable()
        if shards and (missing := weights.keys() - sharding.load_tensors({**weights}, shards)):
            raise InputError(f"{shards} lacks {len(missing)} weights, such as {min(missing)}.")
        return policy

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require gradients, by name."""
        return {name: p for name, p in self.parameters.items() if p.requires_grad}

    def run[T](self, forward: Callable[[], T]) -> T:
        """Call `forward`, through the FSDP root if there is one, which gathers its weights."""
        if not self.root:
            return forward()
        with warnings.catch_warnings():
            # The warning is about changing the output in place, which no caller does.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* a view")
            return self.root(forward)

    def reshard(self) -> None:
        """Free the root's gathered weights, which FSDP keeps after a pass that has no backward."""
        root: Any = self.root
        if root:
            root.reshard()

    @contextmanager
    def as_it_started(self) -> Iterator[None]:
        """Undo the training of the adapters for the time of the context."""
        if not self.first_adapters:
            is_new = self.adapters and not self.source.adapter
            with self.adapters.disable_adapter() if is_new else nullcontext():
                yield
            return
        trained = {name: weight.detach().clone() for name, weight in self.trainable().items()}
        try:
            self._set_weights(self.first_adapters)
            yield
        finally:
            try:
                self._set_weights(trained)
            except KeyboardInterrupt:  # a checkpoint follows, which must not have half of each
                self._set_weights(trained)
                raise

    def weights(
        self, dtype: torch.dtype, merged: bool = True, quantised: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the unsharded weights one at a time, under their names in the plain model.

        With `merged`, each LoRA update is added to its base weight. Weights in 4 bits are
        dequantised, or left out unless `quantised`.
        """
        for full_name in self.parameters:
            owner, _, kind = full_name.rpartition(".")
            packed = self.quantised.get(owner) if kind == "weight" else None
            if ".lora_" in full_name or (packed and not quantised):
                continue
            name = plain_name(full_name)
            layer = self.adapted.get(name) if merged else None
            if packed:
                weight = dequantised(packed)
            elif name in self.unrounded and dtype != torch.bfloat16:
                # The other ranks gather this weight, so the first must too.
                weight = self.unrounded[name].to(self._unsharded(full_name).device, dtype)
            else:
                weight = self._unsharded(full_name, None if layer else dtype)
            if layer:
                a, b = (self._unsharded(f"{layer}.lora_{x}.default.weight") for x in "AB")
                update = lora_layers.lora_update(self.model.get_submodule(layer), a, b)
                weight = rounded(update.add_(weight), dtype)
            yield name, weight.to(dtype)

    def fingerprint(self) -> str:
        """Hash an evenly spaced sample of each weight, ignoring adapters that began at zero.

        The weights are rounded to bf16 first, so the precision of loading does not matter.
        """
        digest = hashlib.sha256()
        for _, weight in self.weights(torch.bfloat16, merged=bool(self.source.adapter)):
            picked = weight.flatten()[:: max(1, weight.numel() // 4096)].contiguous()
            digest.update(picked.view(torch.int16).cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def sampling_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights to sample with: the model's own, unless they are merged or gathered.

        Those in 4 bits are left out.
        """
        if self.adapters or self.root or self.quantised:
            return self.weights(self.hardware.dtype, quantised=False)
        return ((name, weight.detach()) for name, weight in self.parameters.items())

    def for_sampling(self, filled: bool = True) -> PreTrainedModel:
        """Return a copy of the model's modules, which if `filled` has the `sampling_weights`.

        It shares the policy's 4-bit layers, and their adapters.
        """
        model = with_weights(self.skeleton, dict(self.sampling_weights()) if filled else {})
        names = map(plain_name, self.quantised)
        attach(model, {name: FourBitView(self.model.get_submodule(name)) for name in names})
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.hardware.device))
        return model

    def save_trained(self, folder: Path) -> None:
        """Save the weights that training changes: the adapters, or else the complete model."""
        if not self.adapters:
            return self.save_unsharded(folder)
        weights = {f"base_model.model.{name}": self._unsharded(name) for name in self.trainable()}
        # By default peft would fetch the base's config, to see whether tokens were added.
        options = {"state_dict": weights, "save_embedding_layers": False}
        save_pretrained(self.adapters, self.source, folder, **options)

    def save_unsharded(
        self,
        folder: Path,
        dtype: torch.dtype | None = None,
        instead: Iterator[tuple[str, Tensor]] | None = None,
    ) -> None:
        """Save a complete model for `from_pretrained`, by default in the master dtype.

        `instead` takes the place of its `weights`.
        """
        device, dtype = CPU if distributed.is_first() else "meta", dtype or self.hardware.master
        gathered: dict[str, Tensor] = {}
        for name, weight in instead or self.weights(dtype):
            if len(gathered) % 16 == 0:
                return_freed_memory()  # the temporaries of merging leave holes in the heap
            gathered[name] = weight.to(device)
        model = with_weights(self.skeleton, gathered)
        for name, tower in self.towers.items():
            weights = {key: weight.to(dtype) for key, weight in tower.named_parameters()}
            attach(model, {name: with_weights(tower, weights)})
        return_freed_memory()
        save_pretrained(model, self.source, folder)
        if self.adapters:
            distributed.once((folder / MERGED_FILE).touch)()

    def _unsharded(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        weight = self.parameters[name].detach().to(self.hardware.device, dtype)
        return weight.full_tensor() if self.root else weight

    @torch.no_grad()
    def _set_weights(self, weights: dict[str, Tensor]) -> None:
        self.working.discard()
        for name, weight in weights.items():
            if self.root:
                from outrider.models.sharding import copy_into

                copy_into(self.parameters[name], weight)
            else:
                self.parameters[name].copy_(weight)
