"""TRL's and verl's names for settings, with Outrider's, for error messages and the docs.

The names are not accepted as aliases, because many differ in their unit or in their default.
"""

from collections.abc import Collection
from typing import NamedTuple


class Row(NamedTuple):
    """One of Outrider's settings, or "" if it has none, with the others' names for it."""

    setting: str
    trl: str
    """Names, separated by spaces, of GRPOTrainer, GRPOConfig, ModelConfig or peft's LoraConfig."""
    verl: str = ""
    note: str = ""


ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
ROWS = [
    Row("model", "model_name_or_path", f"{MODEL}.path"),
    Row("revision", "model_revision"),
    Row("", "processing_class", f"{MODEL}.tokenizer_path", "In Python, pass it as `tokenizer`."),
    Row("", "args", "", "Give the fields of GRPOConfig as keywords, by their names here."),
    Row("data", "train_dataset dataset_name", "data.train_files"),
    Row("eval_data", "eval_dataset", "data.val_files"),
    Row("prompt_column", "", "data.prompt_key"),
    Row("max_prompt_tokens", "", "data.max_prompt_length", "Longer prompts are left out."),
    Row("template_options", "chat_template_kwargs", "data.apply_chat_template_kwargs"),
    Row(
        "reward", "reward_funcs reward_model_name_or_path",
        "custom_reward_function.path custom_reward_function.name reward_model.model.path",
        "Name a function as `FILE.py:NAME`.",
    ),
    Row(
        "", "reward_processing_classes", "",
        "In Python, give the reward as `outrider.RewardModel(model, tokenizer)`.",
    ),
    Row("out", "output_dir", "trainer.default_local_dir"),
    Row("resume", "resume_from_checkpoint", "trainer.resume_mode", "It is a switch."),
    Row(
        "method", "loss_type", f"algorithm.adv_estimator {ACTOR}.policy_loss.loss_mode",
        "TRL's `grpo`, `dr_grpo` and `cispo` are `grpo`, `dr-grpo` and `cispo`. Its default, "
        "`dapo`, is `grpo` with `--loss.average token`.",
    ),
    Row(
        "method", "scale_rewards", "algorithm.norm_adv_by_std_in_grpo",
        "`grpo` divides by the group's standard deviation, and `dr-grpo` does not.",
    ),
    Row("method", "importance_sampling_level", "", "`sequence` is `gspo`."),
    Row(
        "loss.average", "", f"{ACTOR}.loss_agg_mode",
        "`token-mean` is `token`, and `seq-mean-token-mean` is `sequence`.",
    ),
    Row("loss.kl", "beta", f"{ACTOR}.kl_loss_coef {ACTOR}.use_kl_loss"),
    Row(
        "loss.clip_low", "epsilon", f"{ACTOR}.clip_ratio {ACTOR}.clip_ratio_low",
        "It sets only the lower bound, and `--loss.clip-high` sets the upper.",
    ),
    Row(
        "loss.clip_high", "epsilon_high", f"{ACTOR}.clip_ratio_high",
        "With `cispo` it is `--cispo.cap`.",
    ),
    Row("loss.entropy", "entropy_coef", f"{ACTOR}.entropy_coeff"),
    Row(
        "loss.sampler_cap", "vllm_importance_sampling_clip_max vllm_importance_sampling_correction",
        "algorithm.rollout_correction.rollout_is_threshold", "It truncates each token's ratio.",
    ),
    Row("group_size", "num_generations", f"{ROLLOUT}.n"),
    Row(
        "prompts_per_step",
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size",
        "data.train_batch_size",
        "It counts prompts over all ranks. TRL counts completions, so divide its batch size × "
        "accumulation steps × processes by `num_generations`.",
    ),
    Row(
        "minibatches", "steps_per_generation", f"{ACTOR}.ppo_mini_batch_size",
        "It counts the updates in a pass: TRL's value over its accumulation steps, or verl's batch "
        "size over its mini-batch size.",
    ),
    Row("epochs", "num_iterations", f"{ACTOR}.ppo_epochs"),
    Row(
        "steps", "max_steps", "trainer.total_training_steps",
        "A step is one batch of rollouts, however many updates it gives.",
    ),
    Row(
        "steps", "num_train_epochs", "trainer.total_epochs",
        "One pass over the data takes its number of problems over `--prompts-per-step` steps.",
    ),
    Row(
        "max_new_tokens", "max_completion_length", "data.max_response_length",
        "Tool results do not count here, but towards `--max-observation-tokens`.",
    ),
    Row(
        "tools", "", f"{ROLLOUT}.multi_turn.tool_config_path",
        "`tools` and `environment_factory` are TRL's.",
    ),
    Row(
        "max_turns", "max_tool_calling_iterations", f"{ROLLOUT}.multi_turn.max_assistant_turns",
        "It counts the model's replies, so it is TRL's value plus 1.",
    ),
    Row("max_result_chars", "", f"{ROLLOUT}.multi_turn.max_tool_response_length"),
    Row("temperature", "", f"{ROLLOUT}.temperature"),
    Row("top_p", "", f"{ROLLOUT}.top_p"),
    Row("top_k", "", f"{ROLLOUT}.top_k", "0 allows all tokens."),
    Row("lr", "learning_rate", f"{ACTOR}.optim.lr"),
    Row(
        "optimizer.schedule", "lr_scheduler_type", f"{ACTOR}.optim.lr_scheduler_type",
        "It is `constant` or `cosine`.",
    ),
    Row("optimizer.warmup_steps", "warmup_steps", f"{ACTOR}.optim.lr_warmup_steps"),
    Row("optimizer.betas", "adam_beta1 adam_beta2", f"{ACTOR}.optim.betas"),
    Row("optimizer.weight_decay", "weight_decay", f"{ACTOR}.optim.weight_decay"),
    Row("optimizer.max_grad_norm", "max_grad_norm", f"{ACTOR}.grad_clip"),
    Row(
        "lora.rank", "peft_config use_peft r lora_r", f"{MODEL}.lora_rank",
        "In Python, `lora` also takes peft's `LoraConfig`.",
    ),
    Row("lora.alpha", "lora_alpha", f"{MODEL}.lora_alpha"),
    Row("lora.targets", "target_modules lora_target_modules", f"{MODEL}.target_modules"),
    Row("model", "", f"{MODEL}.lora_adapter_path", "An adapter's folder trains it further."),
    Row(
        "load_in_4bit", "quantization_config bnb_4bit_quant_type use_bnb_nested_quant", "",
        "It is TRL's `load_in_4bit`: NF4, without nested quantisation.",
    ),
    Row("", "load_in_8bit", "", "Use `--load-in-4bit`."),
    Row("", "lora_dropout disable_dropout", "", "Dropout is always off."),
    Row("precision", "bf16 fp16 dtype", f"{ROLLOUT}.dtype", "There is no fp16."),
    Row("device", "use_cpu", "trainer.device"),
    Row("recompute", "gradient_checkpointing", f"{MODEL}.enable_gradient_checkpointing"),
    Row("compile", "torch_compile", f"{ACTOR}.use_torch_compile"),
    Row(
        "token_budget", "",
        f"{ACTOR}.ppo_max_token_len_per_gpu {ACTOR}.ppo_micro_batch_size_per_gpu",
        "It counts tokens.",
    ),
    Row("offload", "", f"{ACTOR}.fsdp_config.param_offload {ACTOR}.fsdp_config.optimizer_offload"),
    Row("", "fsdp deepspeed", "trainer.n_gpus_per_node trainer.nnodes", "Use `torchrun`."),
    Row("rank_timeout", "ddp_timeout", "actor_rollout_ref.nccl_timeout"),
    Row("sampler", "use_vllm vllm_mode", f"{ROLLOUT}.name", "`vllm` runs on the training GPUs."),
    Row("vllm.memory_share", "vllm_gpu_memory_utilization", f"{ROLLOUT}.gpu_memory_utilization"),
    Row(
        "vllm.tensor_parallel", "vllm_tensor_parallel_size",
        f"{ROLLOUT}.tensor_model_parallel_size",
    ),
    Row("concurrent_rollouts", "", f"{ROLLOUT}.max_num_seqs"),
    Row("eval_every", "eval_steps eval_strategy", "trainer.test_freq"),
    Row("eval_samples", "num_generations_eval", f"{ROLLOUT}.val_kwargs.n"),
    Row("eval_temperature", "", f"{ROLLOUT}.val_kwargs.temperature"),
    Row("keep_best", "load_best_model_at_end metric_for_best_model", "", "It is the k of pass@k."),
    Row("checkpoint_every", "save_steps save_strategy", "trainer.save_freq"),
    Row("keep_checkpoints", "save_total_limit", "trainer.max_actor_ckpt_to_keep"),
    Row("trackers", "report_to", "trainer.logger"),
    Row("log_groups", "log_completions num_completions_to_print", "trainer.rollout_data_dir"),
    Row(
        "", "run_name", "trainer.experiment_name trainer.project_name",
        "Set the environment variables `WANDB_NAME` and `WANDB_PROJECT`.",
    ),
    Row("", "logging_steps", "", "Every step is logged."),
    Row("", "remove_unused_columns", "", "Reward functions always get every column."),
    Row("", "mask_truncated_completions", "", "Truncated completions are graded and trained on."),
    Row("", "min_p repetition_penalty", "", "Sampling has a temperature, top-p and top-k."),
    Row("", "sync_ref_model", "algorithm.use_kl_in_reward", "KL is a loss term, to a fixed model."),
    Row("", "push_to_hub", "", "The run's `model/` is a Hugging Face folder that you can upload."),
]  # fmt: skip
IN_EVALUATION = {"group_size": "samples"}
"""The settings of `outrider eval` whose names are not those of training without `eval_`."""


def translation(name: str, known: Collection[str]) -> str | None:
    """Return what to write in place of TRL's or verl's `name`, or None if it is not theirs.

    `name` is a flag or a dotted setting, and `known` has the settings of the command at hand.
    """
    name = name.lstrip("-+").replace("-", "_")
    if name in known or not (found := _find(name) or _find(name.removeprefix("no_"))):
        return None
    theirs, row = found
    if not row.setting:
        return f"{theirs} has no setting here. {row.note}"
    names = row.setting, IN_EVALUATION.get(row.setting), row.setting.removeprefix("eval_")
    if not (setting := next((each for each in names if each and each in known), None)):
        return None
    table, _, key = setting.rpartition(".")
    keyword = f'{table}={{"{key}": ...}}' if table else f"{key}=..."
    return f"{theirs} is {_flag(setting)} here, or {keyword} in Python. {row.note}".strip()


def markdown_table() -> str:
    """Return the table as docs/from-trl.md has it."""

    def cell(names: str) -> str:
        return ", ".join(f"`{name.replace('actor_rollout_ref.', '')}`" for name in names.split())

    lines = ["| TRL | verl | Outrider | Note |", "|---|---|---|---|"]
    for row in ROWS:
        ours = f"`{_flag(row.setting)}`" if row.setting else "none"
        lines.append(f"| {cell(row.trl)} | {cell(row.verl)} | {ours} | {row.note} |")
    return "\n".join(lines)


def _find(name: str) -> tuple[str, Row] | None:
    for row in ROWS:
        if (bare := name.removeprefix("lora.")) in row.trl.split():
            return f"TRL's {bare}", row
    # The end of verl's dotted name is enough, if no other name ends so.
    ends = [(f, row) for row in ROWS for f in row.verl.split() if f".{f}".endswith(f".{name}")]
    return (f"verl's {ends[0][0]}", ends[0][1]) if len(ends) == 1 else None


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
