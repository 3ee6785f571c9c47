"""Loaded models, tokenizers and peft configs among a command's settings.

A loaded model is saved once into the output folder, and its setting becomes that path. Resuming,
exporting and vLLM then work as with any model folder, and the user's object is never changed.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider import distributed, storage
from outrider.config.adapters import lora_table
from outrider.config.values import Values, flatten, merge
from outrider.errors import InputError
from outrider.runs.folder import LOADED_MODELS, RunFolder
from outrider.runs.scratch import Scratch
from outrider.runs.settings import given_values
from outrider.user_code.loaded import is_model, tokenizer_fingerprint, tokenizer_for

if TYPE_CHECKING:
    from outrider.models.in_memory import ModelInMemory

FINGERPRINT_FILE = ".fingerprint"
PASS_ONE = "Pass its tokenizer as `tokenizer`."


class LoadedModels:
    """Replaces the objects in a command's keywords with paths and tables, which are in `settings`.

    The paths exist inside `saved`. `training` says whether the command is `train` or `evaluate`.
    """

    def __init__(self, file: str | Path | None, keywords: Values, training: bool) -> None:
        self.settings, self.training = merge(keywords), training
        if self.settings.get("lora", {}) is None:  # as TRL's peft_config may be
            del self.settings["lora"]
        self.tokenizer = self.settings.pop("tokenizer", None)
        self.writers: dict[Path, tuple[Callable[[], str], Callable[[Path], None]]] = {}
        """For each folder to write, the functions that give its fingerprint and that fill it."""
        self.scratch: Scratch | None = None
        self.values = given_values(file, self.settings)
        model, lora = self.values.get("model"), self.settings.get("lora")
        if self.tokenizer is not None and (not model or self.values.get("endpoint")):
            raise InputError("`tokenizer` needs a local `model`.")
        if training and model is not None and _is_peft_config(lora):
            self.settings["lora"] = self._lora_settings(lora, model)
        if isinstance(model, list | tuple) and not training:
            self.settings["model"] = [self._placed(m, f"model-{n}") for n, m in enumerate(model, 1)]
        elif model is not None and (placed := self._placed(model, "model")) is not model:
            self.settings["model"] = placed
        if training and is_model(reference := self.settings.get("reference")):
            self.settings["reference"] = self._placed(reference, "reference")

    @contextmanager
    def saved(self, folder: RunFolder) -> Iterator[None]:
        """Save the models. An evaluation's copies are deleted again once it has succeeded."""
        if self.scratch and distributed.world_size() > 1:
            raise InputError("On several ranks a loaded model needs `out`, a folder that all see.")
        if self.writers:
            distributed.once(self._write)(self.training and folder.has_trained())
        yield
        if self.writers and (self.scratch or not self.training):
            distributed.once(lambda: shutil.rmtree(self._root()))()

    def _root(self) -> Path:
        if (out := self.values.get("out")) and not self.values.get("dry_run"):
            return Path(out, LOADED_MODELS).absolute()
        self.scratch = self.scratch or Scratch()
        return Path(self.scratch, LOADED_MODELS)

    def _placed(self, model: Any, name: str) -> Any:
        """Return the path that will hold the model, or a model's name if that needs no copy."""
        if not is_model(model) and self.tokenizer is None:
            return model
        from outrider.models.in_memory import ModelInMemory

        if not is_model(model):
            return self._with_other_tokenizer(model, name)
        loaded = ModelInMemory(model)
        tokenizer = tokenizer_for(loaded.base, self.tokenizer, PASS_ONE)
        if self.training and name == "model":
            self._check_for_training(loaded)
        if not loaded.has_trained_adapter:
            return self._planned(loaded, tokenizer, name)
        base, path = Path(self._planned(loaded, tokenizer, f"{name}-base")), self._root() / name
        fingerprint = partial(loaded.fingerprint, tokenizer, with_adapter=True)
        self.writers[path] = fingerprint, partial(loaded.save_adapter, base=base)
        return str(path)

    def _planned(self, loaded: "ModelInMemory", tokenizer: Any, name: str) -> str:
        fingerprint = partial(loaded.fingerprint, tokenizer, with_adapter=False)
        path = self._root() / name
        self.writers[path] = fingerprint, partial(loaded.save_base, tokenizer=tokenizer)
        return str(path)

    def _with_other_tokenizer(self, model: Any, name: str) -> Any:
        from outrider.models.architecture import auto_class
        from outrider.models.in_memory import ModelInMemory
        from outrider.models.source import inspect_model
        from outrider.user_code.process import without_progress_bars

        source = inspect_model(str(model), self.values.get("revision"))
        tokenizer = tokenizer_for(None, self.tokenizer, PASS_ONE)
        if tokenizer_fingerprint(tokenizer) == tokenizer_fingerprint(source.tokenizer):
            return model
        if source.adapter:
            raise InputError(f"To give the adapter {model} another tokenizer, pass a PeftModel.")
        source.fingerprint()  # which reports weights that cannot be found
        with without_progress_bars():
            loaded, report = auto_class(source.config).from_pretrained(
                source.name, revision=source.revision, dtype="auto", output_loading_info=True
            )
        if missing := report["missing_keys"]:
            raise InputError(f"{model} lacks {len(missing)} weights, such as {min(missing)}.")
        return self._planned(ModelInMemory(loaded), tokenizer, name)

    def _check_for_training(self, loaded: "ModelInMemory") -> None:
        if loaded.adapted and self.settings.get("lora"):
            raise InputError("A PeftModel has its adapter already, so leave out `lora`.")
        if loaded.has_trained_adapter:
            self.settings["lora"] = lora_table(vars(loaded.lora))
        elif loaded.adapted:
            self.settings["lora"] = self._lora_settings(loaded.lora, loaded.base)
        if loaded.adapted or not flatten(merge(self.values, self.settings)).get("lora.rank"):
            loaded.check_all_trainable()

    def _lora_settings(self, config: Any, model: Any) -> Values:
        from outrider.models.in_memory import ModelInMemory
        from outrider.models.peft_settings import lora_settings
        from outrider.models.source import inspect_model

        if is_model(model):
            return lora_settings(config, ModelInMemory(model).base.config)
        return lora_settings(config, inspect_model(str(model), self.values.get("revision")).config)

    def _write(self, has_trained: bool) -> None:
        for path, (fingerprint, save) in self.writers.items():
            file, value = path / FINGERPRINT_FILE, fingerprint()
            if file.is_file() and file.read_text() == value:
                continue
            if path.exists() and has_trained and not self.scratch:
                raise InputError(
                    f"Cannot resume {path.parents[1]}: the model or tokenizer that you passed is "
                    f"not the one that it began with. Leave both out to use the copy in {path}."
                )
            if path.exists():
                storage.remove_folder(path)
            with storage.atomic_folder(path) as staging:
                save(staging)
                (staging / FINGERPRINT_FILE).write_text(value)


def _is_peft_config(value: Any) -> bool:
    return not isinstance(value, Mapping) and hasattr(value, "peft_type")
