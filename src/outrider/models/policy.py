"""The model being trained: loading, LoRA, saving, and the copy that the sampler runs."""

import copy
import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from outrider import distributed
from outrider.config.training import LoraConfig
from outrider.errors import InputError, first_line
from outrider.models.compiler import Compiler
from outrider.models.fast_path import FastPath, Obstacle, enter_fast_path
from outrider.models.folders import SHARDS
from outrider.models.hardware import Hardware
from outrider.models.rounding import rounded
from outrider.models.source import MERGE_FIRST, ModelSource
from outrider.models.working_weights import WorkingWeights
from outrider.user_code.process import seeded, without_progress_bars

T = TypeVar("T")
CPU = torch.device("cpu")
MERGED_FILE = ".merged-lora"
"""Marks a model with a merged LoRA update, which loading in bf16 must not round away."""


@dataclass
class Policy:
    """A loaded causal LM, with its LoRA adapters and its FSDP sharding if it has them."""

    source: ModelSource
    hardware: Hardware
    fast_path: FastPath | None
    """Set if the model uses Outrider's attention, and with it prefix trees and the fast sampler."""
    model: PreTrainedModel
    """Always in eval mode: dropout would make the trained policy differ from the sampled one."""
    skeleton: PreTrainedModel
    """A copy of `model` on the meta device, without adapters or sharding."""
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

    def __post_init__(self) -> None:
        # Kept here, because during a pass FSDP puts unsharded tensors under the same names.
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())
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
        adapters.
        """
        lora = lora if lora and lora.rank else None
        full_training = train and not lora
        shards = checkpoint / SHARDS if checkpoint and (checkpoint / SHARDS).is_dir() else None
        checkpoint = None if shards else checkpoint
        dtype: Any = hardware.dtype
        if full_training:
            dtype = "auto" if sharded else hardware.master  # sharding casts layer by layer
        with seeded(seed):
            model = _read(source, checkpoint if full_training else None, dtype)
        model.to(CPU if sharded else hardware.device).requires_grad_(full_training).eval()
        fast_path = obstacle = None
        try:
            fast_path = enter_fast_path(model, source.tokenizer) if fast else None
        except Obstacle as error:
            obstacle = str(error)
        skeleton = _with_weights(model, {n: p.to("meta") for n, p in model.named_parameters()})
        with seeded(seed):
            adapters = add_adapters(model, lora, checkpoint, source.revision) if lora else None
        unrounded = {}
        stored_dtype = getattr(source.config, "dtype", None)
        loses_precision = dtype == torch.bfloat16 and stored_dtype != torch.bfloat16
        if lora and train and loses_precision and distributed.is_first():
            exact = _read(source, None, "auto").named_parameters()
            unrounded = {name: p.detach().clone() for name, p in exact if p.dtype != dtype}
        model.eval()
        if not (sharded or shards):
            return cls(
                source,
                hardware,
                fast_path,
                model,
                skeleton,
                adapters,
                unrounded=unrounded,
                obstacle=obstacle,
            )

        from outrider.models import sharding  # slow to import

        root = sharding.shard(model, hardware, offload) if sharded else None
        policy = cls(
            source,
            hardware,
            fast_path,
            model,
            skeleton,
            adapters,
            root,
            offload,
            unrounded,
            obstacle,
        )
        trained = policy.trainable()
        if shards and (missing := trained.keys() - sharding.load_tensors({**trained}, shards)):
            raise InputError(f"{shards} lacks {len(missing)} weights, such as {min(missing)}.")
        return policy

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require gradients, by name."""
        return {name: p for name, p in self.parameters.items() if p.requires_grad}

    def run(self, forward: Callable[[], T]) -> T:
        """Call `forward`, through the FSDP root if there is one, which gathers its weights."""
        if not self.root:
            return forward()
        with warnings.catch_warnings():
            # The warning is about changing the output in place, which no caller does.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* a view")
            return self.root(forward)

    def weights(self, dtype: torch.dtype, merged: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield the unsharded weights one at a time, under their names in the plain model.

        With `merged`, each LoRA update is added to its base weight.
        """
        for name in self.parameters:
            if ".lora_" in name:
                continue
            layer, adapted, kind = name.partition(".base_layer.")
            merges = adapted and kind == "weight" and merged
            weight = self._unsharded(name, None if merges else dtype)
            name = name.replace(".base_layer.", ".")
            if name in self.unrounded and dtype != torch.bfloat16:
                weight = self.unrounded[name].to(weight.device, dtype)
            if merges:
                a, b = (self._unsharded(f"{layer}.lora_{x}.default.weight") for x in "AB")
                module = self.model.get_submodule(layer)
                change = module.scaling["default"] * b @ a
                weight = rounded(weight + (change.T if module.fan_in_fan_out else change), dtype)
            yield name, weight

    def fingerprint(self) -> str:
        """Hash an evenly spaced sample of each weight, ignoring LoRA adapters.

        The weights are rounded to bf16 first, so the precision of loading does not matter.
        """
        digest = hashlib.sha256()
        for _, weight in self.weights(torch.bfloat16, merged=False):
            picked = weight.flatten()[:: max(1, weight.numel() // 4096)].contiguous()
            digest.update(picked.view(torch.int16).cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def sampling_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights to sample with: the model's own, unless they are merged or gathered."""
        if self.adapters or self.root:
            return self.weights(self.hardware.dtype)
        return ((name, weight.detach()) for name, weight in self.parameters.items())

    def for_sampling(self) -> PreTrainedModel:
        """Return a copy of the model's modules that has the `sampling_weights`."""
        return _with_weights(self.skeleton, dict(self.sampling_weights())).to(self.hardware.device)

    def save_trained(self, folder: Path) -> None:
        """Save the weights that training changes: the adapters, or else the complete model."""
        if not self.adapters:
            return self.save_unsharded(folder)
        weights = {f"base_model.model.{name}": self._unsharded(name) for name in self.trainable()}
        self._save(self.adapters, folder, state_dict=weights)

    def save_unsharded(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Save a complete model for `from_pretrained`, by default in the master dtype."""
        device = CPU if distributed.is_first() else "meta"
        weights = {name: w.to(device) for name, w in self.weights(dtype or self.hardware.master)}
        self._save(_with_weights(self.skeleton, weights), folder)
        if self.adapters:
            distributed.once((folder / MERGED_FILE).touch)()

    def _unsharded(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        weight = self.parameters[name].detach().to(self.hardware.device, dtype)
        return weight.full_tensor() if self.root else weight

    @distributed.once
    @without_progress_bars()
    def _save(self, model: Any, folder: Path, **options: Any) -> None:
        # transformers loads generation configs that its save_pretrained refuses, such as a
        # temperature without do_sample.
        settings, model.generation_config = model.generation_config, GenerationConfig()
        model.save_pretrained(folder, **options)
        model.generation_config = settings
        if model is not self.adapters:
            settings.to_json_file(folder / "generation_config.json")
        self.source.tokenizer.save_pretrained(folder)


@without_progress_bars()
def _read(source: ModelSource, checkpoint: Path | None, dtype: Any) -> PreTrainedModel:
    weights = checkpoint or source.name
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            weights,
            revision=None if checkpoint else source.revision,
            dtype=dtype,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load {weights}: {first_line(error)}") from error
    if missing := report["missing_keys"]:  # transformers has filled them with random numbers
        raise InputError(f"{weights} lacks {len(missing)} weights, such as {min(missing)}.")
    if dtype == torch.bfloat16 and Path(weights, MERGED_FILE).exists():
        exact = dict(_read(replace(source, adapter=None), checkpoint, "auto").named_parameters())
        for name, weight in model.named_parameters():
            weight.data = rounded(exact.pop(name).data, weight.dtype)
    return _with_adapter_merged(model, source.adapter) if source.adapter else model


def _with_adapter_merged(model: PreTrainedModel, adapter: Path) -> PreTrainedModel:
    """Merge a saved LoRA adapter into the model, without rounding its update away in bf16."""
    import peft
    from peft.tuners.lora import LoraLayer

    try:
        adapted = peft.PeftModel.from_pretrained(model, adapter)
    except (RuntimeError, ValueError, OSError, SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{adapter} does not fit its base model ({cause:.300}). Name that with --base-model. "
            f"If tokens were added to it: {MERGE_FIRST}"
        ) from error
    for layer in adapted.modules():
        if not isinstance(layer, LoraLayer):
            continue
        weight = getattr(layer.get_base_layer(), "weight", None)
        if weight is not None and weight.dtype == torch.bfloat16:
            weight.data = weight.data.float()
            layer.merge()
            weight.data = rounded(weight.data, torch.bfloat16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(All adapters are|Already following adapters)")
        return adapted.merge_and_unload()


def _with_weights(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> PreTrainedModel:
    """Copy a model's modules, with `weights` as its frozen parameters. No weight is copied."""
    new = {
        id(p): nn.Parameter(weights[name].detach(), False) for name, p in model.named_parameters()
    }
    return copy.deepcopy(model, new)


def weightless(source: ModelSource) -> PreTrainedModel:
    """Build the model on the meta device, so that it has shapes but takes no memory."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(source.config))


def check_lora(source: ModelSource, lora: LoraConfig) -> None:
    """Refuse LoRA targets that name no layer, before any weights are loaded."""
    if not (lora.rank and lora.targets):
        return
    skeleton = weightless(source)
    embeddings = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    layers = [
        name
        for name, module in skeleton.named_modules()
        if module not in embeddings and any(p.ndim == 2 for p in module.parameters(recurse=False))
    ]
    for target in lora.targets:
        if not any(name.endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise InputError(
                f"--lora.targets: {target} leaves nothing to train. Choose from {known}."
            )


def add_adapters(
    model: PreTrainedModel, lora: LoraConfig, checkpoint: Path | None, revision: str | None = None
) -> Any:
    """Wrap the model in a `PeftModel`, with new adapters or with those saved in `checkpoint`."""
    import peft  # slow to import, and only runs with LoRA need it

    if checkpoint:
        return peft.PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.targets or "all-linear",
    )
    return peft.get_peft_model(model, settings, revision=revision)
