"""`outrider export`."""

import logging
from pathlib import Path

import torch

from outrider.config.commands import ExportConfig
from outrider.config.training import LoraConfig
from outrider.errors import InputError
from outrider.models.hardware import CPU, DTYPES, Hardware
from outrider.models.policy import Policy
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
    if settings["lora"]["rank"]:
        check_base(run, base.name, base.fingerprint(), "--base-model")
    policy = Policy.load(
        base,
        Hardware(CPU, torch.float32),
        fast=False,
        train=True,
        lora=LoraConfig(**settings["lora"]),
        checkpoint=checkpoint,
    )
    with atomic_folder(config.out) as staging:
        policy.save_unsharded(staging, DTYPES[config.precision])
    logger.info(f"The model of {checkpoint} is in {config.out}")
    return config.out
