"""The sample logs of lm-evaluation-harness are read with no flags."""

import pytest

import outrider
from outrider import InputError

DOC = {"question": "What is 3+4?", "answer": "#### 7"}


def logged(doc=DOC, resps=("#### 7",), doc_id=0, filters=("strict-match",), **fields):
    row = {"doc_id": doc_id, "doc": doc, "target": doc.get("answer"), "resps": [list(resps)]}
    rest = {"filtered_resps": ["7"], "exact_match": 1.0, **fields}
    return [row | {"filter": name} | rest for name in filters]


def test_a_log_is_evaluated_and_graded():
    assert outrider.evaluate(responses=logged())[0].pass_at == {1: 1}
    assert outrider.evaluate(responses=logged(), data=[DOC])[0].pass_at == {1: 1}
    (row,) = outrider.grade(logged())
    assert row["correct"] is True and "question" not in row


def test_each_response_counts_once_over_filters_tasks_and_runs():
    other = {"question": "What is 4+4?", "answer": "#### 8"}
    runs = [(doc, resps) for doc in (DOC, other) for resps in (["7", "1"], ["8", "2"])]
    rows = [row for run in runs for row in logged(*run, filters=("a", "b", "c"))]
    for each in rows, sorted(rows, key=lambda row: row["filter"]):
        (result,) = outrider.evaluate(responses=each)
        assert (result.problems, result.samples, result.avg) == (2, 4, 0.25)


def test_the_target_is_the_answer_and_each_document_is_a_problem():
    rows = [
        row
        for n in (0, 1)
        for row in logged({"question": "How many?", "story": n, "answer": "x"}, ["7"], n, target=7)
    ]
    assert [(e.problems, e.avg) for e in outrider.evaluate(responses=rows)] == [(2, 1)]


@pytest.mark.parametrize("arguments", [{"gen_args_0": {"arg_0": "3+4="}}, [["3+4=", {}]], None])
def test_a_document_needs_no_known_column(arguments):
    rows = logged({"sum": "3+4"}, target="7", arguments=arguments)
    assert outrider.evaluate(responses=rows)[0].avg == 1


def test_the_harness_own_scores_can_be_read():
    rows = logged(resps=["?"])
    assert outrider.evaluate(responses=rows, score_column="exact_match")[0].avg == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resps": [[["-1.5", "False"]], [["-0.2", "True"]]]}, "log-likelihoods"),
        ({"resps": [[-1.5, False]]}, "log-likelihoods"),
        ({"resps": [["7"], ["8"]]}, "several requests"),
        ({"doc": {"prompt": "Write a poem."}, "target": "0"}, "placeholder"),
    ],
)
def test_a_log_with_nothing_to_grade_says_why(change, message):
    with pytest.raises(InputError, match=message):
        outrider.evaluate(responses=[logged()[0] | change])


def test_reasoning_that_the_request_opened_is_not_graded():
    arguments = {"gen_args_0": {"arg_0": "What is 3+4?\n<think>\n"}}
    rows = logged(resps=["#### 7", "hm</think>#### 7"], arguments=arguments)
    assert outrider.grade(rows)[0]["correct"] == [False, True]
