import json
import math

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import outrider
from outrider.training.learner import Learner

HELD_OUT = [{"question": f"{i} + 1 =", "answer": i + 1} for i in range(10, 16)]


def saved(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(saved(a).values(), saved(b).values(), strict=True))


def texts(run):
    rows = map(json.loads, (run.path / "rollouts.jsonl").read_text().splitlines())
    return [[rollout["text"] for rollout in row["rollouts"]] for row in rows]


@pytest.fixture
def batches(monkeypatch):
    seen, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, *a: seen.append(a[0]) or update(self, *a))
    return seen


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma3_text", {"method": "dars", "temperature": 0.8}),
        ("qwen3", {"lora": {"rank": 4}, "loss": {"kl": 0.001}}),
        ("gpt2", {"lora": {"rank": 4}}),
        ("lfm2", {}),
    ],
)
def test_reward_rises_and_the_saved_model_keeps_the_gain(train, model_of, family, settings, capsys):
    held_out = {"eval_data": HELD_OUT, "eval_samples": 16}
    run = train(model=model_of(family), steps=20, group_size=8, lr=3e-3, **held_out, **settings)
    before, after = run.evaluations
    assert after.pass_at[1] > before.pass_at[1] + 0.25
    assert all(step["logprob_gap"] < 1e-4 for step in run.metrics if step["trained_tokens"])
    assert ("fast path," if family in tiny.FAST else "plain path (") in capsys.readouterr().out

    assert AutoTokenizer.from_pretrained(run.model).chat_template
    (reloaded,) = outrider.evaluate(
        model=run.model, data=HELD_OUT, reward=tiny.digits, max_new_tokens=8, precision="fp32"
    )
    assert reloaded.pass_at[1] > before.pass_at[1] + 0.2


def test_a_base_model_trains_on_the_built_in_task_and_verifier(train, tmp_path):
    base = tiny.save_model(tmp_path / "base", chat=False)
    task = {"data": "task:word-problems", "eval_data": "task:word-problems", "eval_limit": 2}
    run = train(model=base, reward="math", method="dars", dars={"cap": 6}, steps=1, **task)
    assert [e.dataset for e in run.evaluations] == ["task:word-problems:test"] * 2
    assert run.metrics[0]["rollouts"] == 3 * 6


def test_samples_vary_and_a_seed_repeats_a_run(train):
    one_problem = {"data": [{"question": "a"}], "lr": 1e-9}
    run = train("a", **one_problem)
    again = train("b", **one_problem, eval_data=HELD_OUT, eval_every=1, eval_samples=2)
    assert texts(run) == texts(again)
    assert same_weights(run.model, again.model)
    samples = [
        text for r in (run, train("c", seed=1, **one_problem)) for g in texts(r) for text in g
    ]
    long = [text for text in samples if len(text) > 3]
    assert len(set(long)) == len(long) > 30


def test_the_stored_config_repeats_the_run(train, tmp_path):
    run = train(method="dars", lora={"rank": 2}, eval_data=HELD_OUT, eval_samples=2)
    again = outrider.train(run.path / "config.toml", out=tmp_path / "again")
    assert again.evaluations == run.evaluations
    assert same_weights(run.model, again.model)


def test_sampled_tokens_reach_the_loss_unchanged_with_their_end_token(train, batches):
    sampled = []

    def reward(completions, completion_ids):
        sampled.extend(completion_ids)
        return tiny.digits(completions)

    train(reward=reward, steps=1, group_size=128, max_new_tokens=30)
    trained = [e.completion.tokens.tolist() for group in batches[0].groups for e in group]
    assert trained == sampled
    one, two = tiny.VOCABULARY.index("1"), tiny.VOCABULARY.index("2")
    # The tokenizer would write these two as the single token "12".
    assert any(ids[i : i + 2] == [one, two] for ids in trained for i in range(len(ids)))
    assert any(ids[-1] == tiny.EOS for ids in trained)  # which is the pad token too


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [([1, 0, 0, 0], [3, -1, -1, -1]), ([0.1, 0.1, 0.3, 0.7], [-0.2, -0.2, 0, 0.4])],
)
def test_the_default_is_maxrl_and_heeds_partial_credit(train, batches, rewards, expected):
    train(reward=lambda completions: rewards * 3, steps=1)
    advantages = [[e.advantage for e in group] for group in batches[0].groups]
    np.testing.assert_allclose(advantages, [expected] * 3, atol=1e-4)


def test_rewards_that_are_not_numbers_are_counted_and_left_out(train, batches, llama, capsys):
    results = [None, math.nan, math.inf, -math.inf, 1.0, 0.0]
    run = train(reward=lambda completions: results * 3, method="grpo", group_size=6, steps=1)
    assert (run.metrics[0]["unscored_rollouts"], run.metrics[0]["reward"]) == (12, 0.5)
    advantages = [[e.advantage for e in group] for group in batches[0].groups]
    np.testing.assert_allclose(advantages, [[0.5**0.5, -(0.5**0.5)]] * 3, rtol=1e-5)
    assert all(weight.isfinite().all() for weight in saved(run.model).values())
    assert not same_weights(run.model, llama)
    assert "12 rollouts had a reward of None" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["grpo", "dars"])
@pytest.mark.parametrize("result", [None, 0.0])
def test_steps_without_signal_leave_the_weights_alone(train, llama, method, result):
    run = train(method=method, reward=lambda completions: [result] * len(completions))
    assert same_weights(run.model, llama)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"max_new_tokens": 2}, "cut off at 2 tokens. Raise --max-new-tokens"),
        (
            {"reward": "math"},
            "no final answer. Read rollouts.jsonl, and ask for a format with --ins",
        ),
        ({"reward": "math"}, "Most responses are cut off: raise --max-new-tokens"),
        (
            {"reward": "math", "max_new_tokens": 200},
            "never solved: raise --group-size or try --method dars",
        ),
        ({"reward": lambda prompts: [1] * len(prompts)}, "use harder --data"),
        ({"group_size": 1}, "Raise --group-size"),
        (
            {"eval_data": [{"question": "1 + 1 ="}]},
            "left out 1 row found also in --eval-data",
        ),
    ],
)
def test_a_run_that_cannot_learn_says_why_at_once(train, capsys, settings, advice):
    run = train(steps=1, quiet=True, **settings)
    assert advice in capsys.readouterr().err
    assert run.metrics[0]["logprob_gap"] < 1e-4


def test_a_generation_config_that_transformers_will_not_save_costs_no_checkpoint(train, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text('{"temperature": 0.6}')
    run = train(model=model)
    assert saved(run.model)
    assert json.loads((run.model / "generation_config.json").read_text())["temperature"] == 0.6


@pytest.mark.parametrize(("tokens", "path"), [(8, "fast path"), (40, "plain path (its rotary")])
def test_a_rotary_embedding_is_packed_only_below_its_switch(train, tmp_path, capsys, tokens, path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 16.0}
    model = tiny.save_model(tmp_path / "model", rope_parameters=rope)
    train(model=model, steps=1, max_new_tokens=tokens)
    assert path in capsys.readouterr().out


@pytest.mark.parametrize("fast_path", [True, False])
def test_sampler_and_learner_agree_under_top_p_and_top_k(train, fast_path):
    run = train(top_p=0.8, top_k=20, temperature=0.8, fast_path=fast_path)
    assert all(step["logprob_gap"] < 1e-4 for step in run.metrics)
    assert run.metrics[0]["entropy"] < train("all", temperature=0.8).metrics[0]["entropy"] - 0.2


@pytest.mark.parametrize("family", [name for name in tiny.FAST if name != "llama"])
def test_every_family_trains_in_bf16_on_the_fast_path(train, model_of, family, capsys):
    (step,) = train(model=model_of(family), precision="bf16", steps=1).metrics
    assert "fast path" in capsys.readouterr().out
    assert step["logprob_gap"] < 0.03 and step["grad_norm"] > 0
