"""The signatures of `train` and `evaluate` that editors show. api.py has their code.

`python tests/write_signatures.py` writes this file from the settings, so do not edit it. A default
of `...` marks a setting that is required, is a table, or depends on the day.
"""

# mypy: disable-error-code="assignment, empty-body"
# ruff: noqa: B006

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from outrider.evaluation.evaluation import Evaluations
from outrider.runs.run import Run
from outrider.training.callbacks import Callback


def train(
    config: str | Path | None = None,
    /,
    callbacks: Sequence[Callback] = (),
    *,
    model: Any = ...,
    tokenizer: Any = None,
    data: Any = ...,
    eval_data: Any = [],
    reward: Any = ["auto"],
    method: Any = "graded-maxrl",
    out: str | Path = ...,
    accept_changes: bool = False,
    answer_column: str | None = None,
    answer_form: Literal["letter", "text", "index-from-0", "index-from-1", "any", "all", "ordered"]
    | None = None,
    base_model: str | None = None,
    cache_tokens: int | None = None,
    chat_template: bool = True,
    checkpoint_every: int = 25,
    code: dict[str, Any] = ...,
    compile: bool | None = None,
    concurrent_rollouts: int = 512,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    dry_run: bool = False,
    end_at_turn: bool = True,
    epochs: int = 1,
    eval_every: int = 100,
    eval_every_tokens: int = 0,
    eval_limit: int | None = None,
    eval_max_new_tokens: int | None = None,
    eval_samples: int = 32,
    eval_stop: str | list[str] | None = None,
    eval_temperature: float | None = None,
    eval_top_k: int = 0,
    eval_top_p: float = 1.0,
    exclude_data: Any = [],
    fast_path: bool = True,
    few_shot: str | list[str] = [],
    grading_workers: int | None = None,
    group_size: int = 8,
    ignore_columns: str | list[str] = [],
    instruction: str | None = None,
    keep_best: int | None = None,
    keep_checkpoints: int = 2,
    keep_overlap: bool = False,
    least_gain: float = 0.005,
    load_in_4bit: bool | None = None,
    log_groups: int = 4,
    lora: Any = ...,
    loss: dict[str, Any] = ...,
    lr: float | None = None,
    max_new_tokens: int = 2048,
    max_prompt_tokens: int | None = None,
    minibatches: int = 1,
    offload: bool = False,
    optimizer: dict[str, Any] = ...,
    options_column: str | None = None,
    patience: int = 0,
    plan: dict[str, Any] = ...,
    precision: Literal["auto", "fp32", "bf16", "fp64"] = "auto",
    prompt_column: str | None = None,
    prompt_template: str | None = None,
    prompts_per_step: int = 64,
    quiet: bool = False,
    rank_timeout: float = 3600,
    recompute: bool | None = None,
    reference: Any = None,
    require_verdicts: bool = False,
    resume: bool = False,
    revision: str | None = None,
    reward_weights: float | list[float] = [],
    sampler: Literal["built-in", "vllm"] = "built-in",
    seed: int = 0,
    sets: dict[str, Any] = {},
    shuffle_seed: int | None = None,
    snapshot_every: int = 0,
    split_by: str = "data_source",
    steps: int = 500,
    stop: str | list[str] = [],
    stop_at: float | None = None,
    system_prompt: str | None = None,
    temperature: float = 1.0,
    template_date: datetime.date = ...,
    template_options: dict[str, Any] = {},
    tests_column: str | None = None,
    thinking: bool | None = None,
    token_budget: int | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    total_tokens: int | None = None,
    trackers: Literal["tensorboard", "wandb"] | list[Literal["tensorboard", "wandb"]] = [],
    verdict_from: Any = [],
    verdict_threshold: float | None = None,
    vllm: dict[str, Any] = ...,
    **parts: dict[str, Any],
) -> Run:
    """Train a model on problems with verifiable answers.

    `config` is a TOML file of settings, and keywords override it. Tables are dicts, as in
    `lora={"rank": 16}`. Several settings also take objects: `model` a loaded model, with its
    `tokenizer`; `lora` peft's `LoraConfig`; `data` and `eval_data` a list of dicts, a DataFrame or
    a `Dataset`; `reward` functions and reward models; and `method` `Part` classes and instances.
    """


def evaluate(
    config: str | Path | None = None,
    /,
    *,
    model: Any = [],
    tokenizer: Any = None,
    data: Any = [],
    reward: Any = ["auto"],
    out: str | Path | None = None,
    answer_column: str | None = None,
    answer_form: Literal["letter", "text", "index-from-0", "index-from-1", "any", "all", "ordered"]
    | None = None,
    api_key_env: str = "OPENAI_API_KEY",
    base_model: str | None = None,
    cache_tokens: int | None = None,
    chat_template: bool = True,
    code: dict[str, Any] = ...,
    compile: bool | None = None,
    concurrent_requests: int = 16,
    concurrent_rollouts: int = 512,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    end_at_turn: bool = True,
    endpoint: str | None = None,
    fast_path: bool = True,
    few_shot: str | list[str] = [],
    grading_workers: int | None = None,
    ignore_columns: str | list[str] = [],
    instruction: str | None = None,
    limit: int | None = None,
    load_in_4bit: bool | None = None,
    max_new_tokens: int = 2048,
    max_prompt_tokens: int | None = None,
    options_column: str | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp64"] = "auto",
    prompt_column: str | None = None,
    prompt_template: str | None = None,
    quiet: bool = False,
    rank_timeout: float = 3600,
    response_column: str | None = None,
    responses: Any = [],
    resume: bool = False,
    retries: int = 8,
    revision: str | None = None,
    reward_weights: float | list[float] = [],
    sampler: Literal["built-in", "vllm"] = "built-in",
    samples: int = 32,
    score_column: str | None = None,
    seed: int = 0,
    sets: dict[str, Any] = {},
    shuffle_seed: int | None = None,
    split_by: str = "data_source",
    stop: str | list[str] = [],
    system_prompt: str | None = None,
    temperature: float | list[float] = [1.0],
    template_date: datetime.date = ...,
    template_options: dict[str, Any] = {},
    tests_column: str | None = None,
    thinking: bool | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    verdict_from: Any = [],
    verdict_threshold: float | None = None,
    vllm: dict[str, Any] = ...,
) -> Evaluations:
    """Measure the pass@k of models, of an endpoint or of existing responses.

    It takes settings as `train` does, and returns one evaluation for each model and set.
    """
