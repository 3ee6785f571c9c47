"""Our methods inside TRL's own training loop."""

import json
import os
import socket
import subprocess
import sys

import in_trl
import numpy as np
import pytest
import tiny
from folders import rows_of
from in_trl import TRAIN, Watched, config, digits, our_advantages

from outrider import InputError, Part
from outrider.integrations.trl import OutriderGRPOTrainer


def our_method(name, **settings):
    return tiny.make_method(name, group_size=in_trl.GROUP, loss={"average": "token"}, **settings)


def assert_ours(batches, method, **grading):
    assert len(batches) == 2
    for batch in batches:
        expected = our_advantages(method, batch["texts"], **grading)
        assert batch["advantages"] == pytest.approx(expected, rel=1e-6, abs=1e-7)
    assert any(np.any(batch["advantages"]) for batch in batches)


@pytest.mark.parametrize(
    ("method", "settings"),
    [("maxrl+edas", {}), ("bbg", {}), ("reinforce", {}), ("pass-at-k", {"pass_at_k": {"k": 2}})],
)
def test_the_advantages_are_ours(llama, tmp_path, method, settings):
    args = config(tmp_path)
    trainer = Watched(llama, digits, args, TRAIN, method=method, method_settings=settings)
    trainer.train()
    assert_ours(trainer.batches, our_method(method, **settings))
    assert list(trainer._logs["advantages"]) == pytest.approx(trainer.batches[-1]["advantages"])
    assert "outrider/gated_groups" in trainer.state.log_history[0]


def test_two_processes_share_a_group_and_an_evaluation(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--local-addr 127.0.0.1 --master-addr 127.0.0.1 --master-port {port}".split()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *options]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, in_trl.__file__, llama, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=600)

    first, second = (json.loads((tmp_path / f"batches-{n}.json").read_text()) for n in (0, 1))
    assert len(first[0]["texts"]) == 6
    joined = [{key: a[key] + b[key] for key in a} for a, b in zip(first, second, strict=True)]
    assert_ours(joined, our_method("maxrl+edas+bbg"))
    rows = rows_of(tmp_path / "outrider/samples/step-000002-set-1.jsonl")
    rewards = [[rollout["reward"] for rollout in row["rollouts"]] for row in rows]
    assert rewards == [[level % 2] * 3 for level in range(5)]
    assert (tmp_path / "outrider/report.html").exists()


def scripted(trainer, texts):
    """Return the advantages of one batch whose completions are these texts."""
    encode = trainer.processing_class.encode
    ids = [[*encode(text, add_special_tokens=False), tiny.EOS] for text in texts]
    trainer._generate_single_turn = lambda *_: (ids, None, None)
    trainer.model.train()
    rows = [{"prompt": [{"role": "user", "content": "7?"}]} for _ in texts]
    return trainer._generate_and_score_completions(rows)["advantages"].tolist()


def is_seven(completions, **_):
    return [
        None if "skip" in c[0]["content"] else float("7" in c[0]["content"]) for c in completions
    ]


def test_errors_are_classed_by_their_final_answers(llama, tmp_path, caplog):
    trainer = OutriderGRPOTrainer(llama, is_seven, config(tmp_path), TRAIN, method="maxrl+edas")
    # The classes have sizes 2 and 1, so Δ = 0.4 · (surprisal − entropy) / ln 3.
    shift = 0.4 * np.log(2) / 3 / np.log(3)
    found = scripted(trainer, ["so 7.", "so 0.5.", "so 0.50.", "so 3."])
    assert found == pytest.approx([3, -1 - shift, -1 - shift, -1 + 2 * shift], rel=1e-4)
    assert "log_extra" not in caplog.text
    scripted(trainer, ["so 7.", "a", "b", "c"])
    assert "log_extra" in caplog.text


def test_a_completion_without_a_reward_is_left_out_of_its_group(llama, tmp_path):
    trainer = OutriderGRPOTrainer(llama, is_seven, config(tmp_path), TRAIN, method="maxrl")
    found = scripted(trainer, ["7", "skip", "1", "2", *["skip"] * 4])
    assert found == pytest.approx([2, 0, -1, -1, 0, 0, 0, 0], rel=1e-4)


def test_one_of_several_weighted_rewards_gives_the_verdicts(llama, tmp_path):
    def score(completions, **_):
        return [0.7 * each for each in is_seven(completions)]

    def length(completions, **_):
        return [len(each[0]["content"]) for each in completions]

    arguments = llama, [score, length], config(tmp_path, reward_weights=[1, 0.25]), TRAIN
    with pytest.raises(InputError, match="verdict_from: score or length"):
        OutriderGRPOTrainer(*arguments, method="bbg")
    texts = ["7", "1", "22", "333"]
    with pytest.raises(InputError, match="with verdict_threshold"):
        scripted(OutriderGRPOTrainer(*arguments, method="bbg", verdict_from="score"), texts)
    trainer = OutriderGRPOTrainer(*arguments, verdict_from=score, verdict_threshold=0.7)
    # The rewards are 0.95, 0.25, 0.5 and 0.75, and A = w · (r − b) as docs/methods.md has it.
    assert scripted(trainer, texts) == pytest.approx([1.35, -1.075, -0.45, 0.175], rel=1e-5)


def test_a_resume_restores_the_state_and_an_evaluation_leaves_it_alone(llama, tmp_path):
    def trainer():
        args = config(tmp_path, save_strategy="steps", save_steps=1)
        return Watched(llama, digits, args, TRAIN, TRAIN.select([0, 1]), method="reinforce")

    whole, resumed = trainer(), trainer()
    whole.train()
    state = whole.credit.state_dict()
    assert state["parts"]["reinforce"]["baseline"]
    whole.evaluate()
    assert whole.credit.state_dict() == state
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_ours([whole.batches[0], *resumed.batches], our_method("reinforce"))


def test_a_part_of_the_users_own_shapes_the_advantages(llama, tmp_path):
    class Scaled(Part):
        factor: float = 1.0

        def shape(self, group, advantages):
            return self.factor * advantages

    method = ["dr-grpo", Scaled(factor=4)]
    trainer = OutriderGRPOTrainer(llama, is_seven, config(tmp_path), TRAIN, method=method)
    assert scripted(trainer, ["7", "1", "2", "3"]) == [3, -1, -1, -1]


class Revises(Part):
    def revise(self, batch):
        return batch


@pytest.mark.parametrize(
    ("keywords", "changes", "message"),
    [
        ({"method": "dars"}, {}, "dars cannot run inside TRL: it samples more rollouts"),
        ({"method": "maxrl+svs"}, {}, "svs cannot run inside TRL"),
        ({"method": "psra"}, {}, "groups of different sizes"),
        ({"method": "dapo+edas"}, {}, "dapo cannot run inside TRL"),
        ({"method": "outrider"}, {}, "cannot run inside TRL"),
        ({"method": ["grpo", Revises()]}, {}, "changes the batch"),
        ({"method": "gspo"}, {}, "importance_sampling_level"),
        ({"method": "maxrl"}, {"scale_rewards": "batch"}, "scale_rewards has no effect"),
        ({"method": "pass-at-k"}, {}, "num_generations 4 must exceed"),
        ({"method": "bbg", "method_settings": {"lr": 1}}, {}, "not a part"),
        ({"method": "bbg", "method_settings": {"bbg": {"kk": 1}}}, {}, "kk"),
    ],
)
def test_what_trl_cannot_run_is_refused_before_a_model_loads(tmp_path, keywords, changes, message):
    with pytest.raises(InputError, match=message):
        OutriderGRPOTrainer(None, digits, config(tmp_path, **changes), TRAIN, **keywords)
