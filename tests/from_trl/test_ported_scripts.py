"""The scripts in examples/from_trl, each run in TRL and in Outrider on tiny models."""

import ast
import re
from pathlib import Path

import datasets
import pytest
import tiny
import trl

import outrider

ROOT = Path(__file__).parents[2]
SCRIPTS = ("functions", "lora", "reward_model")


def source(name, library):
    return (ROOT / "examples" / "from_trl" / f"{name}_{library}.py").read_text()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_port_changes_only_the_imports_and_the_trainer_call(name):
    def rest(library, call):
        *statements, last = ast.parse(source(name, library)).body
        assert ast.unparse(last).startswith(call)
        return [ast.dump(s) for s in statements if not isinstance(s, ast.Import | ast.ImportFrom)]

    assert rest("trl", "GRPOTrainer(") == rest("outrider", "outrider.train(")


def test_the_docs_show_a_script_and_its_port():
    page = (ROOT / "docs" / "from-trl.md").read_text()
    for library, call in ("trl", "GRPOTrainer(\n"), ("outrider", "outrider.train(\n"):
        script = source("lora", library)
        assert script[script.index(call) :] in page


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_port_poses_the_same_prompts_and_gives_the_same_rewards(
    name, llama, tmp_path, monkeypatch
):
    texts = [f"{i} + {i} =" for i in range(4)]
    prompts = texts if name == "lora" else [[{"role": "user", "content": t}] for t in texts]
    rows = datasets.Dataset.from_dict({"prompt": prompts, "solution": ["$1$", "2", "3", "4"]})
    judge, real, groups = tiny.save_reward_model(tmp_path / "judge"), outrider.train, []
    runs, trainers, config = [], [], trl.GRPOConfig

    class Keep(outrider.Callback):
        def on_step(self, metrics, step_groups):
            groups.extend(step_groups)

    class Trainer(trl.GRPOTrainer):
        def train(self):
            trainers.append(self)
            return super().train()

    def train(**settings):
        small = {"steps": 2, "max_new_tokens": 12, "device": "cpu", "precision": "fp32"}
        runs.append(real(callbacks=[Keep()], **settings | small))

    small = {"max_steps": 1, "max_completion_length": 12, "use_cpu": True, "bf16": False}
    monkeypatch.setattr("trl.GRPOConfig", lambda **settings: config(**settings | small))
    monkeypatch.setattr("trl.GRPOTrainer", Trainer)
    monkeypatch.setattr(outrider, "train", train)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    for library in "trl", "outrider":
        (tmp_path / library).mkdir()
        monkeypatch.chdir(tmp_path / library)
        script = re.sub(r"Qwen/[\w.-]+", llama, source(name, library))
        exec(script.replace("trl-lib/Qwen2-0.5B-Reward", judge), {"__name__": "script"})

    (run,), (trainer,) = runs, trainers
    assert trainer.state.global_step == 1 and len(run.metrics) == 2
    assert run.metrics[0]["rollouts"] == trainer.args.generation_batch_size
    assert len(groups[0]) == trainer.args.num_generations
    assert any(step["grad_norm"] for step in run.metrics)
    tiny.plain_model(run.model)
    for group in groups:
        prompt, n = group.problem.prompt, len(group)
        assert list(trainer._tokenize_prompts([prompt])[0][0]) == list(group.problem.tokens)
        completions = [
            r.text if name == "lora" else [{"role": "assistant", "content": r.text}]
            for r in group.rollouts
        ]
        ids = [rollout.tokens.tolist() for rollout in group.rollouts]
        theirs = trainer._calculate_rewards(
            [group.problem.columns] * n, [prompt] * n, completions, ids
        )
        assert group.rewards == pytest.approx((theirs @ trainer.reward_weights).numpy(), abs=1e-5)
