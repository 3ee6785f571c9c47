"""Recognising folders that hold something other than a plain Hugging Face model."""

import shlex
from pathlib import Path

from outrider.config.adapters import ADAPTER_FILE as ADAPTER_FILE
from outrider.errors import InputError

SHARDS = "shards"
MERGED_FILE = ".merged-lora"
"""Marks a model with a merged LoRA update, which loading in bf16 must not round away."""
FOUR_BIT_FILE = "4-bit-base.txt"
"""Says that an adapter, or the one merged into a model, was trained on a base in 4 bits."""


def refuse_shards(folder: Path) -> None:
    """Raise, with the command that merges it, if `folder` is our or verl's sharded checkpoint."""
    if (folder / SHARDS).is_dir():
        raise InputError(
            f"{folder} is a sharded checkpoint. Make a model of it with: outrider export "
            f"{shlex.quote(str(folder))} --out DIR"
        )
    for actor in folder, folder / "actor":
        fsdp = any(actor.glob("model_world_size_*_rank_*.pt"))
        if fsdp or (actor / "dist_ckpt").is_dir():
            target = shlex.quote(str(actor / "merged"))
            raise InputError(
                f"{folder} holds verl's unmerged shards. Merge them with: python -m "
                f"verl.model_merger merge --backend {'fsdp' if fsdp else 'megatron'} "
                f"--local_dir {shlex.quote(str(actor))} --target_dir {target}"
            )
