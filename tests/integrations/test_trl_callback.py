"""Our evaluation and report, on TRL's own `GRPOTrainer`."""

from math import comb

import pytest
import torch
from folders import rows_of
from in_trl import HELD_OUT, TRAIN, config, digits, reward_of
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOTrainer

import outrider
from outrider import InputError
from outrider.integrations.trl import PassAtKCallback


def train(model, out, data=HELD_OUT, reward=digits, resume=None, args=None, **options):
    trainer = GRPOTrainer(model, reward, config(out, **args or {}), TRAIN)
    trainer.add_callback(callback := PassAtKCallback(trainer, data, **{"samples": 4} | options))
    trainer.train(resume_from_checkpoint=resume)
    return trainer, callback


def test_it_measures_pass_at_k_and_leaves_training_as_it_was(llama, tmp_path, evaluate):
    trainer, callback = train(llama, tmp_path / "trl", every=1, batch_size=7, args={"beta": 0.1})
    assert [each.step for each in callback.evaluations] == [0, 1, 2]
    last = callback.evaluations[-1]
    rows = rows_of(callback.out / last.samples_file)
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in HELD_OUT]
    wrong = [sum(not reward_of(r["text"]) for r in row["rollouts"]) for row in rows]
    assert 0 < last.pass_at[2] == pytest.approx(1 - sum(comb(w, 2) / 6 for w in wrong) / 5)
    logged = [row for row in trainer.state.log_history if "eval_pass_at_2" in row]
    assert [row["eval_pass_at_2"] for row in logged] == [e.pass_at[2] for e in callback.evaluations]

    plain = GRPOTrainer(llama, digits, config(tmp_path / "plain", beta=0.1), TRAIN)
    plain.train()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    ours, theirs = (
        [(row["reward"], row["num_tokens"]) for row in each.state.log_history if "reward" in row]
        for each in (trainer, plain)
    )
    assert ours == theirs

    evaluate(data=HELD_OUT, samples=4)
    (comparison,) = outrider.compare(tmp_path / "eval", callback.out).values()
    assert (comparison.problems, comparison.after[2]) == (5, pytest.approx(last.pass_at[2]))


def test_a_collapse_gets_its_verdict_in_the_report(llama, tmp_path):
    def until_trained(prompts, trainer_state, **_):
        return [float(trainer_state.global_step == 0)] * len(prompts)

    data = {"new": [{"prompt": f"{i}?"} for i in range(30)], "seen": TRAIN}
    _, callback = train(llama, tmp_path, data, until_trained, samples=2, batch_size=64)
    assert callback.findings["new"].name == "collapsing"
    page = callback.report.read_text()
    assert "pass@1 fell by 100 points" in page
    assert "12 of the 12 prompts are also in the training set" in page


def test_a_resume_keeps_the_first_evaluation_and_a_new_run_is_refused(llama, tmp_path):
    args = {"save_strategy": "steps", "save_steps": 1}
    _, whole = train(llama, tmp_path, every=1, args=args)
    before = whole.evaluations
    with pytest.raises(InputError, match="earlier run"):
        train(llama, tmp_path, args=args)
    _, resumed = train(llama, tmp_path, resume=str(tmp_path / "checkpoint-1"), every=1, args=args)
    assert resumed.evaluations == before


def test_a_lora_run_on_chats_that_stops_early_is_evaluated_at_its_end(llama, tmp_path):
    class Stop(TrainerCallback):
        def on_log(self, args, state, control, **_):
            control.should_training_stop = state.global_step > 0

    def short(completions, **_):
        return [float(len(each[0]["content"]) < 8) for each in completions]

    chats = TRAIN.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    lora, args = LoraConfig(r=2, target_modules="all-linear"), config(tmp_path, max_steps=5)
    trainer = GRPOTrainer(llama, short, args, chats, chats, callbacks=[Stop()], peft_config=lora)
    trainer.add_callback(callback := PassAtKCallback(trainer, samples=2, limit=3))
    trainer.train()
    assert [(each.step, each.problems) for each in callback.evaluations] == [(0, 3), (1, 3)]


def test_rewards_that_do_not_say_what_is_correct_stop_it_before_training(llama, tmp_path):
    def length(completions, **_):
        return [len(text) for text in completions]

    with pytest.raises(InputError, match=r"pass@k needs to know.*verdict_threshold"):
        train(llama, tmp_path, reward=length)
    _, callback = train(llama, tmp_path, reward=length, verdict_threshold=0)
    assert callback.evaluations[0].pass_at[1] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "eval_dataset"),
        ({"data": [{"question": "1"}]}, "`prompt` column"),
        ({"data": "problems.jsonl"}, "must be a Dataset"),
        ({"samples": 1}, "at least 2"),
        ({"verdict_from": "digit"}, "Did you mean digits"),
    ],
)
def test_bad_settings_are_refused(llama, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(llama, tmp_path, **options)


def test_a_folder_of_something_else_is_left_alone(llama, tmp_path):
    (tmp_path / "outrider").mkdir()
    (tmp_path / "outrider/metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        train(llama, tmp_path)
    assert (tmp_path / "outrider/metrics.jsonl").read_text() == "mine"
