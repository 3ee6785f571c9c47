"""Episodes on the samplers: a random model plays 1 to 4 turns, and plain PyTorch checks them."""

import functools
import threading

import agents
import numpy as np
import pytest
import tiny
import torch
from same_run import assert_same_run

import outrider
from outrider.inference.engine import Engine
from outrider.inference.model_runner import ModelRunner
from outrider.training.learner import Learner

PLAYED = {"data": agents.ECHO_ROWS, "environment_factory": agents.Echo, "max_new_tokens": 40}
PLAYED |= {"prompts_per_step": 8, "group_size": 3, "steps": 1, "max_observation_tokens": 100}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return functools.cache(lambda name: agents.save_talker(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def play(train, talker):
    """Train one step, and return its metrics and its (prompt, rollout) pairs."""

    class Keep(outrider.Callback):
        def on_step(self, metrics, groups):
            self.seen = metrics, [(g.prompt_of(r), r) for g in groups for r in g.rollouts]

    def run(family="llama", out="run", **settings):
        train(out, model=talker(family), callbacks=[keep := Keep()], **PLAYED | settings)
        return keep.seen

    return run


@torch.no_grad()
def assert_match(folder, pairs, tolerance=1e-4):
    assert {rollout.episode.turns for _, rollout in pairs} == {1, 2, 3, 4}
    prompts, responses = [p for p, _ in pairs], [r.tokens for _, r in pairs]
    tables = tiny.plain_distributions(tiny.plain_model(folder), prompts, responses)
    for (_, rollout), table in zip(pairs, tables, strict=True):
        expected = tiny.chosen(table, rollout.tokens).numpy()[rollout.written]
        np.testing.assert_allclose(rollout.logprobs[rollout.written], expected, atol=tolerance)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("family", "precision"),
    [(name, "fp32") for name in ("llama", "gemma2", "gemma4_text", "qwen3_5_text", "bloom")]
    + [("qwen2", "bf16")],
)
def test_episode_logprobs_equal_a_plain_pass(play, talker, family, precision, device):
    _, pairs = play(family, device=device, precision=precision, rejoin_steps=2)
    assert_match(talker(family), pairs, {"fp32": 1e-4, "bf16": 0.15}[precision])


def test_episodes_run_with_cuda_graphs_on_the_pretend_device(play, talker, gpu, monkeypatch):
    graphs, extend = [], ModelRunner.extend
    monkeypatch.setattr(
        ModelRunner, "extend", lambda s, *a: graphs.append(len(s.graphs.graphs)) or extend(s, *a)
    )
    _, pairs = play(device="cuda", group_size=1, max_new_tokens=60, seed=1)
    assert max(graphs) > 0  # so results were added between replays of a graph
    assert_match(talker("llama"), pairs)


def test_every_token_is_read_once_and_the_cache_is_given_back(play, monkeypatch):
    engines, metrics = [], Engine.metrics
    monkeypatch.setattr(Engine, "metrics", lambda self: engines.append(self) or metrics(self))
    found, pairs = play()
    sequences = [np.append(prompt, r.tokens[:-1]).tolist() for prompt, r in pairs]
    prefixes = {tuple(each[:end]) for each in sequences for end in range(1, len(each) + 1)}
    # Only a prompt's last token can be in the prefill of another, longer prompt as well.
    assert len(prefixes) <= found["sampler_forwarded_tokens"] <= len(prefixes) + 8
    (engine,) = engines
    engine._free_up(engine.settings.cache_tokens)
    assert not engine.kept and engine.allocator.free == engine.settings.cache_tokens


@pytest.mark.parametrize(
    "changes",
    [{"cache_tokens": 160}, {"concurrent_rollouts": 2}, {"rejoin_steps": 0}, {"fast_path": False}],
    ids=str,
)
def test_episodes_do_not_depend_on_how_they_are_scheduled(play, talker, changes, monkeypatch):
    monkeypatch.setattr("outrider.inference.engine.HEADROOM", 2)
    (usual, expected), (metrics, pairs) = play(), play(out="other", **changes)
    assert [r.tokens.tolist() for _, r in pairs] == [r.tokens.tolist() for _, r in expected]
    assert_match(talker("llama"), pairs)
    if "cache_tokens" in changes:  # waiting episodes have lost their cache
        assert metrics["sampler_forwarded_tokens"] > 1.2 * usual["sampler_forwarded_tokens"]


def test_an_episode_of_one_turn_is_the_usual_rollout(play):
    rows = [row | {"answers": 0} for row in agents.ECHO_ROWS]
    (_, episodes), (_, usual) = play(data=rows), play(out="b", data=rows, environment_factory=[])
    assert [r.tokens.tolist() for _, r in episodes] == [r.tokens.tolist() for _, r in usual]
    assert [r.text for _, r in episodes] == [r.text for _, r in usual]


@pytest.mark.parametrize(
    ("family", "top_k"), [("llama", 0), ("llama", 12), ("qwen3_5_text", 0), ("bloom", 0)]
)
def test_the_gradient_equals_a_reference_that_masks_what_the_model_did_not_write(
    play, talker, family, top_k, monkeypatch
):
    gradients, accumulate = [], Learner.accumulate

    def keeping(learner, *arguments):
        loss = accumulate(learner, *arguments)
        gradients.append([p.grad.clone() for p in learner.policy.model.parameters()])
        return loss

    monkeypatch.setattr(Learner, "accumulate", keeping)
    _, pairs = play(family, method="dr-grpo", loss={"average": "token"}, top_k=top_k)

    model, tokenizer = tiny.plain_model(talker(family)), tiny.make_tokenizer()
    rewards = np.array([rollout.reward for _, rollout in pairs]).reshape(8, 3)
    advantages, total, count = (rewards - rewards.mean(1, keepdims=True)).flatten(), 0, 0
    for (prompt, rollout), advantage in zip(pairs, advantages, strict=True):
        # The mask is rebuilt from the messages: a reply runs up to its end token.
        mask, tokens = [], rollout.tokens.tolist()
        for message in rollout.episode.messages:
            if message["role"] == "user":
                text = f"u {message['content']}<turn>a "
                added = tokenizer.encode(text, add_special_tokens=False)
                assert tokens[len(mask) : len(mask) + len(added)] == added
                mask += [0] * len(added)
            else:
                rest = tokens[len(mask) :]
                mask += [1] * next(
                    (i + 1 for i, t in enumerate(rest) if t in agents.ENDS), len(rest)
                )
        (table,) = tiny.plain_distributions(model, [prompt], [tokens])
        if top_k:
            table = table.where(table >= table.topk(top_k).values[:, -1:], -1e9).log_softmax(-1)
        total -= advantage * tiny.chosen(table, tokens)[torch.tensor(mask).bool()].sum()
        count += sum(mask)
    (total / count).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()])
    actual = torch.cat([each.flatten() for each in gradients[-1]])
    assert {rollout.episode.turns for _, rollout in pairs} == {1, 2, 3, 4}
    assert 0 < (actual - expected).norm() <= 1e-4 * expected.norm()


def test_latency_and_a_resume_change_no_bit(train, talker, tmp_path, monkeypatch):
    settings = PLAYED | {"model": talker("llama"), "precision": "bf16", "method": "outrider"}
    settings |= {"rejoin_steps": 3, "concurrent_rollouts": 10, "eval_samples": 2, "eval_every": 1}
    settings |= {"eval_data": [{"question": "1 + 2 =", "answers": 3}], "prompts_per_step": 4}
    train("instant", **settings | {"steps": 2})
    monkeypatch.setattr(
        agents.time, "sleep", lambda _: threading.Event().wait(np.random.rand() / 20)
    )
    train("slow", **settings)
    train("slow", **settings | {"steps": 2, "resume": True})
    assert_same_run(tmp_path / "instant", tmp_path / "slow")


def test_the_batch_goes_on_while_an_episode_waits(play, monkeypatch):
    steps, step, overlapped = threading.Semaphore(0), Engine._step, []
    monkeypatch.setattr(Engine, "_step", lambda self: steps.release() or step(self))

    class Waiting(agents.Echo):
        def on_reply(self, reply):
            if first.acquire(blocking=False):
                while steps.acquire(blocking=False):
                    pass
                overlapped.extend(steps.acquire(timeout=20) for _ in range(3))
            return super().on_reply(reply)

    first = threading.Lock()
    play(environment_factory=Waiting)
    assert overlapped == [True] * 3
