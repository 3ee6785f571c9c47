import random
from itertools import islice, permutations, product
from pathlib import Path

import pytest

import outrider
from outrider.lab import countdown, pretrain, sums
from outrider.lab.splits import SIZES
from outrider.rewards.countdown import verify_steps
from outrider.rewards.final_answer import final_answer

EXAMPLES = Path(__file__).parents[2] / "examples"


def numbers_in(text):
    return [int(word) for word in text.split() if word.lstrip("-").isdigit()]


def lessons(lab, count=3000):
    return list(islice(lab.lessons(random.Random(0)), count))


@pytest.mark.parametrize("lab", [countdown, sums])
def test_held_out_problems_are_in_no_other_split_and_no_lesson(lab):
    def key(question):
        numbers = numbers_in(question)
        return (numbers[0], *sorted(numbers[1:])) if lab is countdown else tuple(sorted(numbers))

    splits = {split: {key(row["question"]) for row in lab.problems(split)} for split in SIZES}
    assert {split: len(keys) for split, keys in splits.items()} == SIZES
    assert len(set.union(*splits.values())) == sum(SIZES.values())
    texts = [text for lesson in lessons(lab) for text in lesson]
    taught = {key(text) for text in texts if text.startswith(("make", "sum"))}
    assert taught & splits["train"]
    assert not taught & (splits["validation"] | splits["test"])
    assert {word for text in texts for word in text.split()} <= set(lab.WORDS)


def test_countdown_lessons_are_right_and_its_problems_can_be_solved():
    for question, solution in lessons(countdown, 500):
        target, *numbers = numbers_in(question)
        assert verify_steps(numbers, target, solution).correct
    shapes = ["(({}{}{}){}{}){}{}", "({}{}{}){}({}{}{})", "{}{}({}{}({}{}{}))"]
    shapes += ["({}{}({}{}{})){}{}", "{}{}(({}{}{}){}{})"]

    def values(numbers):
        for (a, b, c, d), (x, y, z), shape in product(
            permutations(numbers), product("+-*/", repeat=3), shapes
        ):
            try:
                yield round(eval(shape.format(a, x, b, y, c, z, d)), 9)
            except ZeroDivisionError:
                continue

    assert all(row["answer"] in values(row["numbers"]) for row in countdown.problems("test")[:12])


@pytest.mark.parametrize(
    ("response", "error_class"),
    [
        ("7 * 3 = 21 9 - 2 = 7 21 + 7 = 28", None),
        ("7 * 3 = 21 21 + 7 = 28 28 * 1 = 28", "unavailable number"),
        ("2 + 2 = 4 9 - 3 = 6 7 * 4 = 28", "unavailable number"),
        ("7 * 3 = 20 9 - 2 = 8 20 + 8 = 28", "false 7 * 3"),
        ("9 / 2 = 4 7 * 4 = 28 28 - 3 = 28", "false 9 / 2"),
        ("7 * 3 = 21 9 - 2 = 7 21 - 7 = 14", "made 14"),
        ("28", "no answer"),
    ],
)
def test_countdown_wants_the_target_by_the_rules(response, error_class):
    verdict = verify_steps([2, 3, 7, 9], 28, response)
    assert (verdict.correct, verdict.error_class) == (error_class is None, error_class)


def test_each_route_has_problems_that_only_it_solves():
    rows = sums.problems("validation")
    for row, route in product(rows, sums.ROUTES):
        assert (
            row["answer"] == sums.true_answer(row["question"]) == sum(numbers_in(row["question"]))
        )
        solution, _ = sums.work(row["numbers"], route)
        assert (final_answer(solution) == str(row["answer"])) == (route == row["route"])
    assert {row["route"] for row in rows} == set(sums.ROUTES)
    assert sums.true_answer("sum 1 2 3") is sums.true_answer("sum 1 2 3 use") is None


def test_lessons_teach_following_a_route_and_posing_a_problem():
    guided = [(prompt, reply) for prompt, reply in lessons(sums) if " use " in prompt]
    guided = [(prompt, reply) for prompt, reply in guided if prompt.split()[-1] in sums.ROUTES]
    posed = [(prompt, reply) for prompt, reply in lessons(sums) if prompt.startswith("pose")]
    obeyed = sum(reply.split()[0] == prompt.split()[-1] for prompt, reply in guided)
    assert obeyed / len(guided) == pytest.approx(0.7 + 0.3 / 3, abs=0.07)  # or by habit
    assert posed and all(
        sums.true_answer(reply) == numbers_in(prompt)[-1] for prompt, reply in posed
    )


@pytest.mark.parametrize("name", pretrain.LABS)
def test_a_lab_model_is_trained_once_and_runs_like_any_other(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(pretrain.STEPS, name, 60)
    monkeypatch.setattr(pretrain, "BATCH", 16)
    small = {"steps": 1, "prompts_per_step": 4, "eval_limit": 8, "eval_samples": 4}
    for out in "ab":
        run = outrider.train(EXAMPLES / f"lab-{name}.toml", out=tmp_path / out, **small)
    assert capsys.readouterr().err.count("Pre-training") == 1
    assert run.evaluations[0].no_answer < 0.9  # an untrained model never keeps the format
