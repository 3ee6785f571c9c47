"""The `lora` settings of a saved adapter, which a run that trains it further takes as its own."""

import math
from pathlib import Path
from typing import Any

from outrider.errors import InputError
from outrider.storage import read_json

ADAPTER_FILE = "adapter_config.json"


def lora_table(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the rank, alpha and targets in the fields of peft's `LoraConfig`."""
    rank, alpha, targets = (settings.get(key) for key in ("r", "lora_alpha", "target_modules"))
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise InputError(f"The {ADAPTER_FILE} of --model has no r and lora_alpha, as LoRA's has.")
    return {
        "rank": rank,
        # rsLoRA scales by alpha over the root of the rank, and plain LoRA by alpha over the rank.
        "alpha": alpha * (math.sqrt(rank) if settings.get("use_rslora") else 1),
        "targets": [targets] if isinstance(targets, str) else sorted(targets or ()),
    }


def with_own_lora(values: Any) -> Any:
    """Fill the `lora` table of a run's settings from its model, if that is an adapter's folder."""
    if not isinstance(values, dict):
        return values
    model, given = values.get("model"), values.get("lora", {})
    if not (isinstance(model, str | Path) and isinstance(given, dict)):
        return values
    if not (file := Path(model, ADAPTER_FILE)).is_file():
        return values
    return values | {"lora": lora_table(read_json(file)) | given}
