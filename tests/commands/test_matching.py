"""Responses are joined to problems by id, or else by text that differs only in white space."""

import pytest

import outrider
from outrider import InputError
from outrider.config.grading import GradingConfig
from outrider.data.dataset import read_training

PROBLEMS = [
    {"id": 1, "question": "Compute (2 + 3) * 4.", "answer": "20"},
    {"id": 2, "question": "Compute 2 + (3 * 4).", "answer": "14"},
    {"id": 3, "question": "What is the value of 5!?", "answer": "120"},
    {"id": 4, "question": "What is the value of |5|?", "answer": "5"},
]
ALIKE = [
    *PROBLEMS,
    {"id": 5, "question": "Let A = 1 and a = 2. Find A.", "answer": "1"},
    {"id": 6, "question": "Let A = 1 and a = 2. Find a.", "answer": "2"},
    {"id": 7, "question": "Add the numbers 1 2", "answer": "3"},
    {"id": 8, "question": "Add the numbers 12", "answer": "12"},
]


def answering(problems, template="{}", ids=False):
    return [
        {"prompt": template.format(p["question"]), "response": f"\\boxed{{{p['answer']}}}"}
        | ({"id": p["id"]} if ids else {})
        for p in problems
    ]


def verdicts(rows, data=PROBLEMS, **settings):
    return [row["verdict"] for row in outrider.grade(rows, data=data, **settings)]


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize(
    "template",
    [
        "{}",
        " {}\n",
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "system\nBe brief.\nuser\n{} Think step by step.\nassistant\n",
        "Q: What is the value of 5!?\nA: 120\n\nQ: {}\nA:",
    ],
)
def test_problems_that_differ_in_punctuation_or_case_stay_apart(template, ids):
    assert verdicts(answering(PROBLEMS, template, ids)) == ["correct"] * 4
    (result,) = outrider.evaluate(responses=answering(ALIKE, template, ids), data=ALIKE)
    assert (result.problems, result.avg, result.caveats) == (8, 1, [])


def test_white_space_may_differ():
    assert verdicts([{"prompt": "Compute\n(2+3)*4 .", "response": "20"}]) == ["correct"]
    rows = [{"question": q, "answer": 1, "response": "1"} for q in ("a  b", "a b\n")]
    assert [(e.problems, e.samples) for e in outrider.evaluate(responses=rows)] == [(1, 2)]


@pytest.mark.parametrize(
    "template", ["{} * 4", "{}.5", "{}!", "7 - {}", "{}\nThen double it, {}.", "{}0"]
)
def test_a_longer_problem_is_not_taken_for_the_one_in_it(template):
    data = [{"question": f"1 + 2 + {n}", "answer": 3 + n} for n in (1, 2)]
    rows = [{"prompt": template.format(p["question"], p["answer"]), "response": "4"} for p in data]
    assert verdicts(rows, data) == ["unscored"] * 2


def test_an_id_decides_and_a_prompt_that_differs_is_flagged():
    rows = [{"id": each, "response": "14"} for each in (2, 2.0, "2", 9)]
    assert verdicts(rows) == ["correct"] * 3 + ["unscored"]
    reworded = [{"id": 2, "prompt": "Two plus twelve?", "response": "14"}]
    (result,) = outrider.evaluate(responses=reworded, data=PROBLEMS)
    assert result.avg == 1 and "differs from the problem with their id" in result.caveats[0]


def test_an_id_and_a_prompt_of_different_problems_are_refused():
    rows = [row | {"id": 2} for row in answering(PROBLEMS)]
    with pytest.raises(InputError, match=r"id 2 is that of data, row 2, but .* row 1\b"):
        verdicts(rows)
    assert verdicts(rows, ignore_columns=["id"]) == ["correct"] * 4


def test_one_text_with_two_answers_needs_an_id(capsys):
    data = [{"id": n, "question": "Which is next?", "answer": n} for n in (1, 2)]
    assert verdicts(answering(data, ids=True), data) == ["correct"] * 2
    assert verdicts(answering(data), data) == ["unscored"] * 2
    assert "match several problems" in capsys.readouterr().err


def test_an_id_that_problems_share_is_settled_by_the_text():
    data = [problem | {"id": 0} for problem in PROBLEMS]
    assert verdicts(answering(data, ids=True), data) == ["correct"] * 4
    assert verdicts([{"id": 0, "response": "20"}], data) == ["unscored"]


def test_the_response_to_an_unreadable_problem_goes_to_no_other(capsys):
    data = [*PROBLEMS, {"id": 5, "question": "Question: Compute (2 + 3) * 4.", "answer": None}]
    for ids in True, False:
        assert verdicts(answering(data[4:], ids=ids), data) == ["unscored"]
        assert "could not be read" in capsys.readouterr().err


def test_tasks_with_one_prompt_are_each_graded_by_their_own_tests():
    rows = [
        {"prompt": "Write f()", "test": f"assert f() == {n}", "response": f"def f(): return {n}"}
        for n in (1, 2)
    ]
    assert [(e.problems, e.avg) for e in outrider.evaluate(responses=rows)] == [(2, 1)]


def test_compare_pairs_each_problem_with_itself_in_any_order(tmp_path):
    problems = [*ALIKE, *({"question": "Which is next?", "answer": n} for n in "12")]
    rows = [p | {"response": p["answer"] if n % 2 else "0"} for n, p in enumerate(problems)]
    respaced = [row | {"question": row["question"].replace(" ", "  ")} for row in rows[::-1]]
    for name, each in ("a", rows), ("b", respaced):
        outrider.evaluate(responses=each, out=tmp_path / name)
    (result,) = outrider.compare(tmp_path / "a", tmp_path / "b").values()
    assert (result.problems, result.entered, result.left, result.caveats) == (10, [], [], [])


def test_only_white_space_makes_a_duplicate():
    copy = PROBLEMS[0] | {"question": "Compute  (2 + 3) * 4.\n"}
    dataset = read_training([[*ALIKE, copy]], GradingConfig())
    assert (len(dataset.items), list(dataset.left_out.values())) == (8, [[9]])


def test_copies_of_a_problem_that_differ_in_spacing_are_one():
    data = [{"question": text, "answer": 5} for text in ("Find 2+3.", "Find 2 + 3.")]
    assert verdicts([{"prompt": "Find 2 +3.", "response": "5"}], data) == ["correct"]


def test_reasoning_that_the_responses_own_prompt_opened_is_not_graded():
    opened = answering(PROBLEMS, "user\n{}\nassistant\n<think>\n")
    assert verdicts(opened) == ["no_answer"] * 4
    (result,) = outrider.evaluate(responses=answering(PROBLEMS) + opened, data=PROBLEMS)
    assert result.pass_at == {1: 0.5, 2: 1}
