import numpy as np
import pytest
import torch
from same_run import assert_same_run
from scripted import Script, right, text_of
from tiny import make_method
from transformers import AutoModelForCausalLM

from outrider import InputError
from outrider.algorithms.estimators import GradedMaxRl, Rloo, WReinforce
from outrider.algorithms.settings import train_config
from outrider.storage import read_rows, read_toml
from outrider.training.optimizer import Optimizer

PROBLEMS = [{"question": letter, "answer": 7} for letter in "qz"]
SETTINGS = {"data": PROBLEMS, "reward": "math", "instruction": "", "prompts_per_step": 2}
ONE_GROUP_OF_8 = SETTINGS | {"prompts_per_step": 1, "group_size": 8}


def rehearsed(batch):
    return [e for group in batch.groups for e in group if e.sampled_under is not None]


def test_the_first_distinct_correct_solutions_are_drawn_evenly(train, monkeypatch):
    replies = ["a 7.", "a 7.", "b 9.", "c 7.", "d 7.", "e 9.", "e 9.", "e 9."]
    script = Script(monkeypatch, {"q": replies, "z": ["9."]})
    run = train(method="rehearsal", rehearsal={"kept": 2}, steps=41, **SETTINGS)

    assert not rehearsed(script.batches[0])
    drawn = [e for batch in script.batches[1:] for e in rehearsed(batch)]
    assert [text_of(e.prompt) for e in drawn] == ["q"] * 40
    openings = [text_of(e.completion.tokens)[0] for e in drawn]
    assert set(openings) == {"a", "c"}
    assert 12 <= openings.count("a") <= 28
    assert len(read_rows(run.path / "method/solutions.jsonl")) == 2


@pytest.mark.parametrize(("favour_hard", "share"), [(True, 7 / 8), (False, 1 / 2)])
def test_problems_are_drawn_in_proportion_to_their_failures(train, monkeypatch, favour_hard, share):
    script = Script(monkeypatch, {"q": right(1), "z": right(7)})
    monkeypatch.setattr(Optimizer, "step", lambda optimizer, lr: 1.0)
    rehearsal = {"count": 1, "favour_hard": favour_hard}
    train(method="rehearsal", rehearsal=rehearsal, steps=100, **ONE_GROUP_OF_8)
    drawn = [text_of(e.prompt) for batch in script.batches[2:] for e in rehearsed(batch)]
    assert drawn.count("q") / len(drawn) == pytest.approx(share, abs=0.12)


def test_a_problem_that_has_become_easy_is_seldom_drawn(train, monkeypatch):
    script = Script(monkeypatch, {"q": right(1) + right(8) * 99, "z": right(1)})
    monkeypatch.setattr(Optimizer, "step", lambda optimizer, lr: 1.0)
    train(
        method="rehearsal", rehearsal={"count": 1, "favour_hard": True}, steps=44, **ONE_GROUP_OF_8
    )
    drawn = [text_of(e.prompt) for batch in script.batches[4:] for e in rehearsed(batch)]
    assert drawn.count("q") <= 6 and len(drawn) == 40


@pytest.mark.parametrize(
    ("reward", "answers", "spelt"),
    [
        ("math", ["0.5", "2", "3", "4"], ["\\frac{1}{2}", "2", "3", "4"]),
        ("text", ["North", "East", "South", "West"], ["north", "east", "south", "west"]),
        ("choice", "ABCD", "ABCD"),
    ],
)
@pytest.mark.parametrize("luck_guard", [True, False])
def test_a_guessed_answer_is_not_stored(train, monkeypatch, reward, answers, spelt, luck_guard):
    """The model picks one of four answers blindly, except on the problem that it knows."""
    guesses = [f"\\boxed{{{each}}}" for each in spelt]
    Script(monkeypatch, {"qq": guesses, "zz": guesses[:1] * 3 + guesses[1:2]})
    rows = [{"question": f"qq {n}", "answer": answer} for n, answer in enumerate(answers)]
    rows.append({"question": "zz", "answer": answers[0]})
    if reward == "choice":
        rows = [row | {"choices": ["a cat", "a dog", "a hen", "a fox"]} for row in rows]
    settings = SETTINGS | {"data": rows, "reward": reward, "prompts_per_step": 5, "steps": 1}
    run = train(method="rehearsal", rehearsal={"luck_guard": luck_guard}, **settings)

    stored = [text_of(row["prompt"]) for row in read_rows(run.path / "method/solutions.jsonl")]
    assert sorted(text[:2] for text in stored) == ([] if luck_guard else ["qq"] * 4) + ["zz"]
    assert run.metrics[0]["rehearsal/lucky_groups"] == (4 if luck_guard else 0)


def test_guesses_outlast_their_step_and_a_resume(train, monkeypatch):
    """The model often gives 7 as a wrong answer. A step later, 7 is right once in eight."""
    rows = [{"question": "q", "answer": 7}, {"question": "z", "answer": 5}]
    Script(monkeypatch, {"q": right(0) + right(1), "z": right(8) + ["so 1."] * 8})
    settings = SETTINGS | {"data": rows, "method": "rehearsal", "group_size": 8}
    train(steps=1, **settings)
    run = train(steps=2, resume=True, **settings)
    assert [step["rehearsal/lucky_groups"] for step in run.metrics] == [0, 1]


@pytest.mark.parametrize("method", ["rehearsal", "dr-grpo+rehearsal", "dars+rehearsal"])
def test_the_gradient_is_that_of_the_weighted_likelihood(train, llama, monkeypatch, method):
    """No group is mixed, so GRPO's gradient is 0, and DARS drops every group."""
    script, gradients = Script(monkeypatch, {"q": ["so 7."], "z": ["it is 7."]}), []

    def record(optimizer, lr):
        gradients.append(optimizer.policy.model.model.norm.weight.grad.clone())
        return 1.0

    monkeypatch.setattr(Optimizer, "step", record)
    train(method=method, rehearsal={"weight": 0.3, "count": 1}, **SETTINGS)

    model, examples = AutoModelForCausalLM.from_pretrained(llama), rehearsed(script.batches[1])
    assert len(examples) == 2
    for example in examples:
        ids = torch.tensor(np.append(example.prompt, example.completion.tokens))[None].long()
        labels = ids.clone()
        labels[:, : len(example.prompt)] = -100
        (0.3 * model(ids, labels=labels).loss / 2).backward()
    torch.testing.assert_close(gradients, [model.model.norm.weight.grad])


@pytest.mark.parametrize("rehearsal", [{}, {"favour_hard": True, "count": 1}])
def test_solutions_after_the_checkpoint_are_forgotten_on_a_resume(train, rehearsal):
    settings = {"method": "outrider", "steps": 4, "checkpoint_every": 2, "max_new_tokens": 30}
    settings["rehearsal"] = rehearsal
    whole, parts = train("whole", **settings), train("parts", **settings)
    assert whole.metrics[3]["rehearsal/solutions"] > whole.metrics[1]["rehearsal/solutions"] > 0
    (parts.path / "checkpoints/step-000004").rename(parts.path / "checkpoints/lost")
    assert_same_run(whole.path, train("parts", resume=True, **settings).path)


def test_a_resume_without_the_solutions_is_refused(train):
    run = train(method="rehearsal", max_new_tokens=30)
    (run.path / "method/solutions.jsonl").unlink()
    with pytest.raises(InputError, match=r"solutions\.jsonl in .* has 0"):
        train(method="rehearsal", max_new_tokens=30, steps=3, resume=True)


def test_the_recipe_retries_all_wrong_groups_alone_and_records_its_parts(train, monkeypatch):
    script = Script(monkeypatch, {"q": right(1, of=4), "z": right(0)})
    run = train(method="outrider", steps=1, **SETTINGS)
    assert {prompt: len(group) for prompt, group in script.trained().items()} == {"q": 4, "z": 8}
    method = read_toml(run.path / "config.toml")["method"]
    assert method == "rehearsal+graded-maxrl+second-chance"


@pytest.mark.parametrize(
    ("added", "estimator"),
    [("", GradedMaxRl), ("+edas", GradedMaxRl), ("+rloo", Rloo), ("+bbg", WReinforce)],
)
def test_the_recipes_estimator_yields_to_one_that_is_added(added, estimator):
    assert type(make_method(f"outrider{added}").estimator) is estimator


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (4, 4, 0.4)),
        ({"prompts_per_step": "2"}, (4, 2, 0.4)),
        ({"group_size": 6, "minibatches": 1, "rehearsal.weight": 0.5}, (6, 1, 0.5)),
        ({"method": "rehearsal+second-chance"}, (8, 1, 0.1)),
    ],
)
def test_the_recipes_settings_yield_to_the_users(given, expected):
    config = train_config(
        None, {"model": "-", "data": "-", "out": "-", "method": "outrider"} | given
    )
    assert (config.group_size, config.minibatches, config.rehearsal.weight) == expected
