"""Settings for running a model, which training and evaluation share."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeInt,
)

from outrider.config.fields import Count, JsonTable, Seconds, Settings, Sources, Workers
from outrider.config.grading import PromptConfig
from outrider.config.sampling import SetOverrides


class VllmConfig(Settings):
    """vLLM"""

    tensor_parallel: Workers = 1
    """Ranks that hold one copy of the model between them."""
    memory_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Of each GPU's memory, for vLLM's weights and cache while it samples."""
    options: JsonTable = {}
    """Further arguments for vllm.LLM, as JSON."""


class EngineConfig(Settings):
    """Hardware and speed"""

    may_change = {
        *("device", "precision", "sampler", "fast_path", "cache_tokens", "concurrent_rollouts"),
        *("rank_timeout", "vllm"),
    }

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs."""
    precision: Literal["auto", "fp32", "bf16", "fp64"] = "auto"
    """Of the arithmetic; auto takes bf16 where it is fast. Trained weights are at least fp32."""
    sampler: Literal["built-in", "vllm"] = "built-in"
    """What generates the responses."""
    fast_path: bool = True
    """Use the fast sampler and learner for the model families that they support."""
    cache_tokens: Annotated[int, Field(gt=0, le=1 << 27)] | None = None
    """The size of the sampler's KV cache, in tokens. By default it is sized from free memory."""
    concurrent_rollouts: Count = 512
    """The most rollouts that a rank samples at once."""
    rank_timeout: Seconds = 3600
    """Seconds that a rank waits for the others, before it ends the run."""
    vllm: VllmConfig = VllmConfig()

    @property
    def team(self) -> int:
        """So many ranks sample the same prompts together."""
        return self.vllm.tensor_parallel if self.sampler == "vllm" else 1


class RunConfig(EngineConfig, PromptConfig):
    """General

    These are the settings of every command that samples from a model.
    """

    may_change = {"out"}
    marks: ClassVar[set[str]] = set()
    """Settings by which a stored config.toml is known to be of this command."""

    data: Sources
    """Files, folders, Hub data sets or task:NAME."""
    out: Path | None = None
    """The folder for results. An evaluation that it already holds is continued."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub. A run stores the commit, and keeps to it."""
    split_by: str = "data_source"
    """Evaluate apart each value of this column; '' keeps a file whole."""
    sets: dict[str, SetOverrides] = {}
    """One evaluation set's own sampling settings, as in --sets.NAME.temperature."""
    seed: NonNegativeInt = 0
    """Fixes the order of problems and every sample."""
