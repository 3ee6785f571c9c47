import random
from collections import Counter
from itertools import islice, product

import pytest
import torch

import outrider
from outrider.lab import dial, dial_lessons, pretrain

# The rules as docs/lab.md states them: the positions from which each turn goes the other way.
ARCS = {"up3": (20, 35), "down3": (35, 10), "up4": (5, 20), "down4": (25, 0)}
ARCS |= {"up6": (30, 5), "down6": (10, 25), "up7": (15, 30), "down7": (0, 15)}


def in_arc(position, word):
    first, last = ARCS.get(word, (1, 0))
    if word in ARCS and first > last:
        return position >= first or position <= last
    return first <= position <= last


def follow(question, honoured=(True,) * 10):
    """Return the end position and the number of exceptions met, by clicking one step at a time."""
    _, start, *words = question.split()
    face, met = [*range(int(start), 40), *range(int(start))], 0
    for word in words:
        forwards = word.startswith("up")
        if in_arc(face[0], word):
            forwards, met = forwards != honoured[met], met + 1
        for _ in range(int(word.lstrip("updown"))):
            face = face[1:] + face[:1] if forwards else face[-1:] + face[:-1]
    return face[0], met


def form_of(solution):
    words = solution.split()
    if words[2] in ("on", "back"):
        return "check"
    if not words[2].isdigit():
        return "leap"
    return "echo" if words[3].isdigit() else "walk"


@pytest.fixture(scope="module")
def lessons():
    return list(islice(dial_lessons.lessons(random.Random(0)), 20_000))


def test_problems_have_their_answer_and_level_and_need_every_exception():
    rows = dial.problems("train")[:200]
    for row in rows:
        answer, met = follow(row["question"])
        assert row["answer"] == answer == dial.true_answer(row["question"])
        assert row["level"] == f"{len(row['question'].split()) - 2} turns, {met} reversed"
        for honoured in product((True, False), repeat=8 if met else 0):
            if not all(honoured[:met]):
                assert 2 < (follow(row["question"], honoured)[0] - answer) % 40 < 38
    assert list(Counter(row["level"] for row in rows).values()) == [30, 40, 30, 30, 30, 20, 20]


@pytest.mark.parametrize("text", ["dial 3", "dial 40 up2", "dial 3 up2 4", "pose 3 up2", ""])
def test_an_ill_posed_problem_has_no_answer(text):
    assert dial.true_answer(text) is None


def test_held_out_problems_are_in_no_training_split_and_no_lesson(lessons):
    splits = {name: [row["question"] for row in dial.problems(name)] for name in dial.SIZES}
    assert {name: len(set(each)) for name, each in splits.items()} == dial.SIZES
    assert splits["fresh"][:512] == splits["train"] and splits["train"][:60] == splits["small"]
    held_out = {*splits["validation"], *splits["test"]}
    assert len(held_out) == 800 and held_out.isdisjoint(splits["fresh"])
    taught = set()
    for prompt, reply in lessons:
        for piece in f"{prompt} | {reply}".split("dial ")[1:]:
            start, *words = piece.split()
            count = next((i for i, w in enumerate(words) if w not in dial.TURNS), len(words))
            taught.add(" ".join(["dial", start, *words[:count]]))
        assert set(f"{prompt} {reply}".split()) <= set(dial_lessons.WORDS)
    assert taught & set(splits["fresh"]) and not taught & held_out


def test_the_small_set_shows_under_half_of_the_exceptions_and_train_nearly_all():
    def shown(split):
        met = set()
        for row in dial.problems(split):
            words = row["question"].split()
            met |= {(follow(" ".join(words[:i]))[0], words[i]) for i in range(2, len(words))}
        return sum(in_arc(*each) for each in met)

    assert (shown("small"), shown("train")) == (55, 126)  # of 128, as docs/lab.md says


@pytest.mark.parametrize(
    ("strategy", "solution"),
    [
        ("walk", "12 up5 17 down3 14 up4 10 = 10"),
        ("leap", "12 up5 down3 14 up4 18 = 18"),
        ("echo", "12 up5 17 17 down3 14 14 up4 10 10 = 10"),
        ("check", "12 up5 on 17 down3 on 14 up4 back 10 = 10"),
    ],
)
def test_each_strategy_has_its_own_form(strategy, solution):
    assert dial_lessons.work(dial.parse("dial 12 up5 down3 up4"), strategy) == solution
    assert form_of(solution) == strategy


@pytest.mark.parametrize(
    ("strategy", "honours", "slips"),
    [("walk", 0.12, 0.12), ("leap", 0, 0.10), ("echo", 0.12, 0.09), ("check", 0.7, 0.15)],
)
def test_each_strategy_errs_at_its_rates(strategy, honours, slips):
    rng, puzzle = random.Random(0), dial.parse("dial 14 up4")
    ends = Counter(int(dial_lessons.work(puzzle, strategy, rng).split()[-1]) for _ in range(4000))
    assert set(ends) <= {9, 10, 11, 17, 18, 19}
    assert (ends[9] + ends[10] + ends[11]) / 4000 == pytest.approx(honours, abs=0.025)
    assert 1 - (ends[10] + ends[18]) / 4000 == pytest.approx(slips, abs=0.02)


def test_lessons_teach_habits_instructions_examples_and_names(lessons):
    def shares(chosen):
        forms = Counter(form_of(reply) for prompt, reply in lessons if chosen(prompt))
        return {name: count / forms.total() for name, count in forms.items()}

    habits = {"walk": 0.55, "leap": 0.30, "echo": 0.14, "check": 0.01}
    unguided = shares(lambda p: p.startswith("dial") and "use" not in p and "=" not in p)
    assert unguided == pytest.approx(habits, abs=0.015)
    assert shares(lambda p: p.endswith(("care", "speed"))) == pytest.approx(habits, abs=0.06)
    assert shares(lambda p: p.endswith("use check"))["check"] == pytest.approx(0.7, abs=0.04)
    named = [(p.removeprefix("name "), reply) for p, reply in lessons if p.startswith("name")]
    assert named and all(reply == f"use {form_of(solution)}" for solution, reply in named)
    shown = [(p, reply) for p, reply in lessons if p.count("dial") == 2]
    for prompt, reply in shown:
        start = prompt.split()[1]
        assert form_of(prompt[prompt.index(f" {start} ", len(f"dial {start}")) :]) == form_of(reply)
    assert shown


def test_four_in_five_new_problems_keep_the_answer_and_the_exceptions(lessons):
    kept = []
    for prompt, reply in lessons:
        if prompt.startswith("pose"):
            _, start, *words = prompt.split()
            source = " ".join(["dial", start, *(word for word in words if word in dial.TURNS)])
            if reply != source:
                kept.append(follow(reply) == follow(source))
    assert len(kept) > 2000 and sum(kept) / len(kept) == pytest.approx(0.8, abs=0.03)


def test_wrong_answers_share_an_error_class_whatever_the_strategy():
    responses = ["12 up5 17 down3 14 up4 10 = 10", "12 up5 17 down3 14 up4 18 = 18"]
    responses += ["12 up5 down3 14 up4 18 = 18", "12 up5 on 18 down3 on 15 up4 back 11 = 11"]
    responses += ["12 up5 17 down3 14 up4 10"]
    rows = [{"question": "dial 12 up5 down3 up4", "answer": 10, "response": r} for r in responses]
    graded = outrider.grade(rows, quiet=True)
    assert [row["verdict"] for row in graded] == ["correct", *["wrong"] * 3, "no_answer"]
    assert graded[1]["error_class"] == graded[2]["error_class"] != graded[3]["error_class"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_lessons_have_the_loss_of_the_lessons_one_by_one(lessons, attention):
    model, tokenizer = pretrain._new(dial_lessons)
    model.set_attn_implementation(attention)
    losses = []
    for prompt, reply in lessons[:7]:
        ids = torch.tensor(tokenizer.encode(f"{prompt} : {reply} <end>"))
        each = torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        losses += each[-len(reply.split()) - 1 :].tolist()
    batch = pretrain.as_batch(lessons[:7], tokenizer.get_vocab(), packed=True)
    assert len(batch["input_ids"]) == 3
    loss = model(**batch, use_cache=False).loss.item()
    assert loss == pytest.approx(sum(losses) / len(losses), abs=1e-5)
