"""Finding and checking a model's config and tokenizer, before its weights are loaded."""

import contextlib
import json
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from jinja2 import TemplateError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file
from transformers.utils.hub import cached_files, extract_commit_hash

from outrider import distributed, fingerprints
from outrider.errors import InputError, first_line
from outrider.lab.pretrain import lab_model
from outrider.models.architecture import is_multimodal
from outrider.models.folders import ADAPTER_FILE, FOUR_BIT_FILE, refuse_shards
from outrider.storage import read_json

MERGE_FIRST = (
    "Merge it into its model with peft's merge_and_unload, save both, and give that folder."
)
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


@dataclass(frozen=True)
class ModelSource:
    """A model that has been checked but not loaded: its location, config and tokenizer."""

    name: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    end_tokens: frozenset[int]
    adapter: Path | None = None
    """A LoRA adapter that is part of the model. A run trains it further."""
    revision: str | None = None
    """The commit, for a model on the Hub."""
    four_bit: bool = False
    """Whether the linear layers of the decoder are held in 4 bits."""
    turn_end: int | None = None
    """The token that ends a reply in the chat template, if only that makes it an end token."""
    processor_files: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The files that prepare a multimodal model's images and audio, by name."""

    @property
    def stored_in_four_bits(self) -> bool:
        """Whether the checkpoint was quantised before it was saved."""
        return bool(getattr(self.config, "quantization_config", None))

    def in_four_bits(self, wanted: bool | None) -> "ModelSource":
        """Return the source in 4 bits or not. None leaves it as its files say."""
        if wanted is False and self.stored_in_four_bits:
            raise InputError(f"{self.name} is stored in 4 bits, so leave out --no-load-in-4bit.")
        source = self if wanted is None else replace(self, four_bit=wanted)
        if source.four_bit and not find_spec("bitsandbytes"):
            raise InputError("A 4-bit model needs its extra: pip install 'outrider[bitsandbytes]'")
        return source

    def without_turn_end(self) -> "ModelSource":
        """Return the source with only the end tokens that its files declare."""
        return replace(self, end_tokens=self.end_tokens - {self.turn_end}, turn_end=None)

    @distributed.once
    def fingerprint(self) -> str:
        """Hash the weight files, the config and any adapter, downloading them if necessary."""
        try:
            files = self._weight_files()
            settings = json.loads(Path(self._file("config.json")).read_bytes())
            if self.adapter:
                files += sorted(self.adapter.glob("adapter_*"))
            settings.pop("transformers_version", None)
            return fingerprints.of_data(fingerprints.of_files(files), sorted(settings.items()))
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"Cannot load {self.name}: {first_line(error)}") from error

    def _weight_files(self) -> list[Path]:
        for name in WEIGHT_FILES:
            with contextlib.suppress(OSError):
                return [Path(self._file(name))]
            try:
                index = json.loads(Path(self._file(f"{name}.index.json")).read_bytes())
            except OSError:
                continue
            shards = sorted(set(index["weight_map"].values()))
            return list(map(Path, cached_files(self.name, shards, revision=self.revision)))
        raise OSError(f"found no {WEIGHT_FILES[0]}.")

    def _file(self, name: str) -> str:
        if not (found := cached_file(self.name, name, revision=self.revision)):
            raise OSError(f"found no {name}.")
        return found

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model supports, if its config says."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def packed_length_limit(self) -> int | None:
        """The longest sequence on the fast path, if there is a limit.

        Beyond it, some rotary embeddings rescale by the longest sequence of the batch, so packing
        would change the result.
        """
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        for variant in [rope] if "rope_type" in rope else filter(None, rope.values()):
            if variant["rope_type"] == "longrope":
                return variant["original_max_position_embeddings"]
            if variant["rope_type"] == "dynamic":
                return self.context_length
        return None


def inspect_adapter(folder: Path, base: str | None, revision: str | None = None) -> ModelSource:
    """Check a LoRA adapter's folder and its base model, which `base` overrides if given."""
    settings = read_json(folder / ADAPTER_FILE)
    revision = revision or (None if base else settings.get("revision"))
    base = base or settings.get("base_model_name_or_path") or ""
    beside = folder.absolute().with_name(f"{folder.absolute().name}-base")
    if Path(base).name == beside.name and beside.is_dir():  # a run's copy, which moves with the run
        base = str(beside)
    try:
        if Path(base, ADAPTER_FILE).is_file():
            raise InputError(f"The base of {folder} is {base}, which is an adapter too.")
        source = inspect_model(base, revision)
    except InputError as error:
        raise InputError(f"{error} Name the model under {folder} with --base-model.") from error
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    tokenizer = AutoTokenizer.from_pretrained(folder) if has_tokenizer else source.tokenizer
    rows = source.config.get_text_config().vocab_size
    if len(tokenizer) > max(rows, len(source.tokenizer)):
        raise InputError(
            f"{folder} was trained with added tokens: its tokenizer has {len(tokenizer):,}, and "
            f"{source.name} has embeddings for {rows:,}. {MERGE_FIRST}"
        )
    end_tokens = source.without_turn_end().end_tokens | {tokenizer.eos_token_id} - {None}
    four_bit = source.four_bit or (folder / FOUR_BIT_FILE).is_file()
    source = replace(source, tokenizer=tokenizer, end_tokens=end_tokens, four_bit=four_bit)
    return _with_turn_end(replace(source, adapter=folder))


def inspect_model(name: str, revision: str | None = None, base: str | None = None) -> ModelSource:
    """Check that a folder, Hub id or `lab:NAME` is a causal LM that Outrider can train.

    A folder may also hold a LoRA adapter, whose base model `base` then overrides.
    """
    if name.startswith("lab:"):
        name = str(lab_model(name.removeprefix("lab:")))
    folder = Path(name)
    refuse_shards(folder)
    if (folder / ADAPTER_FILE).is_file():
        return inspect_adapter(folder, base, revision)
    if (folder.is_dir() or name.startswith(("/", "."))) and not (folder / "config.json").is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise InputError(f"{name} is not a model folder: it has no config.json.{hint}")
    try:
        # A branch may move while a run lasts, so every file is taken from one commit.
        found = None if folder.is_dir() else cached_file(name, "config.json", revision=revision)
        revision = extract_commit_hash(found, None)
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        advice = "Check its name, and that you have access to it."
        raise InputError(f"Cannot open the model {name}. {advice} ({first_line(error)})") from error
    # BERT and its kin have causal heads too, but attend both ways unless they are decoders.
    is_decoder = getattr(config, "is_decoder", False)
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    generates = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
    if not generates or config.is_encoder_decoder or encoder:
        raise InputError(f"{name} is a {config.model_type} model, not a causal language model.")
    quantisation = getattr(config, "quantization_config", None)
    if quantisation and not quantisation.get("load_in_4bit"):
        raise InputError(
            f"{name} is quantised in another way than to bitsandbytes' 4 bits. Give the model with "
            f"its full-precision weights, and --load-in-4bit if it must be small."
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name} has no tokenizer files. Save its tokenizer to the same folder.")
    name = str(folder.absolute()) if folder.is_dir() else name  # adapters save this path
    end_tokens = _end_tokens(name, revision, config, tokenizer)
    source = ModelSource(name, config, tokenizer, end_tokens, None, revision, bool(quantisation))
    return _with_turn_end(replace(source, processor_files=processor_files(name, revision, config)))


def processor_files(name: str, revision: str | None, config: PreTrainedConfig) -> dict[str, bytes]:
    """Read a multimodal model's processor files. Loading the processor would need torchvision."""
    files = {}
    for file in PROCESSOR_FILES if name and is_multimodal(config) else ():
        with contextlib.suppress(OSError):  # each is optional
            if found := cached_file(name, file, revision=revision):
                files[file] = Path(found).read_bytes()
    return files


def _with_turn_end(source: ModelSource) -> ModelSource:
    """Add to the end tokens the special token with which the chat template closes a reply.

    Base models such as Qwen2.5 come with a chat template, but do not declare that token.
    """
    tokenizer, reply = source.tokenizer, "THE_REPLY"
    chat = [{"role": "user", "content": "1"}, {"role": "assistant", "content": reply}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except (TemplateError, TypeError, ValueError):  # it has no template, or one that refuses this
        text = ""
    after = tokenizer.encode(text.partition(reply)[2].strip(), add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    token = after[0] if after and after[0] in added and added[after[0]].special else None
    if token is None or token in source.end_tokens or token == tokenizer.unk_token_id:
        return replace(source, turn_end=None)
    return replace(source, end_tokens=source.end_tokens | {token}, turn_end=token)


def _end_tokens(
    name: str, revision: str | None, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """Collect the end tokens from all three places that declare them, as these often differ."""
    declared = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    with contextlib.suppress(OSError):  # the file is optional
        declared.append(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id)
    lists = (ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None)
    return frozenset(token for ids in lists for token in ids)
