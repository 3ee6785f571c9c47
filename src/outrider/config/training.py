"""The settings of `outrider train`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from outrider.config.engine import RunConfig
from outrider.config.fields import (
    MOST_ROLLOUTS,
    ONE_OR_MORE,
    Count,
    Location,
    OneOrMore,
    Settings,
    Share,
)
from outrider.config.sampling import EvalSampling


class LossConfig(Settings):
    """The loss"""

    may_change = {"sampler_cap"}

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
    """Truncated importance sampling: the cap on the ratio of the learner's probability to the
    sampler's. 0 switches it off. The default is 2 with vLLM and 0 otherwise."""


class OptimizerConfig(Settings):
    """The optimiser"""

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
    """LoRA"""

    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """Train LoRA adapters of this rank; 0 trains all weights."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by alpha over rank."""
    targets: Annotated[list[str], ONE_OR_MORE] = []
    """Names of the modules to adapt; by default every linear layer but the output layer."""


class PlanConfig(Settings):
    """Hardware and speed"""

    ranks: Count | None = None
    """The number of devices that --dry-run plans for; by default this machine's."""
    memory_gb: PositiveFloat | None = None
    """The memory of each; by default this machine's."""


class MemoryConfig(Settings):
    """Hardware and speed"""

    may_change = {"token_budget", "recompute", "offload"}

    token_budget: PositiveInt | None = None
    """Tokens in a micro-batch. It sets memory use, not results; by default from free memory."""
    recompute: bool | None = None
    """Gradient checkpointing. By default it is on where micro-batches would else be small."""
    offload: bool = False
    """Keep the optimiser's state, the gradients and the fp32 weights in the host's memory."""


class ValidationConfig(EvalSampling):
    """Evaluation during training"""

    may_change = {"eval_every", "eval_every_tokens", "patience", "least_gain", "stop_at"}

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
    keep_best: PositiveInt | None = None
    """Keep in best/ the model with the highest pass@k on the first set, for this k."""
    patience: NonNegativeInt = 0
    """Stop after so many evaluations without a gain in the first set's pass@1; 0 for never."""
    least_gain: NonNegativeFloat = 0.005
    """What counts as a gain in pass@1, for patience."""
    stop_at: Annotated[float, Field(ge=0, le=1)] | None = None
    """Stop at the first evaluation at which the first set's pass@1 is this or more."""
    require_verdicts: bool = Field(default=False, exclude=True)
    """Stop if the rewards do not say what is correct, rather than train without pass@k."""


class SavingConfig(Settings):
    """Saving, logging and resuming"""

    may_change = {
        "checkpoint_every",
        "keep_checkpoints",
        "snapshot_every",
        "log_groups",
        "trackers",
    }

    resume: bool = Field(default=False, exclude=True)
    """Continue the run in the run folder, or start it if there is none."""
    accept_changes: bool = Field(default=False, exclude=True)
    """Resume although a reward's or method's code, or a column that they may read, has changed."""
    checkpoint_every: PositiveInt = 25
    """Steps between checkpoints. The last step and an interrupted run are always saved."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    snapshot_every: NonNegativeInt = 0
    """Steps between copies of the weights alone, which are all kept; 0 for none."""
    log_groups: NonNegativeInt = 4
    """Groups per step whose text goes to rollouts.jsonl."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], ONE_OR_MORE] = []
    """Also log to tensorboard, wandb or both."""


class TrainConfig(RunConfig, MemoryConfig, ValidationConfig, SavingConfig):
    """Training"""

    may_change = {"steps", "total_tokens", "lr"}
    marks = {"reward", "method", "token_budget", "cache_tokens", "log_groups"}

    model: Location
    """A Hugging Face model name, a folder, or lab:NAME."""
    out: Path
    """The run folder. It must hold no trained step, unless the run is resumed."""
    method: str = "graded-maxrl"
    """The method: names from the list below, or FILE.py:NAME, joined with +."""
    steps: PositiveInt = 500
    """Training steps."""
    total_tokens: PositiveInt | None = None
    """Also stop once so many are generated, with probes, syntheses and discovery counted."""
    prompts_per_step: Annotated[int, Field(gt=0, le=1 << 20)] = 64
    """Problems in a step."""
    group_size: Count = 8
    """Rollouts per problem, before a method adds more. TRL calls it num_generations."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, which the learner uses too."""
    lora: LoraConfig = LoraConfig()
    lr: Annotated[float, Field(gt=0, le=1e30)] | None = Field(None, validate_default=True)
    """The learning rate; by default 1e-6, or 1e-5 with LoRA."""
    epochs: Count = 1
    """Passes over each step's rollouts."""
    minibatches: PositiveInt = 1
    """Optimiser updates in each pass."""
    reference: Location | None = None
    """The model that KL and the boundary are measured against; by default the starting one."""
    dry_run: bool = Field(default=False, exclude=True)
    """Check the settings and data and estimate memory, without loading weights."""
    plan: PlanConfig = Field(default=PlanConfig(), exclude=True)
    optimizer: OptimizerConfig = OptimizerConfig()
    loss: LossConfig = Field(LossConfig(), validate_default=True)

    @field_validator("lr")
    @classmethod
    def _default_rate(cls, lr: float | None, info: ValidationInfo) -> float:
        with_lora = "lora" in info.data and info.data["lora"].rank
        return lr or (1e-5 if with_lora else 1e-6)

    @field_validator("loss")
    @classmethod
    def _default_cap(cls, loss: LossConfig, info: ValidationInfo) -> LossConfig:
        if loss.sampler_cap is None and info.data.get("sampler") == "vllm":
            return loss.model_copy(update={"sampler_cap": 2.0})
        return loss

    @model_validator(mode="after")
    def _check(self) -> Self:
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
        """Whether the method has the part of this name."""
        return part in self.method.split("+")
