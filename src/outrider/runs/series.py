"""Finding the models in folders of checkpoints, as Outrider, TRL and verl write them."""

import re
from pathlib import Path

from outrider.runs.inputs import INPUTS_FILE
from outrider.runs.migrations import read_settings
from outrider.storage import CONFIG_FILE

NUMBERED = re.compile(r"(?:^|/)(?:checkpoint-|global_step_|step[-_])(\d+)(?=/|$)")


def find_series(names: list[str]) -> dict[int, str]:
    """Return the models that the names or folders hold, by training step.

    If the paths do not give distinct steps, the models are numbered from 0 in the given order.
    """
    models = [model for name in names for model in _expand(name)]
    found = [NUMBERED.findall(model) for model in models]
    steps = [int(numbers[-1]) if numbers else 0 for numbers in found]
    if len(set(steps)) < len(steps):
        return dict(enumerate(models))
    return dict(sorted(zip(steps, models, strict=True)))


def run_of(model: Path) -> Path | None:
    """Return the run folder that is `model` or holds it as an adapter or checkpoint, or None."""
    folders = model.absolute(), *model.absolute().parents[:2]
    return next((folder for folder in folders if (folder / INPUTS_FILE).is_file()), None)


def _expand(name: str) -> list[str]:
    folder = Path(name)
    if not folder.is_dir() or _has_weights(folder):
        return [name]
    for inner in "actor/merged", "actor/huggingface", "merged", "huggingface":
        if _has_weights(folder / inner):
            return [str(folder / inner)]
    kept = "snapshots" if (folder / "snapshots").is_dir() else "checkpoints"
    inside = [*folder.glob("*"), *folder.glob(f"{kept}/*")]
    checkpoints = sorted(path for path in inside if NUMBERED.match(path.name) and path.is_dir())
    models = [model for path in checkpoints for model in _expand(str(path))]
    if models and (folder / CONFIG_FILE).is_file():
        return [read_settings(folder / CONFIG_FILE)["model"], *models]
    return models or [name]


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("*_model*.bin"))
