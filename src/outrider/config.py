"""Every setting, once. The flags, the TOML keys and the Python keywords all come from here."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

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
    model_validator,
)


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _as_list(value: Any) -> list[Any]:
    """A lone source or function stands for a list of one. A list of rows is one source."""
    several = isinstance(value, list | tuple) and not (value and isinstance(value[0], dict))
    return [_as_text(item) for item in (value if several else [value])]


def _in_pairs(turns: list[str]) -> list[str]:
    if len(turns) % 2:
        raise ValueError("each question needs a reply")
    return turns


OneOrMore = Annotated[list[Any], BeforeValidator(_as_list)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """A group of settings. A field's docstring is its help text."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class LossConfig(Settings):
    average: Literal["sequence", "token", "max-length"] = "sequence"
    """Mean per sequence, mean over all tokens, or sum over sequences times max-new-tokens."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL penalty to the starting model. Above 0, no rollout can be skipped."""
    entropy: NonNegativeFloat = 0.0
    """Weight of the entropy bonus. Above 0, no rollout can be skipped."""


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
    rank: NonNegativeInt = 0
    """Train LoRA adapters of this rank; 0 trains all weights."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by alpha over rank."""
    targets: Annotated[list[str], BeforeValidator(_as_list)] = []
    """Names of the modules to adapt; by default every linear layer but the output layer."""


class SamplingConfig(Settings):
    """What training and evaluation share."""

    model: Annotated[str, BeforeValidator(_as_text)]
    """A Hugging Face model name, a folder, or lab:NAME."""
    data: Annotated[OneOrMore, Field(min_length=1)]
    """JSONL or Parquet files of problems, or task:NAME."""
    out: Path | None = None
    """The folder for results. It must be new or empty."""
    reward: Annotated[OneOrMore, Field(min_length=1)] = ["math"]
    """`math` or FILE.py:FUNCTION. Several are summed, and the first decides what is correct."""
    prompt_column: str | None = None
    """The column that holds the prompt, where its name is not a usual one."""
    answer_column: str | None = None
    """The column that holds the reference answer; `a.b` reaches into a nested one."""
    instruction: str | None = None
    """Added to each prompt. By default `math` asks for a boxed answer; '' adds nothing."""
    system_prompt: str | None = None
    """The system message for prompts that have none."""
    few_shot: Annotated[list[str], AfterValidator(_in_pairs)] = []
    """Worked examples that precede each prompt: a question, its reply, a question, and so on."""
    chat_template: bool = True
    """Render prompts with the model's chat template, if it has one."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are left out and counted. By default, what the model's context allows."""
    max_new_tokens: PositiveInt = 2048
    """The length limit of a response."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, which the learner uses too."""
    seed: NonNegativeInt = 0
    """Fixes the order of problems and every sample."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic; auto takes bf16 where it is fast. Trained weights are always fp32."""
    fast_path: bool = True
    """Use the fast sampler and learner for the model families that they support."""
    cache_tokens: PositiveInt | None = None
    """The sampler's memory budget, in cached tokens. By default it is sized from free memory."""
    concurrent_rollouts: PositiveInt = 512
    """The most rollouts that are sampled at once."""
    quiet: bool = False
    """Print warnings only."""


class EvalConfig(SamplingConfig):
    samples: PositiveInt = 32
    """Samples per problem, and so the largest k."""
    limit: PositiveInt | None = None
    """Evaluate only the first so many problems of each set."""


class TrainConfig(SamplingConfig):
    out: Path
    """The run folder. It must be new or empty, unless the run is resumed."""
    resume: bool = Field(default=False, exclude=True)
    """Continue the run in the run folder, or start it if there is none."""
    method: str = "grpo"
    """Names of methods, or FILE.py:NAME, joined with +."""
    steps: PositiveInt = 500
    """Training steps."""
    prompts_per_step: PositiveInt = 64
    """Problems in a step."""
    group_size: PositiveInt = 8
    """Rollouts per problem, before a method adds more."""
    lr: PositiveFloat | None = None
    """The learning rate; by default 1e-6, or 1e-5 with LoRA."""
    epochs: PositiveInt = 1
    """Passes over each step's rollouts."""
    minibatches: PositiveInt = 1
    """Optimiser updates in each pass."""
    token_budget: PositiveInt | None = None
    """Tokens in a micro-batch. It sets memory use, not results; by default from free memory."""
    eval_data: OneOrMore = []
    """Held-out problems, evaluated before and after training."""
    eval_every: NonNegativeInt = 100
    """Also evaluate every so many steps; 0 for never."""
    eval_samples: PositiveInt = 32
    """Samples per held-out problem, and so the largest k."""
    eval_limit: PositiveInt | None = None
    """Evaluate only the first so many problems of each set."""
    patience: NonNegativeInt = 0
    """Stop after so many evaluations without a gain in the first set's pass@1; 0 for never."""
    least_gain: NonNegativeFloat = 0.005
    """What counts as a gain in pass@1, for patience."""
    checkpoint_every: PositiveInt = 25
    """Steps between checkpoints. The last step and an interrupted run are always saved."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    log_groups: NonNegativeInt = 4
    """Groups per step whose text goes to rollouts.jsonl."""
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.lr = self.lr or (1e-5 if self.lora.rank else 1e-6)
        if self.minibatches > self.prompts_per_step:
            raise ValueError("--minibatches cannot exceed --prompts-per-step")
        if self.patience and not (self.eval_data and self.eval_every):
            raise ValueError("--patience needs --eval-data and --eval-every")
        return self

    def uses(self, part: str) -> bool:
        return part in self.method.split("+")
