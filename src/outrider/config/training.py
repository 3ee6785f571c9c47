"""The settings of `outrider train`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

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

from outrider.config.adapters import with_own_lora
from outrider.config.engine import LoadingConfig, RunConfig
from outrider.config.episodes import EMPTY_PROMPT, EpisodeConfig
from outrider.config.fields import (
    MOST_ROLLOUTS,
    ONE_OR_MORE,
    Count,
    Location,
    OneOrMore,
    Settings,
    Share,
    Texts,
    TopP,
)
from outrider.config.sampling import EvalSampling, SamplingParams


class LossConfig(Settings):
    """The loss

    The settings of the clipped policy-gradient loss.
    """

    may_change = {"sampler_cap"}

    average: Literal["sequence", "token", "max-length"] = "sequence"
    """How token losses are aggregated (TRL's loss_type, verl's loss_agg_mode). sequence takes the
    mean of each sequence's mean, token takes the mean over all tokens, and max-length divides their
    sum by the number of sequences times --max-new-tokens, as in Dr. GRPO."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 minus this (TRL's epsilon)."""
    clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 plus this (TRL's epsilon_high)."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL penalty to the reference model (TRL's beta). Above 0, rollouts with zero
    advantage can no longer be skipped."""
    entropy: NonNegativeFloat = 0.0
    """The weight of the entropy bonus (verl's entropy_coeff). Above 0, rollouts with zero advantage
    can no longer be skipped."""
    sampler_cap: NonNegativeFloat | None = None
    """Truncated importance sampling: the cap on the ratio of the learner's probability to the
    sampler's. 0 switches it off. The default is 2 with vLLM and 0 otherwise."""


class OptimizerConfig(Settings):
    """The optimiser

    The settings of AdamW and of its learning-rate schedule.
    """

    schedule: Literal["constant", "cosine"] = "constant"
    """The learning-rate schedule after the warm-up. cosine decays towards 0 at the last step."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's beta1 and beta2."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradient clipping: a gradient with a larger norm is scaled down to this norm."""


class LoraConfig(Settings):
    """LoRA

    The settings of LoRA adapters.
    """

    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """The rank of the LoRA adapters (peft's r). 0 trains all weights instead."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by alpha divided by rank (peft's lora_alpha)."""
    targets: Annotated[list[str], ONE_OR_MORE] = []
    """The names of the modules to adapt (peft's target_modules). The default, all-linear, is every
    linear layer of the text decoder. A single regular expression may stand for the names."""

    @field_validator("targets")
    @classmethod
    def _all_linear_is_the_default(cls, targets: list[str]) -> list[str]:
        return [] if targets == ["all-linear"] else targets


class PlanConfig(Settings):
    """Hardware and speed

    The hardware for which `--dry-run` estimates memory.
    """

    ranks: Count | None = None
    """The number of devices that --dry-run plans for. The default is this machine's."""
    memory_gb: PositiveFloat | None = None
    """The memory of each device that --dry-run plans for, in GB. The default is this machine's."""


class MemoryConfig(Settings):
    """Hardware and speed

    The settings that trade the learner's speed for memory.
    """

    may_change = {"token_budget", "recompute", "offload"}

    token_budget: PositiveInt | None = None
    """The maximum number of tokens in a micro-batch (verl's ppo_max_token_len_per_gpu). It affects
    memory use, but not results. By default it is sized from free memory, and it is lowered if it
    does not fit."""
    recompute: bool | None = None
    """Gradient checkpointing. By default it is on if micro-batches would otherwise be small, and it
    is always on if the run would otherwise not fit."""
    offload: bool = False
    """CPU offloading: keep the optimiser state, the gradients and the fp32 weights in host
    memory. It is switched on if the run would otherwise not fit its GPU."""


class ValidationConfig(EvalSampling):
    """Evaluation during training

    The settings for validation and early stopping.
    """

    may_change = {"eval_every", "eval_every_tokens", "patience", "least_gain", "stop_at"}

    eval_data: OneOrMore = []
    """Held-out problems (TRL's eval_dataset). They are evaluated before and after training, and
    left out of the training data."""
    exclude_data: OneOrMore = []
    """Further problems to leave out of training, such as a test set that is evaluated later."""
    keep_overlap: bool = False
    """Also train on problems that are evaluated. The results are then marked as not held out."""
    eval_every: NonNegativeInt = 100
    """The number of steps between evaluations during training (TRL's eval_steps). 0 switches them
    off."""
    eval_every_tokens: NonNegativeInt = 0
    """Also evaluate each time this many more tokens have been generated. 0 switches it off."""
    keep_best: PositiveInt | None = None
    """Keep in best/ the model with the highest pass@k on the first evaluation set, for this k."""
    patience: NonNegativeInt = 0
    """Early stopping: stop after this many evaluations without a gain in pass@1 on the first
    evaluation set. 0 switches it off."""
    least_gain: NonNegativeFloat = 0.005
    """The smallest rise in pass@1 that --patience counts as a gain (early_stopping_threshold in
    transformers)."""
    stop_at: Annotated[float, Field(ge=0, le=1)] | None = None
    """The target pass@1: stop once an evaluation of the first set reaches it."""
    require_verdicts: bool = Field(default=False, exclude=True)
    """Fail if the rewards do not say which responses are correct, instead of training without
    pass@k."""


class SavingConfig(Settings):
    """Saving, logging and resuming

    The settings for checkpoints and logs.
    """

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
    """Resume even if the code of a reward or method has changed, or a column that it may read."""
    checkpoint_every: PositiveInt = 25
    """The number of steps between checkpoints (TRL's save_steps). The last step and an interrupted
    run are always saved."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept (TRL's save_total_limit)."""
    snapshot_every: NonNegativeInt = 0
    """The number of steps between weights-only snapshots, which are all kept. 0 saves none."""
    log_groups: NonNegativeInt = 4
    """The number of groups per step whose text is written to rollouts.jsonl."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], ONE_OR_MORE] = []
    """Also log metrics to tensorboard, wandb or both (TRL's report_to)."""


class TrainConfig(
    RunConfig, EpisodeConfig, LoadingConfig, MemoryConfig, ValidationConfig, SavingConfig
):
    """Training

    The settings of `outrider train`.
    """

    may_change = {"steps", "total_tokens", "lr"}
    marks = {"reward", "method", "token_budget", "cache_tokens", "log_groups"}

    model: Location
    """A Hugging Face model name, a folder, or lab:NAME. A LoRA adapter's folder trains that adapter
    further."""
    out: Path
    """The run folder. It must hold no trained step, unless the run is resumed."""
    method: str = "graded-maxrl"
    """The method: names from the list below, or FILE.py:NAME, joined with +."""
    steps: PositiveInt = 500
    """The number of training steps. Each samples one batch of rollouts and learns from it."""
    total_tokens: PositiveInt | None = None
    """Also stop once this many tokens have been generated. Tokens that a method generates for
    probes, synthesis or discovery count too."""
    prompts_per_step: Annotated[int, Field(gt=0, le=1 << 20)] = 64
    """The number of problems in a step, over all ranks (verl's train_batch_size)."""
    group_size: Count = 8
    """The number of rollouts per problem, before a method adds more (TRL's num_generations)."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The learner applies it to its log-probs too."""
    top_p: TopP = 1.0
    """Nucleus sampling: sample from the likeliest tokens whose probabilities sum to this."""
    top_k: NonNegativeInt = 0
    """Sample from only this many of the likeliest tokens. 0 allows all tokens."""
    stop: Texts = []
    """Stop strings, which end a response. The rewards do not see them, and they are trained on."""
    lora: LoraConfig = LoraConfig()
    lr: Annotated[float, Field(gt=0, le=1e30)] | None = Field(None, validate_default=True)
    """The learning rate. The default is 1e-6, or 1e-5 with LoRA."""
    epochs: Count = 1
    """The number of passes over each step's rollouts (TRL's num_iterations, verl's ppo_epochs)."""
    minibatches: PositiveInt = 1
    """The number of mini-batches, and so of optimiser updates, in each pass."""
    reference: Location | None = None
    """The reference model for the KL penalty, and the baseline for changes in pass@k. The default
    is the starting model."""
    dry_run: bool = Field(default=False, exclude=True)
    """Check the settings and data and estimate memory, without loading weights."""
    plan: PlanConfig = Field(default=PlanConfig(), exclude=True)
    optimizer: OptimizerConfig = OptimizerConfig()
    loss: LossConfig = Field(LossConfig(), validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _lora_of_an_adapter(cls, values: Any) -> Any:
        return with_own_lora(values)

    @model_validator(mode="before")
    @classmethod
    def _an_environment_needs_no_data(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("environment_factory"):
            return {"data": [{"prompt": EMPTY_PROMPT}]} | values
        return values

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

    @property
    def sampling(self) -> SamplingParams:
        """How the rollouts of training are sampled."""
        names = {"max_new_tokens", "temperature", "top_p", "top_k", "stop"}
        return SamplingParams(**self.model_dump(include=names))

    def uses(self, part: str) -> bool:
        """Whether the method includes the part with this name."""
        return part in self.method.split("+")
