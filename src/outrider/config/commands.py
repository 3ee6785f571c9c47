"""The settings of every command but `train`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, model_validator

from outrider.config.engine import EngineConfig, LoadingConfig, RunConfig
from outrider.config.episodes import EpisodeConfig
from outrider.config.fields import (
    ONE_OR_MORE,
    USUAL_KEY_VARIABLE,
    Length,
    Location,
    OneOrMore,
    ServerUrl,
    Settings,
    Sources,
    VariableName,
    Workers,
)
from outrider.config.grading import Output, PromptConfig, ResponsesConfig
from outrider.config.sampling import SamplingParams
from outrider.config.training import LoraConfig

Temperatures = Annotated[list[NonNegativeFloat], ONE_OR_MORE, Field(min_length=1)]


class GradeConfig(ResponsesConfig):
    """General

    The settings of `outrider grade`.
    """

    responses: Annotated[OneOrMore, Field(min_length=1)]
    """The files of responses to grade."""
    data: OneOrMore = []
    """The problems, if the responses come without their answers or tests."""
    out: Path | None = None
    """A new JSONL file for the input rows, with their verdicts and rewards added."""


class DataConfig(PromptConfig):
    """General

    The settings of `outrider data`.
    """

    data: Sources
    """The problems: files, folders, Hub data sets or task:NAME."""
    model: Location | None = None
    """The model whose chat template and tokenizer to apply. No weights are loaded."""
    eval_data: OneOrMore = []
    """Held-out problems to check for overlap with the others (contamination)."""
    out: Path | None = None
    """A new JSONL file for the problems as they were read."""


class EndpointConfig(Settings):
    """Endpoints

    The settings for sampling from an OpenAI-compatible server.
    """

    may_change = {"api_key_env", "concurrent_requests", "retries"}

    endpoint: ServerUrl | None = None
    """The URL of an OpenAI-compatible server, such as http://localhost:8000/v1."""
    api_key_env: VariableName = USUAL_KEY_VARIABLE
    """The environment variable that holds the endpoint's API key."""
    concurrent_requests: Workers = 16
    """The maximum number of requests in flight to the endpoint."""
    retries: Annotated[int, Field(ge=0, le=1000)] = 8
    """How often a request is retried after a rate limit, a server error or a lost connection."""


class EvalConfig(
    RunConfig, EpisodeConfig, LoadingConfig, ResponsesConfig, EndpointConfig, SamplingParams
):
    """General

    The settings of `outrider eval`.
    """

    marks = {"reward", "samples", "concurrent_requests", "split_by"}

    model: Annotated[list[str], ONE_OR_MORE] = []
    """Models, LoRA adapters or folders of checkpoints. With --endpoint, the served model name."""
    data: OneOrMore = []
    """The problems: files, folders, Hub data sets or task:NAME."""
    responses: OneOrMore = []
    """Files of existing responses to evaluate, in place of a model."""
    score_column: str | None = None
    """Read whether each of --responses is correct from this column, instead of grading it. The
    column holds 0 and 1, or true and false."""
    temperature: Temperatures = [1.0]  # type: ignore[assignment]
    """One or more sampling temperatures, each evaluated separately. 0 is greedy decoding."""
    resume: bool = Field(default=False, exclude=True)
    """Take the other settings from the evaluation in --out."""

    @model_validator(mode="after")
    def _check_what_is_evaluated(self) -> Self:
        if not self.model and not self.responses:
            raise ValueError("--model or --responses is required")
        if self.responses and (self.model or self.endpoint):
            raise ValueError("--responses takes the place of --model and --endpoint")
        if self.model and not self.data:
            raise ValueError("--data is required")
        if self.has_episodes and (self.responses or self.endpoint):
            raise ValueError(
                "--tools and --environment-factory need a local --model, and do not work with "
                "--endpoint or --responses"
            )
        return self


class CompareConfig(Output):
    """General

    The settings of `outrider compare`.
    """

    runs: Annotated[list[str], ONE_OR_MORE, Field(min_length=1, max_length=2)]
    """Two runs or evaluations, as DIR or DIR@STEP. Given only one, its first and last evaluations
    are compared."""
    out: Path | None = None
    """A new JSON file for the result at every k, and the problems that only one side solves."""


class ReportConfig(Output):
    """General

    The settings of `outrider report`.
    """

    runs: Annotated[list[Path], ONE_OR_MORE, Field(min_length=1)]
    """The folders of runs or evaluations."""
    out: Path | None = None
    """The HTML file to write. The default is report.html in the run folder, or in the current
    folder for several runs."""


class StudyConfig(Output):
    """General

    The settings of `outrider study`.
    """

    study: Annotated[list[Path], ONE_OR_MORE, Field(min_length=1, max_length=1)]
    """A TOML file with the methods, the seeds and the settings of their runs."""
    out: Path
    """The study's folder. Runs that it already holds are continued."""
    workers: Workers | None = None
    """The number of concurrent runs. The default is one per GPU, or one per core without GPUs."""


class ExportConfig(Output):
    """General

    The settings of `outrider export`.
    """

    checkpoint: Annotated[list[Path], ONE_OR_MORE, Field(min_length=1, max_length=1)]
    """A checkpoint, or a run folder to export its newest checkpoint."""
    out: Path
    """A new folder for the model."""
    base_model: Location | None = None
    """The model that the run started from, if it has moved."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The dtype of the saved weights. bf16 takes half the space, but rounds small updates away."""
    interpolate: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share α of the training's change to keep, as in WiSE-FT: the saved weights are
    base + α · (trained − base). A lower α may win back pass@k, at some cost in pass@1."""


class CheckConfig(EngineConfig, Output):
    """General

    The settings of `outrider check`.
    """

    model: Location | None = None
    """The model to test with. The default is a small one with random weights."""
    max_new_tokens: Length = 32
    """The maximum length of a response, in tokens."""
    offload: bool = False
    """Test with CPU offloading, as in outrider train --offload."""
    lora: LoraConfig = LoraConfig()


class Command(NamedTuple):
    """A CLI command: its function, its settings schema and its usage line."""

    run: Callable[..., Any]
    schema: type[Settings]
    usage: str
    operand: str | None = None
    """The setting that positional arguments fill. If it is None, they name a settings file."""
