"""Settings for reading problems, building prompts and grading responses."""

from datetime import date
from typing import Annotated, Self

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from outrider.config.fields import (
    BUILT_IN_REWARDS,
    ONE_OR_MORE,
    AnswerForm,
    JsonTable,
    Location,
    Megabytes,
    OneOrMore,
    Seconds,
    Settings,
    Texts,
    Turns,
    Workers,
)
from outrider.config.sampling import LengthLimit


class Output(Settings):
    """Output"""

    may_change = {"quiet"}

    quiet: bool = False
    """Print warnings only."""


class CodeConfig(Settings):
    """Code tasks"""

    may_change = {"python", "unsafe_no_isolation"}

    python: Location | None = None
    """The interpreter that runs generated code; by default Outrider's own."""
    seconds: Seconds = 10.0
    """CPU time for a task's tests, or for each test that feeds standard input."""
    memory_mb: Megabytes = 1024
    """The memory that generated code may take."""
    output_mb: Megabytes = 16
    """The most that it may print, return or write."""
    partial_credit: bool = False
    """Reward a wrong solution for each hidden test that it passes."""
    keep_flagged: bool = False
    """Train also on tasks that are interactive, allow several outputs or hide no test."""
    unsafe_no_isolation: bool = False
    """Run generated code with all of your own rights, where the kernel cannot confine it."""


class ColumnConfig(Settings):
    """Reading problems"""

    prompt_column: str | None = None
    """The column that holds the prompt, where its name is not a usual one."""
    prompt_template: str | None = None
    """The prompt, with {column} where a column's value goes."""
    answer_column: str | None = None
    """The column that holds the reference answer; `a.b` reaches into a nested one."""
    answer_form: AnswerForm | None = None
    """How an answer names an option, or whether any or all of a listed answer are wanted."""
    options_column: str | None = None
    """The column that holds a multiple-choice problem's options."""
    tests_column: str | None = None
    """The column that holds a code task's tests."""
    ignore_columns: Texts = []
    """Columns such as split, image or tools, which are to choose no rows and change no prompt."""


class GradingConfig(ColumnConfig, Output):
    """Rewards"""

    may_change = {"verdict_from", "verdict_threshold", "grading_workers"}

    reward: Annotated[OneOrMore, Field(min_length=1)] = ["auto"]
    """auto, math, choice, text, code or FILE.py:FUNCTION. Several are added up."""
    reward_weights: Annotated[list[float], ONE_OR_MORE] = []
    """The weight of each reward in their sum."""
    verdict_from: OneOrMore = []
    """The name of the reward that says what is correct; of several, the first that applies."""
    verdict_threshold: float | None = None
    """A response is correct if that reward gives it this or more."""
    grading_workers: Workers | None = None
    """Processes that grade; by default one for each core, up to 16."""
    code: CodeConfig = CodeConfig()

    @property
    def built_in(self) -> str | None:
        return next((reward for reward in self.reward if reward in BUILT_IN_REWARDS), None)

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if sum(reward in BUILT_IN_REWARDS for reward in self.reward) > 1:
            raise ValueError(
                "--reward takes one built-in verifier; auto picks one for each problem"
            )
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError("--reward-weights needs one weight for each --reward")
        return self


class ResponsesConfig(GradingConfig):
    """Reading problems"""

    response_column: str | None = None
    """The column that holds a response, or a list of them."""


class PromptConfig(GradingConfig, LengthLimit):
    """Prompts"""

    instruction: str | None = None
    """Added to each prompt. By default it asks for what the verifier reads; '' adds nothing."""
    system_prompt: str | None = None
    """The system message for prompts that have none."""
    few_shot: Turns = []
    """Worked examples that precede each prompt: a question, its reply, a question, and so on."""
    chat_template: bool = True
    """Render prompts with the model's chat template, if it has one."""
    thinking: bool | None = None
    """Switch thinking on or off, in templates that take `enable_thinking`."""
    template_options: JsonTable = {}
    """Further variables for the chat template, as JSON."""
    template_date: date = Field(default_factory=date.today)
    """The date for chat templates that print one; by default the day on which the run began."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are left out and counted. By default, what the model's context allows."""
