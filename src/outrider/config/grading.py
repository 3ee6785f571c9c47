"""Settings for reading problems, building prompts and grading responses."""

from datetime import date
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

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
    """Output

    The settings for console output, which every command has.
    """

    may_change = {"quiet"}

    quiet: bool = False
    """Print warnings only."""


class CodeConfig(Settings):
    """Code tasks

    The settings for running generated code in the sandbox.
    """

    may_change = {"python", "unsafe_no_isolation"}

    python: Location | None = None
    """The Python interpreter that runs generated code. The default is the one that runs
    Outrider."""
    seconds: Seconds = 10.0
    """The CPU time limit for all of a task's tests, or for each test that feeds standard input."""
    memory_mb: Megabytes = 1024
    """The memory limit of generated code, in MB."""
    output_mb: Megabytes = 16
    """The limit on what generated code prints, returns or writes, in MB."""
    partial_credit: bool = False
    """Reward a wrong solution for each hidden test that it passes."""
    keep_flagged: bool = False
    """Also train on tasks that are interactive, accept several outputs or have no hidden test."""
    unsafe_no_isolation: bool = False
    """Run generated code unconfined, with all of your own rights, where the kernel cannot isolate
    it."""


class ColumnConfig(Settings):
    """Reading problems

    The settings that map a data set's columns to prompts, answers and tests.
    """

    prompt_column: str | None = None
    """The column that holds the prompt, if its name is not detected."""
    prompt_template: str | None = None
    """A template for the prompt, with {column} where a column's value goes."""
    answer_column: str | None = None
    """The column that holds the reference answer (ground truth). `a.b` names a nested field."""
    answer_form: AnswerForm | None = None
    """How to read the reference answer. For multiple choice: as the option's letter, text or index.
    For a list of answers: whether any or all of them are required, or all in their order."""
    options_column: str | None = None
    """The column that holds a multiple-choice problem's options."""
    shuffle_seed: int | None = None
    """The seed for the order of options that are given as correct and incorrect columns. It is
    separate from --seed, so that runs with different seeds pose the same problems. The default
    acts as 0."""
    tests_column: str | None = None
    """The column that holds a code task's tests."""
    ignore_columns: Texts = []
    """Columns such as split, image or tools that should neither select rows nor change prompts."""


class GradingConfig(ColumnConfig, Output):
    """Rewards

    The settings that choose the rewards and define which responses are correct.
    """

    may_change = {"verdict_from", "verdict_threshold", "grading_workers"}

    reward: Annotated[OneOrMore, Field(min_length=1)] = ["auto"]
    """The rewards: auto, math, choice, text, code, FILE.py:FUNCTION, MODULE:FUNCTION or a reward
    model (TRL's reward_funcs). Several are summed."""
    reward_weights: Annotated[list[float], ONE_OR_MORE] = []
    """The weight of each reward in their sum."""
    verdict_from: OneOrMore = []
    """The name of the reward that decides whether a response is correct. Given several, the first
    that applies to the problem decides."""
    verdict_threshold: float | None = None
    """A response is correct if the deciding reward gives it at least this value."""
    grading_workers: Workers | None = None
    """The number of grading processes. The default is one per core, up to 16."""
    code: CodeConfig = CodeConfig()

    @property
    def built_in(self) -> str | None:
        """The name of the built-in verifier among the rewards, or None if there is none."""
        return next((reward for reward in self.reward if reward in BUILT_IN_REWARDS), None)

    @property
    def has_environment(self) -> bool:
        """Whether an environment plays each problem, and so may supply its prompt and its task."""
        return bool(getattr(self, "environment_factory", None))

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
    """Reading problems

    The settings of the commands that read existing responses.
    """

    response_column: str | None = None
    """The column that holds a response, or a list of them."""


class PromptConfig(GradingConfig, LengthLimit):
    """Prompts

    The settings that turn a problem into a prompt.
    """

    instruction: str | None = None
    """Text added to each prompt. By default it asks for the answer format that the verifier reads.
    '' adds nothing."""
    system_prompt: str | None = None
    """The system message for prompts that have none."""
    few_shot: Turns = []
    """Worked examples that precede each prompt: a question, its reply, a question, and so on."""
    chat_template: bool = True
    """Render prompts with the model's chat template, if it has one."""
    thinking: bool | None = None
    """Switch thinking on or off, in templates that take `enable_thinking`."""
    template_options: JsonTable = {}
    """Further variables for the chat template, as JSON (TRL's chat_template_kwargs)."""
    template_date: date = Field(default_factory=date.today)
    """The date for chat templates that print one. The default is the day on which the run began."""
    max_prompt_tokens: PositiveInt | None = None
    """The maximum length of a prompt, in tokens (verl's max_prompt_length). Longer prompts are left
    out and counted. The default is what the model's context allows."""
