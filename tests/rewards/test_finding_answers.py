"""Finding the answer: reasoning, remarks, walks through the options, and hedges."""

import json
import time
from pathlib import Path

import pytest
from grading import fenced, graded

from outrider.rewards.final_answer import final_answer, stated_answer
from outrider.rewards.reasoning import COMMON, after_thinking

LINES = Path(__file__).with_name("extraction_cases.jsonl").read_text().splitlines()
METALS = {"question": "Which?", "options": ["iron", "tin", "lead", "zinc"], "answer": "B"}
CHANNELS = "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>%s"
FORMS = [
    "<think>%s</think>%s",
    "%s</think>%s",
    "<thought>%s</thought>\n%s",
    "<reasoning>%s</reasoning>\n%s",
    "[THINK]%s[/THINK]%s",
    "◁think▷%s◁/think▷%s",
    "<seed:think>%s</seed:think>%s",
    CHANNELS + "<|return|>",
    "analysisWe try %sassistantfinal%s",
    "<|channel>thought\n%s<channel|>%s",
    "<|START_THINKING|>%s<|END_THINKING|><|START_RESPONSE|>%s<|END_RESPONSE|>",
    "<|begin_of_thought|>%s<|end_of_thought|>\n<|begin_of_solution|>%s<|end_of_solution|>",
    "Here is my thought process: %s Here is my response: %s",
    "%s\n[BEGIN FINAL RESPONSE]\n%s\n[END FINAL RESPONSE]",
]


@pytest.mark.parametrize("case", list(map(json.loads, LINES)), ids=lambda case: case["kind"])
def test_model_labelled_cases(case):
    assert (graded(case, [case["response"]]) == ["correct"]) == case["expected"]


@pytest.mark.parametrize(
    ("row", "right", "bare"),
    [
        ({"answer": "7"}, "\\boxed{7}", "7"),
        (METALS, "\\boxed{B}", "B"),
        ({"answer": "Paris"}, "\\boxed{Paris}", "Paris"),
        (
            {"question": "Write f.", "tests": "assert f() == 1"},
            fenced("def f():\n    return 1"),
            fenced("def f():\n    return 1"),
        ),
    ],
    ids=["math", "choice", "text", "code"],
)
def test_every_verifier_reads_the_reply_alone(row, right, bare):
    assert "correct" not in graded(row, [form % (right, "I give up") for form in FORMS])
    assert set(graded(row, [form % ("\\boxed{A}", bare) for form in FORMS])) == {"correct"}
    assert "correct" not in graded(row, [opener + right for opener, _ in COMMON])


def test_only_its_own_marker_closes_a_block():
    assert after_thinking("<think>a [/THINK] \\boxed{7}") == ""
    assert after_thinking("<thought>a</thought>7", True, (("<think>", "</think>"),)) == ""
    assert after_thinking("<a>1</a>2", markers=(("<a>", "</a>"),)) == "2"
    assert after_thinking("Here is my thought process: 7") == "Here is my thought process: 7"


@pytest.mark.parametrize(
    ("prompt", "verdict"),
    [
        ([{"role": "user", "content": "q"}, {"role": "assistant", "content": "[THINK]So"}], False),
        ("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\nOkay,", False),
        ([{"role": "user", "content": "User: q\nAssistant: Let me solve it.\n<think>"}], False),
        ("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n", True),
        ("Reason after a <think> tag. What is 3+4?", True),
    ],
)
def test_a_prompt_may_open_the_reasoning(prompt, verdict):
    assert (graded({"prompt": prompt, "answer": "7"}, ["\\boxed{7}"]) == ["correct"]) == verdict


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("The answer is 58. This answer is consistent with the table.", "58"),
        ("The answer is an integer. So the answer is 58.", "58"),
        ("The answer is a multiple of 2.\nFinal answer: 58", "58"),
        ("The answer is 57. No, I missed one.\nFinal answer: 58", "58"),
        ("If the answer is 5, it fails. The answer is 58.", "58"),
        ("So the answer is 5? No. The answer is 58.", "58"),
        ("Answer: The answer is 58.", "58"),
        ("A: Tom has 50 pens. He buys 8. The answer is 58.", "58"),
        ("Answer: Tom has 50 pens. He buys 8. So he has 58.", "58"),
        ("The answer is reasonable. So she has 58 shells.", "58"),
        ("The answer is 58. Alternatively, 50 + 8 gives the same.", "58"),
        ("The answer is 58. Maybe I should check.", "58"),
        ("\\boxed{1/2}, or 0.5", "1/2"),
        ("Job B: 50 + 8\nA: 58", "58"),
        ("The answer is 7 mL.", "7 mL"),
        ("So the jug holds **7** liters in all.", "7 liters"),
        ("So it was 40°F at noon.", "40°F"),
        ("The answer is a 12% decrease.", "12% decrease"),
        ("So she has 58 in total.", "58"),
        ("The answer is consistent.", "consistent"),
        ("The answer is x = 2, y = 5.", "x = 2, y = 5"),
        ("The answer is 58. That answer is wrong.", None),
        ("The answer is 58. No, the answer is undefined.", None),
        ("Final answer: 57\nFinal answer: 58", None),
        ("The answer is 58. Or maybe 59.", None),
        ("The answer is 58, but it could also be 59.", None),
        ("\\boxed{58}, or maybe \\boxed{59}", None),
        ("$\\boxed{58}$, or perhaps 59", None),
        ("It is 57, or maybe \\boxed{58}", None),
        ("It is either 57 or $\\boxed{58}$", None),
        ("<answer>57</answer> or <answer>58</answer>", None),
        ("A: 58\nB: 59\nSo the second one", None),
        ("So it is less than 58.", None),
        ("So it is 58 trillion.", None),
        ("So x > 58.", None),
    ],
)
def test_math_answers_in_words(response, answer):
    assert final_answer(response) == answer


@pytest.mark.parametrize("tail", [", or 59", ", maybe 59", "; 59", ", and 59", " (or 59)"])
def test_a_second_value_is_never_dropped(tail):
    assert final_answer(f"The answer is 58{tail}.") != "58"


@pytest.mark.parametrize(
    "response",
    [
        "The answer is B. This answer is consistent with the table.",
        "The answer is clear. The answer is B.",
        "The answer is tin.\nAnswer: (B)",
        "The best choice is **B**, because C is too heavy.",
        "A. iron: no\nB. tin: yes\nC. lead: no\nAnswer: B",
        "Answer:\nA. iron rusts\nB. tin does not\nSo the answer is B.",
        "Answer: B\nA: iron rusts\nB: tin does not",
        "\\boxed{B}. Maybe I should explain.",
        "故选B。",
    ],
)
def test_a_clear_choice_counts(response):
    assert graded(METALS, [response]) == ["correct"]


@pytest.mark.parametrize(
    "response",
    [
        "Answer:\nA. iron\nB. tin\nC. lead",
        "Answer: A) iron B) tin C) lead",
        "A. iron B. tin C. lead",
        "A: iron, B: tin",
        "B is wrong",
        "B, maybe C",
        "B or lead",
        "The answer is B; C",
        "The answer is B, and C.",
        "The answer is B. Or C.",
        "The answer is B, but C is also possible.",
        "The answer is B, though it might be C.",
        "The answer is tin, or maybe lead.",
        "The answer is B or the answer is C.",
        "\\boxed{B} or C",
        "\\boxed{C}, or possibly \\boxed{B}",
        "\\boxed{C}/\\boxed{B}",
    ],
)
def test_a_walk_or_a_hedge_is_no_choice(response):
    assert graded(METALS, [response]) == ["no answer"]


def test_a_unit_in_a_sentence_is_compared():
    verdicts = graded({"answer": "14 \\text{ cm}"}, ["The answer is 14 cm.", "So it is 14 km."])
    assert [verdict == "correct" for verdict in verdicts] == [True, False]


def test_text_answers_in_words():
    assert stated_answer("Answer: Let's think. It is on the Seine. The answer is Paris.") == "Paris"
    assert stated_answer("The answer is valid.") == "valid"
    assert stated_answer("The answer is Paris, or maybe Rome.") != "Paris"
    assert stated_answer("The answer is Rome. The answer is Paris.") is None


@pytest.mark.parametrize(
    "piece",
    [
        *("A:\n", "Answer:\nA. ", "answer is 1. ", "or maybe ", "[THINK]", "</think>", "\n", "- "),
        *("the ", "\\boxed{1} or ", "<answer>1</answer>", ", x = 1", "\\text{ ", "ly", "C, "),
    ],
)
def test_reading_takes_linear_time(piece):
    began = time.process_time()
    for start in "", "The answer is ", "Answer:\n", "\\boxed{1}":
        final_answer(start + piece * 20_000 + "x answer: ")
    assert time.process_time() - began < 5
