import pytest
from grading import graded

from outrider.rewards.choice import chosen_letter

QUESTION = {"question": "Which?", "options": ["12", "A bird", "1/2", "Paris"], "answer": "C"}


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        *(
            (text, "correct")
            for text in ("\\boxed{C}", "\\boxed{\\text{(C)}}", "c", "Answer: **C**")
        ),
        *(
            (text, "correct")
            for text in ("The answer is (C) 1/2.", "\\boxed{0.5}", "#### C", "C. 1/2")
        ),
        ("A is too big, so the answer is option C.", "correct"),
        ("\\boxed{A bird}", "B"),
        ("The answer is Paris.", "D"),
        ("\\boxed{A}\nNo, wait.\n\\boxed{B}", "B"),
        *(
            (text, "no answer")
            for text in ("\\boxed{C, D}", "The answer is C or D.", "\\boxed{A} \\boxed{C}")
        ),
        *((text, "no answer") for text in ("\\boxed{C) Paris}", "\\boxed{E}", "\\boxed{ABCD}", "")),
        ("The answer is a number.", "no answer"),
    ],
)
def test_a_choice_is_one_option_by_letter_or_text(response, verdict):
    assert graded(QUESTION, [response]) == [verdict]


def test_text_is_exact_but_for_case_spacing_and_quotes():
    right = ["\\boxed{\\text{Apollo  11}}", 'The answer is "apollo 11".', "Apollo 11"]
    wrong = ["\\boxed{11}", "\\boxed{Apollo 11 or 12}", "\\boxed{Apollo 1}"]
    verdicts = graded({"question": "Which?", "answer": "Apollo 11"}, right + wrong)
    assert verdicts == ["correct"] * 3 + ["11", "apollo 11 or 12", "apollo 1"]


def test_a_listed_answer_needs_any_or_all_as_told():
    row, responses = {"question": "Roots?", "answer": ["2", "3"]}, ["\\boxed{3}", "\\boxed{3, 2}"]
    assert [v == "correct" for v in graded(row, responses, answer_form="any")] == [True, False]
    assert [v == "correct" for v in graded(row, responses, answer_form="all")] == [False, True]


@pytest.mark.parametrize(
    ("answer", "options", "letter"),
    [
        ("7 km", ["7 cm", "7 km"], "B"),
        ("7.0 km", ["7 cm", "7 km"], "B"),
        ("7", ["7 cm", "7 km"], None),
        ("7 km", ["7 cm", "8 cm"], None),
        ("7", ["7 cm", "8 cm"], "A"),
    ],
)
def test_an_option_is_not_named_by_its_number_in_another_unit(answer, options, letter):
    assert chosen_letter(answer, options) == letter
