import random
from fractions import Fraction

import pytest
from grading import graded

from outrider.rewards.fences import fenced_blocks
from outrider.rewards.final_answer import final_answer

PIECES = [
    "\\boxed{", "\\boxed{7}", "}", "{", "<think>", "</think>", "<answer>", "</answer>", "#### ",
    "\n", "The answer is ", "12", "3/4", ". ", " or ", "=", "\\", "$", "é", "```", "x",
]  # fmt: skip


def noise(rng, without=()):
    return "".join(rng.choices([p for p in PIECES if p not in without], k=rng.randint(0, 14)))


def expression(rng, depth=3):
    if not depth or rng.random() < 0.3:
        return str(rng.randint(0, 99))
    form = rng.choice(["\\frac{%s}{%s}", "\\{%s, %s\\}", "%s^{%s}", "(%s + %s)"])
    return form % (expression(rng, depth - 1), expression(rng, depth - 1))


def test_any_text_can_be_read():
    rng = random.Random(0)
    for text in (noise(rng) for _ in range(3000)):
        answer = final_answer(text, rng.random() < 0.5)
        assert answer is None or answer.strip() == answer != ""
        assert all(block.text in text for block in fenced_blocks(text))


def test_the_last_box_is_the_answer_whatever_surrounds_it():
    rng = random.Random(1)
    for _ in range(2000):
        answer = expression(rng)
        before = noise(rng, ["<think>"])
        after = noise(rng, ["\\boxed{", "\\boxed{7}", "</think>"])
        assert final_answer(f"{before} Thus \\boxed{{{answer}}}{after}") == answer


def test_thinking_never_changes_the_answer():
    rng = random.Random(2)
    for _ in range(2000):
        thought, reply = noise(rng, ["</think>"]), noise(rng)
        assert final_answer(f"<think>{thought}</think>{reply}") == final_answer(reply)
        assert final_answer(thought, opens_thinking=True) is None


def test_a_fraction_is_right_in_every_notation_and_its_neighbours_in_none():
    def forms(x):
        n, d = x.numerator, x.denominator
        written = [f"{n}/{d}", f"\\dfrac{{{3 * n}}}{{{3 * d}}}", f"{float(x):.6f}", f"x = {n}/{d}"]
        return [f"\\boxed{{{each}}}" for each in written]

    rng = random.Random(3)
    for _ in range(40):
        x = Fraction(rng.randint(-(10**6), 10**6), rng.choice([1, 2, 8, 25]))
        verdicts = graded({"answer": str(x)}, forms(x) + forms(x + Fraction(1, 10**6)))
        assert [verdict == "correct" for verdict in verdicts] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        ("So. " * 400_000 + "\\boxed{1}", "correct"),
        ("So. " * 600_000 + "\\boxed{1}", "too long"),
        ("\\boxed{" + "1+" * 600 + "1}", "too long"),
        ("\\boxed{" + "(" * 6 + "1" + ")" * 6 + "}", "correct"),
        ("\\boxed{" + "(" * 30 + "1" + ")" * 30 + "}", "too deeply nested"),
    ],
    ids=range(5),
)
def test_limits_on_size_and_nesting(response, verdict):
    assert graded({"answer": 1}, [response]) == [verdict]
