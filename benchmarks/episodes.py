"""Time episodes of three turns on the CPU, with the model of tool_task.py. Run nothing else.

`outrider` and `trl` time a GRPO step in which every group is trained. `latency` times sampling with
instant tools and with tools that sleep.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import tool_task
from workloads import coin_flip

GROUP_SIZE, NEW_TOKENS, RESULT_TOKENS, TURNS = 8, 160, 96, 3
SETTINGS = {"reward": coin_flip, "method": "grpo", "quiet": True}
SETTINGS |= {"group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS, "max_turns": TURNS}
SETTINGS |= {"max_observation_tokens": RESULT_TOKENS, "lr": 1e-9}  # so both steps have one policy


def show(side: str, seconds: float, tokens: int, calls: float, more: str = "") -> None:
    each = 1000 * seconds / tokens
    print(f"{side}: {seconds:.1f} s, {tokens} tokens, {each:.2f} ms each, {calls:.2f} calls{more}")


def time_outrider(model: str, prompts: int, out: Path) -> None:
    """The first step also warms up."""
    import outrider

    ends = []

    class Stopwatch(outrider.Callback):
        def on_step(self, m, _):
            ends.append(time.process_time())
            more = f", sampling {m['sample_seconds']:.1f} s"
            if len(ends) > 1:
                more += f", {ends[-1] - ends[-2]:.1f} s of CPU time"
            show("outrider", m["seconds"], m["generated_tokens"], m["tool_calls"], more)

    data, settings = tool_task.rows(prompts), SETTINGS | {"callbacks": [Stopwatch()]}
    outrider.train(model=model, data=data, out=out, prompts_per_step=prompts, **settings)


def time_trl(model: str, prompts: int, out: Path) -> None:
    """It has the settings of side_trl.py. One step is timed, since TRL compiles nothing."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from outrider.models.hardware import choose_hardware

    times, cpu = [], []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.perf_counter())
            cpu.append(time.process_time())

        on_step_end = on_step_begin

    def reward(completions, mixed, **_):
        times.append(time.perf_counter())
        return coin_flip(completions, mixed)

    config = GRPOConfig(
        output_dir=out, model_init_kwargs={"dtype": choose_hardware("cpu", "auto").dtype},
        use_cpu=True, bf16=False, activation_checkpointing=False, num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS + RESULT_TOKENS, max_tool_calling_iterations=TURNS - 1,
        per_device_train_batch_size=2, gradient_accumulation_steps=prompts * GROUP_SIZE // 2,
        max_steps=1, disable_dropout=True, optim="adamw_torch_fused", save_strategy="no",
        report_to="none", disable_tqdm=True, logging_steps=1,
    )  # fmt: skip
    data = Dataset.from_list(tool_task.rows(prompts))
    trainer = GRPOTrainer(
        model, reward, config, data, tools=SETTINGS["tools"], callbacks=[Stopwatch()]
    )
    trainer.train()
    logged, (began, sampled, ended) = trainer.state.log_history[0], times
    tokens = round(logged["completions/mean_length"] * prompts * GROUP_SIZE)
    more = f", sampling {sampled - began:.1f} s, {cpu[1] - cpu[0]:.1f} s of CPU time"
    show("trl", ended - began, tokens, logged["tools/call_frequency"], more)


def time_latency(model: str, prompts: int, out: Path) -> None:
    from outrider.algorithms.settings import train_config
    from outrider.training.preparation import prepare
    from outrider.types import Request

    config = train_config(
        None, {"model": model, "data": tool_task.rows(prompts), "out": out} | SETTINGS
    )
    with closing(prepare(config).runtime) as runtime:
        policy, first = runtime.load_policy(), None
        requests = [Request(problem, GROUP_SIZE) for problem in runtime.problem_sets[0]]
        for tool_task.delay in 0.2, 0.0:  # so that warming up counts against the slow tools
            runtime.update_weights(policy, config.sampling)
            began = time.perf_counter()
            rollouts = [r for group in runtime.rollouts(0).sample(requests) for r in group.rollouts]
            seconds = time.perf_counter() - began
            bits = [(r.tokens.tobytes(), r.logprobs.tobytes()) for r in rollouts]
            first = first or bits
            calls = sum(r.episode.calls for r in rollouts) / len(rollouts)
            tokens, same = sum(r.length for r in rollouts), f", same bits: {bits == first}"
            show(f"sleeping {tool_task.delay} s", seconds, tokens, calls, same)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sides = {"outrider": time_outrider, "trl": time_trl, "latency": time_latency}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=sides)
    parser.add_argument("model", help="the folder that tool_task.py wrote")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--tools", type=int, default=5, choices=range(2, 6))
    parser.add_argument("--steps", type=int, default=2, help="the steps that Outrider takes")
    arguments = parser.parse_args()
    SETTINGS |= {"tools": tool_task.TOOLS[: arguments.tools], "steps": arguments.steps}
    with tempfile.TemporaryDirectory() as folder:
        sides[arguments.side](arguments.model, arguments.prompts, Path(folder, "run"))
