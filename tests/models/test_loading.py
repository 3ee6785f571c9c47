import json

import pytest
import tiny
from transformers import BertConfig

from outrider import InputError


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


DAMAGE = {
    "not a causal language model": lambda folder: BertConfig().save_pretrained(folder),
    "is quantised": lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}),
    "such as lm_head.weight": lambda folder: edit_config(folder, tie_word_embeddings=False),
    "Cannot load": lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
    "has no r and lora_alpha": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "tokenizer": lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_model_that_cannot_be_trained_as_it_is_is_refused(train, tmp_path, message):
    model = tiny.save_model(tmp_path / "model")
    DAMAGE[message](tmp_path / "model")
    with pytest.raises(InputError, match=message):
        train(model=model)
    assert not (tmp_path / "run").exists()
