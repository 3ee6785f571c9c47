"""Reading a model's weights from its files."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from outrider.errors import InputError, first_line
from outrider.models import four_bit
from outrider.models.adapters import with_adapter_merged
from outrider.models.architecture import (
    attach,
    auto_class,
    detach_towers,
    on_meta,
    tower_names,
    with_weights,
)
from outrider.models.folders import MERGED_FILE
from outrider.models.hardware import CPU, Hardware, keep_freed_memory
from outrider.models.rounding import rounded
from outrider.models.source import ModelSource
from outrider.user_code.process import without_progress_bars


class Loaded(NamedTuple):
    """A model's text side, and what is kept on the CPU so that it can be saved whole."""

    model: PreTrainedModel
    towers: dict[str, nn.Module]
    unrounded: dict[str, Tensor]
    """The weights as stored, if they are more precise than the bf16 in which the model computes."""


def read_model(
    source: ModelSource, dtype: Any, trained: Path | None, *, frozen: bool, exact: bool
) -> Loaded:
    """Read the model onto the CPU, with the source's adapter merged into it.

    `trained` is the checkpoint or adapter that the model is read for. Unless the model is `frozen`,
    a checkpoint's weights replace the source's. With `exact`, the `unrounded` weights are kept.
    """
    weights = trained if trained and not frozen and (trained / "config.json").is_file() else None
    loader = auto_class(source.config, trained or source.adapter)
    model = _read(loader, source, weights, dtype)
    if dtype == torch.bfloat16 and Path(weights or source.name, MERGED_FILE).exists():
        stored = dict(_read(loader, source, weights, "auto").named_parameters())
        for name, weight in model.named_parameters():
            weight.data = rounded(stored.pop(name).data, weight.dtype)
    if source.adapter:
        model = with_adapter_merged(model, source.adapter)
    towers, unrounded = detach_towers(model), {}
    if exact and dtype == torch.bfloat16 and getattr(source.config, "dtype", None) != dtype:
        stored_model, towers, _ = read_model(source, "auto", trained, frozen=frozen, exact=False)
        pairs = stored_model.named_parameters()
        unrounded = {name: p.detach().clone() for name, p in pairs if p.dtype != dtype}
    return Loaded(model, towers, unrounded)


def read_in_four_bits(source: ModelSource, hardware: Hardware, trained: Path | None) -> Loaded:
    """Read the model onto the device, quantising each layer on its way unless it is stored so."""
    if not hardware.cuda:
        # Each matrix passes through large temporaries, which would leave the heap full of holes.
        keep_freed_memory(1 << 20)
    options: dict[str, Any] = {"device_map": {"": hardware.device}}
    if not source.stored_in_four_bits:
        options["quantization_config"] = four_bit.nf4_config(on_meta(source.config, trained))
    model = _read(auto_class(source.config, trained), source, None, "auto", **options)
    towers = {name: tower.to(CPU) for name, tower in detach_towers(model).items()}
    for tower in towers.values():
        _dequantise(tower)
    return Loaded(model, towers, four_bit.compute_in(model, hardware.dtype))


def skeleton_of(model: PreTrainedModel) -> PreTrainedModel:
    """Copy a model's modules, with parameters on the meta device and no layer in 4 bits."""
    if not four_bit.quantised_layers(model):
        return with_weights(model, {})
    skeleton = on_meta(model.config)
    present = dict(model.named_modules())
    attach(skeleton, dict.fromkeys(name for name in tower_names(skeleton) if name not in present))
    # The fast path has left its notes on the modules, and the meta device has no buffer's values.
    for name, module in skeleton.named_modules():
        original = present[name]
        for key, buffer in original.named_buffers(recurse=False):
            setattr(module, key, buffer)
        vars(module).update({k: v for k, v in vars(original).items() if k.startswith("outrider_")})
    skeleton.generation_config = model.generation_config
    return skeleton.eval()


def weightless(source: ModelSource) -> PreTrainedModel:
    """Build what a device holds of the model on the meta device: all of it but its towers."""
    model = on_meta(source.config, source.adapter)
    detach_towers(model)
    return model


def _dequantise(tower: nn.Module) -> None:
    """Restore the layers of a tower that a checkpoint holds in 4 bits."""
    for name, layer in four_bit.quantised_layers(tower).items():
        linear = nn.Linear(layer.in_features, layer.out_features, device="meta")
        linear.weight, linear.bias = nn.Parameter(four_bit.dequantised(layer)), layer.bias
        attach(tower, {name: linear})


@without_progress_bars()
def _read(
    loader: Any, source: ModelSource, checkpoint: Path | None, dtype: Any, **options: Any
) -> PreTrainedModel:
    weights = checkpoint or source.name
    try:
        model, report = loader.from_pretrained(
            weights,
            revision=None if checkpoint else source.revision,
            dtype=dtype,
            output_loading_info=True,
            **options,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load {weights}: {first_line(error)}") from error
    if missing := report["missing_keys"]:  # transformers has filled them with random numbers
        raise InputError(f"{weights} lacks {len(missing)} weights, such as {min(missing)}.")
    return model
