import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from outrider.rewards.final_answer import final_answer
from outrider.rewards.math_answers import MathVerifier
from outrider.rewards.verifier import Attempt
from outrider.types import Completion, Problem

# Written for this project, and model-labelled.
CASES = list(
    map(json.loads, Path(__file__).with_name("answer_cases.jsonl").read_text().splitlines())
)


@pytest.fixture(scope="module")
def verifier():
    verifier = MathVerifier(seconds=1.0)
    yield verifier
    verifier.close()


def judge(verifier, reference, response, finished=True, opens_thinking=False):
    problem = Problem("", reference, np.empty(0), opens_thinking=opens_thinking)
    (grade,) = verifier.grade([Attempt(problem, Completion(None, None, None, finished), response)])
    assert grade.reward == grade.verdict.correct
    return grade.verdict


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_hard_cases(verifier, case):
    assert judge(verifier, case["answer"], case["response"]).correct == case["expected"]


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("9 * 8 = 72", "72"),
        ("She had 12 and found 6. So now she has 18 shells.", "18"),
        ("That leaves 14 - 9 = 5 oranges.", "5"),
        ("The total is $1,250.", "1,250"),
        ("#### 1. Set up\nWe add them.\nThe answer is 9.", "9"),
        ("Answer: \\frac{1}{2}", "\\frac{1}{2}"),
        ("So the answer is 4!", "4"),
        ("She gives 43 of her 70 shells.", None),
        ("It is 5 or 6.", None),
        ("So x = 3 + y", None),
        ("So it is 2 * x.", None),
        ("Is it 7?", None),
    ],
)
def test_answers_without_a_box(response, answer):
    assert final_answer(response) == answer


@pytest.mark.parametrize(
    ("reference", "answer", "correct"),
    [
        ("2", "2 xy", False),
        ("2", "2 sin x", False),
        ("2", "2 cc", True),
        ("18", "18 \\text{ or more}", False),
        ("x=5", "y=5", False),
        ("1500", "1.5e3", True),
        ("4:30 \\text{ p.m.}", "4:30 \\text{ a.m.}", False),
        ("4:30 \\text{ p.m.}", "04:30 PM", True),
        ("18", "17 = 18", False),
        ("18", "9 \\times 2 = 18", True),
        ("1,1,2", "1,2,2", False),
        ("1,1,2", "2,1,1", True),
        ("12", "1 2", False),
        ("3", "1 2", False),
        ("1000000", "1 000 000", True),
        ("2.75", "2¾", True),
    ],
)
def test_what_math_verify_would_misread(verifier, reference, answer, correct):
    assert judge(verifier, reference, f"\\boxed{{{answer}}}").correct == correct


def test_a_cut_off_response_counts_only_for_what_it_completed():
    assert final_answer("The answer is 12", finished=False) is None
    assert final_answer("First, 3 + 9 = 12. Then we", finished=False) is None
    assert final_answer("The answer is 12. Let me che", finished=False) == "12"
    assert final_answer("\\boxed{12} and \\boxed{3", finished=False) == "12"


def test_thinking_earns_nothing_when_the_prompt_opened_it(verifier):
    assert judge(verifier, "3", "maybe \\boxed{3}", opens_thinking=True).outcome == "no_answer"
    assert (
        judge(verifier, "3", "\\boxed{3}</think>I give up", opens_thinking=True).outcome
        == "no_answer"
    )
    assert judge(verifier, "3", "\\boxed{4}</think>\\boxed{3}", opens_thinking=True).correct


@pytest.mark.parametrize(
    ("reference", "answer", "correct"),
    [
        ("0.6666666667", "\\frac{2}{3}", True),
        ("0.6666666667", "0.67", False),
        ("0.67", "\\frac{2}{3}", False),
        ("0.000001", "0.0000012", False),
        ("\\frac{2}{3}", "0.6666666667", False),
    ],
)
def test_only_a_long_decimal_reference_is_taken_as_rounded(verifier, reference, answer, correct):
    assert judge(verifier, reference, f"\\boxed{{{answer}}}").correct == correct


def test_equal_wrong_answers_share_an_error_class(verifier):
    families = [
        ["1/3", "\\frac{2}{6}", "3^{-1}"],
        ["\\sqrt{8}", "2\\sqrt{2}", "\\frac{4}{\\sqrt{2}}"],
        ["(x+1)^2", "x^2+2x+1"],
        ["100", "10^2", "100.0", "\\sqrt{10000}"],
    ]
    found = [{judge(verifier, "3", f"\\boxed{{{a}}}").error_class for a in f} for f in families]
    assert list(map(len, found)) == [1] * 4
    assert len(set.union(*found)) == 4
    classes = [judge(verifier, "3", f"\\boxed{{{a}}}").error_class for a in ("1/2", "0.50", "0.4")]
    assert classes[0] == classes[1] != classes[2]


def test_a_power_tower_times_out_from_any_thread_and_spares_the_next_answer(verifier):
    with ThreadPoolExecutor() as threads:
        tower = threads.submit(judge, verifier, "7", "\\boxed{9^{9^{9^{9}}}}")
        assert tower.result(timeout=120).outcome == "timed_out"
    assert judge(verifier, "2\\sqrt{2}", "\\boxed{\\sqrt{8}}").correct


def test_a_worker_that_was_killed_costs_no_verdict():
    verifier = MathVerifier()
    assert judge(verifier, "2\\sqrt{2}", "\\boxed{\\sqrt{8}}").correct
    worker = verifier.pool.idle.get()
    worker.process.kill()
    verifier.pool.idle.put(worker)
    assert judge(verifier, "3\\sqrt{2}", "\\boxed{\\sqrt{18}}").correct
    verifier.close()


@pytest.mark.parametrize(
    "piece",
    ["\\boxed{", "\\boxed{1} ", "<answer>", "1,", "9", " ", "answer ", "answer: ", "#### ", "*"],
)
def test_a_degenerate_response_is_read_in_linear_time(piece):
    began = time.process_time()
    for start in "", "The answer ", "\\boxed{1}":
        final_answer(start + piece * 50_000 + "x \\boxed{")
    assert time.process_time() - began < 5  # anything quadratic takes minutes
