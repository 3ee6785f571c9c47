"""Every setting, once. The flags, the TOML keys and the Python keywords all come from here."""

import json
import os
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _is_row(value: Any) -> bool:
    return isinstance(value, dict) and not hasattr(value, "column_names")  # as a DatasetDict has


def _as_list(value: Any) -> list[Any]:
    """A lone source or function stands for a list of one. A list of rows is one source."""
    several = isinstance(value, list | tuple) and not (value and _is_row(value[0]))
    return [_as_text(item) for item in (value if several else [value])]


def _in_pairs(turns: list[str]) -> list[str]:
    if len(turns) % 2:
        raise ValueError("each question needs a reply")
    return turns


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _server_url(text: str) -> str:
    url = urlsplit(text)
    if url.username or url.password or url.query:
        raise ValueError(
            "it is stored with the results, so it takes no key or query. Put the key in "
            + USUAL_KEY_VARIABLE
        )
    if url.scheme not in ("http", "https"):
        raise ValueError("it must begin with http:// or https://")
    return text


def _variable_name(name: str) -> str:
    if name != USUAL_KEY_VARIABLE and name not in os.environ:
        raise ValueError("no such environment variable is set. Give its name, and not the key")
    return name


USUAL_KEY_VARIABLE = "OPENAI_API_KEY"
LARGEST_INTEGER = 2**63 - 1
"""TOML's, in which a run's settings are stored."""
MOST_ROLLOUTS = 1 << 22
"""In one step."""
Count = Annotated[int, Field(gt=0, le=1 << 16)]
"""Of rollouts for one problem, or of passes, rounds or seeds."""
Workers = Annotated[int, Field(gt=0, le=4096)]
Length = Annotated[int, Field(gt=0, le=1 << 24)]
"""Of one sequence, in tokens."""
Seconds = Annotated[float, Field(gt=0, le=1e7)]
Megabytes = Annotated[int, Field(gt=0, le=1 << 24)]
ServerUrl = Annotated[str, AfterValidator(_server_url)]
BUILT_IN_REWARDS = ("auto", "math", "choice", "text", "code", "countdown")
AnswerForm = Literal["letter", "text", "index-from-0", "index-from-1", "any", "all"]
OneOrMore = Annotated[list[Any], BeforeValidator(_as_list)]
Sources = Annotated[OneOrMore, Field(min_length=1)]
Turns = Annotated[list[str], AfterValidator(_in_pairs)]
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)]
TopP = Annotated[float, Field(gt=0, le=1)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """A group of settings. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @field_validator("*")
    @classmethod
    def _fits_in_toml(cls, value: Any) -> Any:
        if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
            raise ValueError(f"the limit is {LARGEST_INTEGER}")
        return value


class LossConfig(Settings):
    average: Literal["sequence", "token", "max-length"] = "sequence"
    """Mean per sequence, mean over all tokens, or sum over sequences times max-new-tokens."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL penalty to the reference. Above 0, no rollout can be skipped."""
    entropy: NonNegativeFloat = 0.0
    """Weight of the entropy bonus. Above 0, no rollout can be skipped."""
    sampler_cap: NonNegativeFloat | None = None
    """Weigh tokens by learner over sampler probability, up to this; 2 with vLLM, else 0 for off."""


class OptimizerConfig(Settings):
    schedule: Literal["constant", "cosine"] = "constant"
    """The learning rate after the warm-up; cosine falls towards 0 at the last step."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises evenly."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are scaled down to this norm."""


class LoraConfig(Settings):
    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """Train LoRA adapters of this rank; 0 trains all weights."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by alpha over rank."""
    targets: Annotated[list[str], BeforeValidator(_as_list)] = []
    """Names of the modules to adapt; by default every linear layer but the output layer."""


class VllmConfig(Settings):
    tensor_parallel: Workers = 1
    """Ranks that hold one copy of the model between them."""
    memory_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Of each GPU's memory, for vLLM's weights and cache while it samples."""
    options: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}
    """Further arguments for vllm.LLM, as JSON."""


class PlanConfig(Settings):
    ranks: Count | None = None
    """The number of devices that --dry-run plans for; by default this machine's."""
    memory_gb: PositiveFloat | None = None
    """The memory of each; by default this machine's."""


class CodeConfig(Settings):
    python: Annotated[str | None, BeforeValidator(_as_text)] = None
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


class GradingConfig(Settings):
    """How problems are read, and responses to them graded."""

    reward: Annotated[OneOrMore, Field(min_length=1)] = ["auto"]
    """auto, math, choice, text, code or FILE.py:FUNCTION. Several are added up."""
    reward_weights: Annotated[list[float], BeforeValidator(_as_list)] = []
    """One for each reward, in their sum."""
    verdict_from: OneOrMore = []
    """The name of the reward that says what is correct; of several, the first that applies."""
    verdict_threshold: float | None = None
    """A response is correct if that reward gives it this or more."""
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
    grading_workers: Workers | None = None
    """Processes that grade; by default one for each core, up to 16."""
    quiet: bool = False
    """Print warnings only."""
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
    response_column: str | None = None
    """The column that holds a response, or a list of them."""


class GradeConfig(ResponsesConfig):
    responses: Annotated[OneOrMore, Field(min_length=1)]
    """Files of responses."""
    data: OneOrMore = []
    """The problems, where the responses come without their answers or tests."""
    out: Path | None = None
    """A new JSONL file for the rows, with their verdicts."""


class PromptConfig(GradingConfig):
    """How problems become prompts."""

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
    template_options: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}
    """Further variables for the chat template, as JSON."""
    template_date: date = Field(default_factory=date.today)
    """The date for chat templates that print one; by default the day on which the run began."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are left out and counted. By default, what the model's context allows."""
    max_new_tokens: Length = 2048
    """The length limit of a response."""


class DataConfig(PromptConfig):
    data: Sources
    """Files, folders, Hub data sets or task:NAME."""
    model: Annotated[str | None, BeforeValidator(_as_text)] = None
    """The model whose template and tokenizer to apply. No weights are loaded."""
    eval_data: OneOrMore = []
    """Held-out problems to look for among the others."""
    out: Path | None = None
    """A new JSONL file for the problems as they were read."""


class Protocol(Settings):
    """How one evaluation set is sampled."""

    samples: Count | None = None
    temperature: NonNegativeFloat | None = None
    top_p: TopP | None = None
    top_k: NonNegativeInt | None = None
    stop: Texts | None = None
    max_new_tokens: Length | None = None
    limit: PositiveInt | None = None


class EngineConfig(Settings):
    """Where and how a model runs."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs."""
    precision: Literal["auto", "fp32", "bf16", "fp64"] = "auto"
    """Of the arithmetic; auto takes bf16 where it is fast. Trained weights are at least fp32."""
    sampler: Literal["built-in", "vllm"] = "built-in"
    """What generates the responses."""
    fast_path: bool = True
    """Use the fast sampler and learner for the model families that they support."""
    cache_tokens: Annotated[int, Field(gt=0, le=1 << 27)] | None = None
    """The sampler's memory budget, in cached tokens. By default it is sized from free memory."""
    concurrent_rollouts: Count = 512
    """The most rollouts that a rank samples at once."""
    rank_timeout: Seconds = 3600
    """Seconds that a rank waits for the others, before it ends the run."""
    vllm: VllmConfig = VllmConfig()

    @property
    def team(self) -> int:
        """So many ranks sample the same prompts together."""
        return self.vllm.tensor_parallel if self.sampler == "vllm" else 1


class SamplingConfig(EngineConfig, PromptConfig):
    """What training and evaluation share."""

    data: Sources
    """Files, folders, Hub data sets or task:NAME."""
    out: Path | None = None
    """The folder for results. An evaluation that it already holds is continued."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub. A run stores the commit, and keeps to it."""
    split_by: str = "data_source"
    """Evaluate apart each value of this column; '' keeps a file whole."""
    sets: dict[str, Protocol] = {}
    """One evaluation set's own protocol, as in --sets.NAME.temperature."""
    seed: NonNegativeInt = 0
    """Fixes the order of problems and every sample."""


class EvalConfig(SamplingConfig, ResponsesConfig):
    model: Annotated[list[str], BeforeValidator(_as_list)] = []
    """Models, LoRA adapters or folders of checkpoints; with --endpoint, the served name."""
    data: OneOrMore = []
    """Files, folders, Hub data sets or task:NAME."""
    base_model: Annotated[str | None, BeforeValidator(_as_text)] = None
    """The model under an adapter, where it is no longer where the adapter says."""
    responses: OneOrMore = []
    """Files of existing responses to evaluate, in place of a model."""
    score_column: str | None = None
    """Take those responses' verdicts from this column, which holds 0 and 1, or true and false."""
    endpoint: ServerUrl | None = None
    """The URL of an OpenAI-compatible server, such as http://localhost:8000/v1."""
    api_key_env: Annotated[str, AfterValidator(_variable_name)] = USUAL_KEY_VARIABLE
    """The environment variable that holds the endpoint's key."""
    concurrent_requests: Workers = 16
    """The most requests that the endpoint has open at once."""
    retries: Annotated[int, Field(ge=0, le=1000)] = 8
    """How often a request is repeated after a rate limit, a server error or a lost connection."""
    samples: Count = 32
    """Samples per problem, and so the largest k. With --responses: the fewest that one may have."""
    temperature: Annotated[
        list[NonNegativeFloat], BeforeValidator(_as_list), Field(min_length=1)
    ] = [1.0]
    """One or more, each evaluated apart; 0 is greedy."""
    top_p: TopP = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: NonNegativeInt = 0
    """Sample from so many of the likeliest tokens; 0 for all."""
    stop: Texts = []
    """Strings that end a response, and are left out of it."""
    limit: PositiveInt | None = None
    """Evaluate only the first so many problems of each set."""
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


class DiscoveryConfig(Settings):
    problems: PositiveInt = 256
    """Problems whose responses are clustered."""
    samples: Annotated[Count, Field(ge=4)] = 8
    """Responses to each of those."""
    components: Annotated[Count, Field(ge=2)] = 24
    """The most components that the mixture may use."""
    candidates: Count = 7
    """The most candidates that are put to the test."""
    trial_problems: Annotated[int, Field(ge=8)] = 64
    """Other problems, on which candidates are certified."""
    trials: Count = 8
    """Responses to each of those under each kind of guidance."""
    exemplars: Count = 2
    """Worked examples that stand for a candidate."""
    level: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The chance that any candidate passes although it steers nothing."""
    placebo: str = "Keep a steady pace, and give this task your full attention."
    """An instruction that names no method."""
    wording_prompt: Annotated[str, Field(pattern=r"\{solution\}")] | None = None
    """Asks for an instruction, with {solution} where an exemplar goes."""
    writer: Annotated[str | None, BeforeValidator(_as_text)] = None
    """A stronger model to word the instructions; by default the model itself."""
    writer_endpoint: ServerUrl | None = None
    """An OpenAI-compatible server that serves the writer."""


class StrategiesConfig(SamplingConfig):
    model: Annotated[str, BeforeValidator(_as_text)]
    """The base model: a Hugging Face name, a folder, or lab:NAME."""
    out: Path
    """The repertoire's folder. Work that it already holds is not repeated."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, which should be training's."""
    resume: bool = Field(default=False, exclude=True)
    """Take the other settings from the repertoire in --out."""
    discovery: DiscoveryConfig = DiscoveryConfig()


class CompareConfig(Settings):
    runs: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1, max_length=2)]
    """Two runs or evaluations, as DIR or DIR@STEP. Of one, its first and last are compared."""
    out: Path | None = None
    """A new JSON file for the result at every k, and every problem that entered or left."""
    quiet: bool = False
    """Print warnings only."""


class ReportConfig(Settings):
    runs: Annotated[list[Path], BeforeValidator(_as_list), Field(min_length=1)]
    """The folders of runs or evaluations."""
    out: Path | None = None
    """The page; by default report.html in the one folder, or here for several."""
    quiet: bool = False
    """Print warnings only."""


class StudyConfig(Settings):
    study: Annotated[list[Path], BeforeValidator(_as_list), Field(min_length=1, max_length=1)]
    """The methods, the seeds and the settings of their runs."""
    out: Path
    """The study's folder. Runs that it already holds are continued."""
    workers: Workers | None = None
    """Runs at once; by default one for each GPU, or else for each core."""
    quiet: bool = False
    """Print warnings only."""


class ExportConfig(Settings):
    checkpoint: Annotated[list[Path], BeforeValidator(_as_list), Field(min_length=1, max_length=1)]
    """One of a run's checkpoints, or the run for its newest."""
    out: Path
    """A new folder for the model."""
    base_model: Annotated[str | None, BeforeValidator(_as_text)] = None
    """The model that the run began from, where it has moved."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the weights. bf16 takes half the space, and rounds small updates away."""


class CheckConfig(EngineConfig):
    model: Annotated[str | None, BeforeValidator(_as_text)] = None
    """The model to try; by default a small one with random weights."""
    max_new_tokens: Length = 32
    """The length limit of a response."""
    offload: bool = False
    """As for outrider train."""
    lora: LoraConfig = LoraConfig()


class TrainConfig(SamplingConfig):
    model: Annotated[str, BeforeValidator(_as_text)]
    """A Hugging Face model name, a folder, or lab:NAME."""
    out: Path
    """The run folder. It must hold no trained step, unless the run is resumed."""
    resume: bool = Field(default=False, exclude=True)
    """Continue the run in the run folder, or start it if there is none."""
    accept_changes: bool = Field(default=False, exclude=True)
    """Resume although a reward's or method's code, or a column that they may read, has changed."""
    require_verdicts: bool = Field(default=False, exclude=True)
    """Stop if the rewards do not say what is correct, rather than train without pass@k."""
    dry_run: bool = Field(default=False, exclude=True)
    """Check the settings and data and estimate memory, without loading weights."""
    plan: PlanConfig = Field(default=PlanConfig(), exclude=True)
    reference: Annotated[str | None, BeforeValidator(_as_text)] = None
    """The model that KL and the boundary are measured against; by default the starting one."""
    method: str = "graded-maxrl"
    """Names of methods, or FILE.py:NAME, joined with +."""
    steps: PositiveInt = 500
    """Training steps."""
    total_tokens: PositiveInt | None = None
    """Also stop once so many are generated, with probes, syntheses and discovery counted."""
    prompts_per_step: Annotated[int, Field(gt=0, le=1 << 20)] = 64
    """Problems in a step."""
    group_size: Count = 8
    """Rollouts per problem, before a method adds more."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, which the learner uses too."""
    lr: Annotated[float, Field(gt=0, le=1e30)] | None = None
    """The learning rate; by default 1e-6, or 1e-5 with LoRA."""
    epochs: Count = 1
    """Passes over each step's rollouts."""
    minibatches: PositiveInt = 1
    """Optimiser updates in each pass."""
    token_budget: PositiveInt | None = None
    """Tokens in a micro-batch. It sets memory use, not results; by default from free memory."""
    recompute: bool | None = None
    """Checkpoint every layer's activations; by default where micro-batches would else be small."""
    offload: bool = False
    """Keep the optimiser's state, the gradients and the fp32 weights in the host's memory."""
    eval_data: OneOrMore = []
    """Held-out problems, evaluated before and after training, and left out of it."""
    exclude_data: OneOrMore = []
    """Further problems to leave out of training, such as a test set that is evaluated later."""
    keep_overlap: bool = False
    """Train also on problems that are evaluated. The results are then marked as not held out."""
    eval_every: NonNegativeInt = 100
    """Also evaluate every so many steps; 0 for never."""
    eval_every_tokens: NonNegativeInt = 0
    """Also evaluate whenever so many more tokens have been generated; 0 for never."""
    eval_samples: Count = 32
    """Samples per held-out problem, and so the largest k."""
    eval_limit: PositiveInt | None = None
    """Evaluate only the first so many problems of each set."""
    eval_temperature: NonNegativeFloat | None = None
    """By default training's; 0 is greedy."""
    eval_top_p: TopP = 1.0
    """Evaluate with the likeliest tokens that hold this much probability."""
    eval_top_k: NonNegativeInt = 0
    """Evaluate with so many of the likeliest tokens; 0 for all."""
    eval_stop: Texts = []
    """Strings that end a held-out response."""
    eval_max_new_tokens: Length | None = None
    """By default training's."""
    keep_best: PositiveInt | None = None
    """Keep in best/ the model with the highest pass@k on the first set, for this k."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)] = []
    """Also log to tensorboard, wandb or both."""
    patience: NonNegativeInt = 0
    """Stop after so many evaluations without a gain in the first set's pass@1; 0 for never."""
    least_gain: NonNegativeFloat = 0.005
    """What counts as a gain in pass@1, for patience."""
    stop_at: Annotated[float, Field(ge=0, le=1)] | None = None
    """Stop at the first evaluation at which the first set's pass@1 is this or more."""
    checkpoint_every: PositiveInt = 25
    """Steps between checkpoints. The last step and an interrupted run are always saved."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    snapshot_every: NonNegativeInt = 0
    """Steps between copies of the weights alone, which are all kept; 0 for none."""
    log_groups: NonNegativeInt = 4
    """Groups per step whose text goes to rollouts.jsonl."""
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.lr = self.lr or (1e-5 if self.lora.rank else 1e-6)
        if self.loss.sampler_cap is None and self.sampler == "vllm":
            self.loss.sampler_cap = 2.0
        if self.minibatches > self.prompts_per_step:
            raise ValueError("--minibatches cannot exceed --prompts-per-step")
        if self.prompts_per_step * self.group_size > MOST_ROLLOUTS:
            raise ValueError(
                f"--prompts-per-step times --group-size exceeds the limit of {MOST_ROLLOUTS:,}"
            )
        if self.patience and not (self.eval_data and self.eval_every):
            raise ValueError("--patience needs --eval-data and --eval-every")
        for name, value in ("keep-best", self.keep_best), ("stop-at", self.stop_at):
            if value is not None and not self.eval_data:
                raise ValueError(f"--{name} needs --eval-data")
        return self

    def uses(self, part: str) -> bool:
        return part in self.method.split("+")
