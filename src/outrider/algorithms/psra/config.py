"""The settings of strategy discovery. Each class's docstring is its heading in --help."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from outrider.config.engine import RunConfig
from outrider.config.fields import Count, Location, ServerUrl, Settings, Texts


class DiscoveryConfig(Settings):
    """Finding strategies"""

    problems: PositiveInt = 256
    """Problems whose responses are clustered."""
    samples: Annotated[Count, Field(ge=4)] = 8
    """Responses sampled for each of the problems that are clustered."""
    components: Annotated[Count, Field(ge=2)] = 24
    """The most components that the mixture may use."""
    candidates: Count = 7
    """The most candidates that are put to the test."""
    trial_problems: Annotated[int, Field(ge=8)] = 64
    """Other problems, on which candidates are certified."""
    trials: Count = 8
    """Responses to each certification problem, under each kind of guidance."""
    exemplars: Count = 2
    """Worked examples that stand for a candidate."""
    level: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The significance level: the chance that any candidate passes although it steers nothing."""
    placebo: str = "Keep a steady pace, and give this task your full attention."
    """An instruction that names no method."""
    instructions: Texts = []
    """Your own instructions to put to the test, in place of those that a model would write."""
    wording_prompt: Annotated[str, Field(pattern=r"\{solution\}")] | None = None
    """Asks for an instruction, with {solution} where an exemplar goes."""
    writer: Location | None = None
    """A stronger model to word the instructions; by default the model itself."""
    writer_endpoint: ServerUrl | None = None
    """An OpenAI-compatible server that serves the writer."""


class StrategiesConfig(RunConfig):
    """General"""

    marks = {"reward", "discovery.trials", "split_by"}

    model: Location
    """The base model: a Hugging Face name, a folder, or lab:NAME."""
    out: Path
    """The repertoire's folder. Work that it already holds is not repeated."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, which should be training's."""
    resume: bool = Field(default=False, exclude=True)
    """Take the other settings from the repertoire in --out."""
    discovery: DiscoveryConfig = DiscoveryConfig()
