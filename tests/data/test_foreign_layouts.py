"""Layouts of public files that are read with no flags. The files in cases/ are model-labelled."""

import json
from pathlib import Path

import pytest
from grading import graded

import outrider
from outrider import InputError
from outrider.data import option_lists
from outrider.data.references import reference_of

CASES = Path(__file__).parent / "cases"


def read(rows, **settings):
    return outrider.inspect_data(rows, quiet=True, **settings)


def only(row, **settings):
    (item,) = read([row], **settings).items
    return item


def right(row, *answers, **settings):
    verdicts = graded(row, [f"\\boxed{{{answer}}}" for answer in answers], **settings)
    return [verdict == "correct" for verdict in verdicts]


@pytest.mark.parametrize(
    ("name", "count", "settings"),
    [
        ("inline_options.jsonl", 2, {}),
        ("list_answer.jsonl", 3, {}),
        ("list_answer.jsonl", 3, {"answer_form": "all"}),
        ("countdown_verl.jsonl", 1, {}),
        ("countdown_verl.jsonl", 1, {"answer_column": "target"}),
        ("accounting_negatives.csv", 2, {}),
    ],
)
def test_responses_get_their_expected_verdicts(name, count, settings):
    rows = outrider.grade(CASES / name, quiet=True, **settings)
    assert len(rows) == count
    assert [row["correct"] for row in rows] == [row["expected"] in (True, "true") for row in rows]


@pytest.mark.parametrize(
    ("name", "domain", "answers"),
    [
        ("options_as_one_string.jsonl", "choice", ["7", "8"]),
        ("gpqa_layout.csv", "choice", ["1 kg"]),
        ("null_answer_with_label.jsonl", "choice", ["7"]),
        ("arc_numeric_labels.jsonl", "choice", ["tin"] * 5),
        ("inline_options.jsonl", "choice", ["tin", "-4"]),
        ("from_value_chat.jsonl", "math", ["7"]),
        ("countdown_verl.jsonl", "countdown", ["14"]),
        ("long_word_answers.jsonl", "text", ["ant bee", "acorn barrel"]),
    ],
)
def test_every_row_is_read_and_reads_back(tmp_path, name, domain, answers):
    items = read(CASES / name, out=tmp_path / "clean.jsonl").items
    for item, answer in zip(items, answers, strict=True):
        assert item.domain == domain
        if domain == "choice":
            assert item.checks["ABCD".index(item.answer)] == answer
            assert all(option in item.text for option in item.checks)
        else:
            assert item.answer[: len(answer)] == answer
    again = read(tmp_path / "clean.jsonl").items
    assert [(*i[:2], *i[3:5]) for i in again] == [(*i[:2], *i[3:5]) for i in items]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a ) 38 , b ) 27.5 , c ) none", ("38", "27.5", "none")),
        ("(A) f(B) (B) g(A)", ("f(B)", "g(A)")),
        ("A. vitamin A. B. vitamin B. C. iron", ("vitamin A.", "vitamin B.", "iron")),
        ("A: x\nB: y", ("x", "y")),
        ("A．甲 B．乙", ("甲", "乙")),
        ("1. 2.5 2. 3.5", ("2.5", "3.5")),
        ("A. x B. y C z D. w", ()),
        ("A. x B. y B. z C. w", ()),
        ("red, green, blue", ()),
        ("A. x " + "".join(f"{c}. y {c}. z " for c in "BCDEFGHIJKLMNOPQRSTUVWXY") + "Z.", ()),
    ],
)
def test_a_string_is_split_only_where_there_is_one_way(text, options):
    assert option_lists.in_string(text)[1] == options


@pytest.mark.parametrize(
    "row",
    [
        {"options": "1) 2 2) 1", "answer": 2},
        {"choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": "1", "text": "2"}, {"label": "2", "text": "1"}], "answer": "2"},
        {"options": {"1": "2", "2": "1"}, "answer": "2"},
        {"options": ["1. 2", "2. 1"], "answer": "2"},
        {"options": "A) 2\nB) 1", "answer": "B) 1"},
        {"option1": "2", "option2": "1", "answer": "2"},
    ],
)
def test_a_rows_own_labels_name_its_options(row):
    assert only({"question": "q"} | row)[:2] == ("q\nA. 2\nB. 1", "B")


def test_correct_and_incorrect_columns_are_shuffled_by_their_seed():
    rows = [
        {"question": f"q{n}", "correct_answer": "x", "incorrect_answers": ["y", "z", "w"]}
        for n in range(40)
    ]
    letters = [item.answer for item in read(rows).items]
    assert set(letters) == set("ABCD")
    assert [item.answer for item in read(rows[::-1]).items] == letters[::-1]
    assert [item.answer for item in read(rows, shuffle_seed=1).items] != letters
    assert only(rows[0] | {"question": "q\nA. w\nB. z\nC. x\nD. y"}).answer == "C"


def test_a_file_may_mix_open_questions_with_options_in_the_question(tmp_path):
    rows = [
        {"question": "Least? A. 3 B. 2", "answer": "2", "choice_answer": "B"},
        {"question": "Find (a) the sum and (b) the product.", "answer": "5, 6"},
        {"question": "Most? A. 3 B. 2", "answer": "2", "choice_answer": "A"},
    ]
    reading = read(rows, out=tmp_path / "clean.jsonl")
    for items in reading.items, read(tmp_path / "clean.jsonl").items:
        assert [(i.answer, i.domain) for i in items] == [("B", "choice"), ("5, 6", "math")]
    assert list(reading.left_out.values()) == [[3]]


def test_a_listed_column_reaches_the_prompt_or_the_row_is_refused():
    row = {"question": "q", "options": "red or green", "answer": "red"}
    with pytest.raises(InputError, match="cannot be split into options"):
        read([row])
    assert only(row, ignore_columns=["options"]).prompt == "q"
    assert "options" not in read([row | {"options": None}]).mappings[0].describe()
    assert only({"context": ["a", "b"], "question": "q", "answer": 1}).prompt == "a\nb q"
    chat = [{"role": "user", "content": "q"}]
    assert only({"passage": "a", "prompt": chat, "answer": 1}).text == "a q"
    with pytest.raises(InputError, match="whose context is not text"):
        read([{"context": {"a": 1}, "question": "q", "answer": 1}])


def test_answers_are_found_under_other_names():
    for name in "ref_answer", "Reference Answer", "gt_answer", "golden_answers":
        assert only({"question": "q", name: "7", "answer": None}).answer == "7"
    rows = [{"question": "p", "answer": 1, "label": None}, {"question": "q", "label": 2}]
    assert [item.answer for item in read(rows).items] == ["1", "2"]
    rows[0]["label"] = 5
    assert [item.answer for item in read(rows).items] == ["1"]
    turns = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "So \\boxed{4}."}]
    assert only({"conversations": turns})[:2] == ([{"role": "user", "content": "q"}], "4")


def test_lists_keep_their_order_and_repeats():
    row = {"question": "q", "answer": [3, 1, 1]}
    for typed, settings in ({"Answer_type": "list of integer"}, {}), ({}, {"answer_form": "all"}):
        verdicts = right(row | typed, "[3, 1, 1]", "3, 1, 1", "1, 1, 3", "3, 1", **settings)
        assert verdicts == [True, True, False, False]
    pair = {"question": "q", "answer": "[1, 2]", "answer_type": "list"}
    assert right(pair, "(1, 2)", "1, 2", "2, 1", "1 or 2", "(1, 2]") == [True, True] + [False] * 3
    assert only({"question": "q", "answer": [1, 2]}, answer_form="ordered").answer == "[1, 2]"
    with pytest.raises(InputError, match="the answer is a list"):
        only({"question": "q", "answer": [2, 2]})
    assert only({"question": "q", "answer": ["Paris", "Paris"]}).answer == "Paris"


@pytest.mark.parametrize("answers", [["] )", "> ]"], ["-", "+"], ["ab", "ba"]])
def test_symbols_and_letters_are_text(answers):
    items = read([{"input": str(n), "target": a} for n, a in enumerate(answers)]).items
    assert [(item.answer, item.domain) for item in items] == [(a, "text") for a in answers]


def test_braces_as_symbols_may_be_escaped_in_a_box():
    assert right({"input": "q", "target": "} )"}, "\\} )", ") \\}") == [True, False]


def test_one_prompt_with_answers_in_different_units_is_no_repeat():
    with pytest.raises(InputError, match="one prompt and different answers"):
        read([{"question": "q", "answer": answer} for answer in ("7 kg", "7 mg")])


def test_accounting_signs_are_read_or_reported(tmp_path):
    sheet = tmp_path / "a.csv"
    sheet.write_text('question,answer\na,"($1,200.50)"\nb,(5%)\nc,"(1,200)"\n(1) or (2)?,(2)\n')
    assert [item.answer for item in read(sheet).items] == ["-1,200.50", "-5%", "(2)"]
    with pytest.raises(InputError, match="a number in brackets"):
        only({"question": "q", "answer": "(7)"})


@pytest.mark.parametrize(
    ("solution", "reference"),
    [
        ("x is \\boxed{2}, and then y is \\boxed{3}.", "2, 3"),
        ("\\boxed{2}, \\boxed{3}, \\boxed{2}", "2, 3, 2"),
        ("We get \\boxed{0.5}. So it is \\boxed{1/2}.", "1/2"),
        ("\\boxed{7 kg} \\boxed{7 mg}", "7 kg, 7 mg"),
        ("<think>\\boxed{1}</think> \\boxed{2}", "2"),
    ],
)
def test_a_reference_keeps_all_of_its_boxes(solution, reference):
    assert reference_of(solution) == reference


def test_countdown_takes_an_expression_of_each_number_once():
    row = {"nums": [2, 3, 4], "target": 14}
    assert "[2, 3, 4]" in only(row).prompt
    good = ["(3 + 4) * 2", "2+3*4 = 14", "2 \\times (4+3)"]
    bad = ["14", "2+3+4", "2*(3+4)*1", "2+3*4 = 15", "2+3+4 = 14", "2**4-3", "4*3+2 or 2", "2(3+4)"]
    assert right(row, *good, *bad) == [True] * len(good) + [False] * len(bad)
    assert graded({"nums": [3, 3, 8, 8], "target": 24}, ["<answer>8/(3-8/3)</answer>"]) == [
        "correct"
    ]
    assert only({"question": "Add 2 and 3.", "nums": [2, 3], "target": 5}).domain == "math"


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_a_record_as_the_answer_shows_a_reward_that_runs(tmp_path, stored):
    truth = stored({"solution_text_format": "(1) Ann is a knight", "statements": "()"})
    row = {"prompt": [{"role": "user", "content": "Who?"}], "reward_model": {"ground_truth": truth}}
    with pytest.raises(InputError, match="needs a verifier that Outrider lacks") as refusal:
        read([row])
    code = str(refusal.value).partition("\n\n")[2]
    assert len(code.splitlines()) == 3
    (tmp_path / "reward.py").write_text(code)
    rows = [row | {"response": f"<answer> (1) Ann is a {x} </answer>"} for x in ("knight", "knave")]
    results = outrider.grade(rows, reward=f"{tmp_path}/reward.py:reward", quiet=True)
    assert [each["reward"] for each in results] == [1, 0]
