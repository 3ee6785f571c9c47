"""`outrider export`."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from outrider.config.commands import ExportConfig
from outrider.config.training import LoraConfig
from outrider.errors import InputError
from outrider.models.hardware import CPU, DTYPES, Hardware
from outrider.models.policy import Policy
from outrider.models.rounding import rounded
from outrider.models.source import ModelSource
from outrider.runs.checkpoints import PROGRESS_FILE, damage
from outrider.runs.folder import RunFolder
from outrider.runs.inputs import check_base
from outrider.runs.sources import start_of_run
from outrider.storage import atomic_folder, check_new_file

logger = logging.getLogger(__name__)


def export_checkpoint(config: ExportConfig) -> Path:
    """Save a checkpoint as an unsharded Hugging Face model, and return its folder."""
    check_new_file(config.out)
    (given,) = config.checkpoint
    checkpoint = max(given.glob("checkpoints/step-*"), default=given)
    if not (checkpoint / PROGRESS_FILE).is_file():
        raise InputError(f"{given} is not a checkpoint, or a run that has one.")
    if fault := damage(checkpoint):
        raise InputError(f"{checkpoint} is damaged: {fault}.")
    run = checkpoint.resolve().parent.parent
    settings = RunFolder.existing(run).settings()
    base = start_of_run(settings, config.base_model)
    if settings["lora"]["rank"] or config.interpolate < 1:
        check_base(run, base.name, base.fingerprint(), "--base-model")
    policy = Policy.load(
        base,
        Hardware(CPU, torch.float32),
        fast=False,
        train=True,
        lora=LoraConfig(**settings["lora"]),
        checkpoint=checkpoint,
    )
    dtype = DTYPES[config.precision]
    weights = _interpolated(base, policy, config.interpolate, dtype)
    with atomic_folder(config.out) as staging:
        policy.save_unsharded(staging, dtype, weights if config.interpolate < 1 else None)
    logger.info(f"The model of {checkpoint} is in {config.out}")
    return config.out


def _interpolated(
    base: ModelSource, trained: Policy, share: float, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the weights that lie this share of the way from the base's to the trained ones."""
    first = dict(Policy.load(base, trained.hardware, fast=False).weights(torch.float32))
    for name, weight in trained.weights(torch.float32):
        yield name, rounded(first.pop(name).lerp(weight, share), dtype)
