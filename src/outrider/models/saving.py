"""Writing a model or an adapter with the files that belong beside its weights."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from outrider import distributed
from outrider.models.folders import FOUR_BIT_FILE
from outrider.models.source import ModelSource
from outrider.user_code.process import without_progress_bars

OF_MERGED = """\
This model is a LoRA adapter merged into the base that it was trained on: {name} in 4 bits.
The base was dequantised first, so these weights are the trained policy in full precision. They keep
the error of the quantisation, and differ from the adapter merged into the unquantised base.
Quantising them again would round most of the update away. To run the policy in 4 bits, load the
adapter onto the 4-bit base.
"""
OF_ADAPTER = """\
This adapter was trained on {name} in 4 bits.
While this file is here, Outrider loads the base in the same way, unless --no-load-in-4bit is given.
"""


@distributed.once
@without_progress_bars()
def save_pretrained(model: Any, source: ModelSource, folder: Path, **options: Any) -> None:
    """Save a model or a `PeftModel`, with its source's tokenizer and processor files."""
    # transformers loads generation configs that its save_pretrained refuses, such as a temperature
    # without do_sample.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(folder, **options)
    model.generation_config = settings
    whole = isinstance(model, PreTrainedModel)
    if whole:
        settings.to_json_file(folder / "generation_config.json")
    source.tokenizer.save_pretrained(folder)
    for name, content in source.processor_files.items():
        (folder / name).write_bytes(content)
    if source.four_bit:
        note = OF_MERGED if whole else OF_ADAPTER
        (folder / FOUR_BIT_FILE).write_text(note.format(name=source.name))
