"""Settings for running a model, which training and evaluation share."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from outrider.config.fields import Count, JsonTable, Location, Seconds, Settings, Sources, Workers
from outrider.config.grading import PromptConfig
from outrider.config.sampling import SetOverrides


class VllmConfig(Settings):
    """vLLM

    The settings that apply with `--sampler vllm`.
    """

    tensor_parallel: Workers = 1
    """The number of ranks that share one copy of the model (vLLM's tensor_parallel_size)."""
    memory_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The fraction of each GPU's memory for vLLM's weights and KV cache while it samples (vLLM's
    gpu_memory_utilization)."""
    options: JsonTable = {}
    """Further keyword arguments for vllm.LLM, as JSON."""


class EngineConfig(Settings):
    """Hardware and speed

    The settings that choose the device and the inference engine.
    """

    may_change = {
        *("device", "precision", "sampler", "fast_path", "cache_tokens", "concurrent_rollouts"),
        *("rank_timeout", "vllm", "compile"),
    }

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs."""
    precision: Literal["auto", "fp32", "bf16", "fp64"] = "auto"
    """The compute dtype. auto chooses bf16 where it is fast. Trained weights are kept in at least
    fp32."""
    sampler: Literal["built-in", "vllm"] = "built-in"
    """The inference engine that generates the responses."""
    fast_path: bool = True
    """Use the fast sampler and learner if the model passes their check."""
    compile: bool | None = None
    """Compile the model's layers with torch.compile. By default this is on if the run is long
    enough to gain by it."""
    cache_tokens: Annotated[int, Field(gt=0, le=1 << 27)] | None = None
    """The size of the sampler's KV cache, in tokens. By default it is sized from free memory."""
    concurrent_rollouts: Count = 512
    """The maximum number of rollouts that a rank samples at once (like vLLM's max_num_seqs)."""
    rank_timeout: Seconds = 3600
    """The seconds that a rank waits for the others before it ends the run (TRL's ddp_timeout)."""
    vllm: VllmConfig = VllmConfig()

    @property
    def team(self) -> int:
        """The number of ranks that sample the same prompts together: the tensor-parallel size."""
        return self.vllm.tensor_parallel if self.sampler == "vllm" else 1


class LoadingConfig(Settings):
    """The model

    The settings for how a model is loaded, which training and evaluation share.
    """

    base_model: Location | None = None
    """The base model of a LoRA adapter, if it is no longer at the path that the adapter names."""
    load_in_4bit: bool | None = None
    """Hold the linear layers in 4 bits (NF4), as QLoRA does. Training then needs LoRA. By default
    this is on for a checkpoint in 4 bits, and for an adapter that Outrider trained on one."""
    end_at_turn: bool = True
    """End a response at the token with which the chat template ends a reply, even if the model does
    not declare it as an end token, as base models often do not."""


class RunConfig(EngineConfig, PromptConfig):
    """General

    These are the settings of every command that samples from a model.
    """

    may_change = {"out"}
    marks: ClassVar[set[str]] = set()
    """The settings whose presence shows that a stored config.toml belongs to this command."""

    data: Sources
    """The problems: files, folders, Hub data sets or task:NAME."""
    out: Path | None = None
    """The folder for results. An evaluation that it already holds is continued."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub. A run stores the commit and stays on it."""
    split_by: str = "data_source"
    """Make one evaluation set for each value of this column. '' keeps a file as one set."""
    sets: dict[str, SetOverrides] = {}
    """Sampling settings for a single evaluation set, as in --sets.NAME.temperature."""
    seed: NonNegativeInt = 0
    """The random seed. It fixes the order of the problems and every sample."""
