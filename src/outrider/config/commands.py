"""The settings of every command but `train`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    model_validator,
)

from outrider.config.engine import EngineConfig, RunConfig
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
    """General"""

    responses: Annotated[OneOrMore, Field(min_length=1)]
    """Files of responses."""
    data: OneOrMore = []
    """The problems, where the responses come without their answers or tests."""
    out: Path | None = None
    """A new JSONL file for the rows, with their verdicts."""


class DataConfig(PromptConfig):
    """General"""

    data: Sources
    """Files, folders, Hub data sets or task:NAME."""
    model: Location | None = None
    """The model whose template and tokenizer to apply. No weights are loaded."""
    eval_data: OneOrMore = []
    """Held-out problems to look for among the others."""
    out: Path | None = None
    """A new JSONL file for the problems as they were read."""


class EndpointConfig(Settings):
    """Endpoints"""

    may_change = {"api_key_env", "concurrent_requests", "retries"}

    endpoint: ServerUrl | None = None
    """The URL of an OpenAI-compatible server, such as http://localhost:8000/v1."""
    api_key_env: VariableName = USUAL_KEY_VARIABLE
    """The environment variable that holds the endpoint's key."""
    concurrent_requests: Workers = 16
    """The most requests that the endpoint has open at once."""
    retries: Annotated[int, Field(ge=0, le=1000)] = 8
    """How often a request is repeated after a rate limit, a server error or a lost connection."""


class EvalConfig(RunConfig, ResponsesConfig, EndpointConfig, SamplingParams):
    """General"""

    marks = {"reward", "samples", "concurrent_requests", "split_by"}

    model: Annotated[list[str], ONE_OR_MORE] = []
    """Models, LoRA adapters or folders of checkpoints; with --endpoint, the served name."""
    data: OneOrMore = []
    """Files, folders, Hub data sets or task:NAME."""
    base_model: Location | None = None
    """The model under an adapter, where it is no longer where the adapter says."""
    responses: OneOrMore = []
    """Files of existing responses to evaluate, in place of a model."""
    score_column: str | None = None
    """Take those responses' verdicts from this column, which holds 0 and 1, or true and false."""
    temperature: Temperatures = [1.0]  # type: ignore[assignment]
    """One or more, each evaluated apart; 0 is greedy."""
    resume: bool = Field(default=False, exclude=True)
    """Take the other settings from the evaluation in --out."""

    @model_validator(mode="after")
    def _check_subject(self) -> Self:
        if not self.model and not self.responses:
            raise ValueError("--model or --responses is required")
        if self.responses and (self.model or self.endpoint):
            raise ValueError("--responses takes the place of --model and --endpoint")
        if self.model and not self.data:
            raise ValueError("--data is required")
        return self


class CompareConfig(Output):
    """General"""

    runs: Annotated[list[str], ONE_OR_MORE, Field(min_length=1, max_length=2)]
    """Two runs or evaluations, as DIR or DIR@STEP. Of one, its first and last are compared."""
    out: Path | None = None
    """A new JSON file for the result at every k, and every problem that entered or left."""


class ReportConfig(Output):
    """General"""

    runs: Annotated[list[Path], ONE_OR_MORE, Field(min_length=1)]
    """The folders of runs or evaluations."""
    out: Path | None = None
    """The page; by default report.html in the one folder, or here for several."""


class StudyConfig(Output):
    """General"""

    study: Annotated[list[Path], ONE_OR_MORE, Field(min_length=1, max_length=1)]
    """The methods, the seeds and the settings of their runs."""
    out: Path
    """The study's folder. Runs that it already holds are continued."""
    workers: Workers | None = None
    """Runs at once; by default one for each GPU, or else for each core."""


class ExportConfig(Output):
    """General"""

    checkpoint: Annotated[list[Path], ONE_OR_MORE, Field(min_length=1, max_length=1)]
    """One of a run's checkpoints, or the run for its newest."""
    out: Path
    """A new folder for the model."""
    base_model: Location | None = None
    """The model that the run began from, where it has moved."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the weights. bf16 takes half the space, and rounds small updates away."""


class CheckConfig(EngineConfig, Output):
    """General"""

    model: Location | None = None
    """The model to try; by default a small one with random weights."""
    max_new_tokens: Length = 32
    """The length limit of a response."""
    offload: bool = False
    """As for outrider train."""
    lora: LoraConfig = LoraConfig()


class Command(NamedTuple):
    """A command of the command line: its function, its settings and its line of usage."""

    run: Callable[..., Any]
    schema: type[Settings]
    usage: str
    operand: str | None = None
    """The setting that its arguments give. Without one, it takes a file of settings."""
