import json

import pytest
from grading import REAL_FILES, needs_real_files

import outrider
from outrider import InputError
from outrider.config.grading import GradingConfig
from outrider.data.dataset import read_training

USER = {"role": "user", "content": "q"}
LISTED = "q\nA. x\nB. y\nC. z"
LAYOUTS = [
    (
        {"Body": "Two cats.", "Question": "How many?", "Answer": 2.0},
        "Two cats. How many?",
        "2",
        "math",
    ),
    ({"instruction": "Add.", "input": "1 2", "answer": 3}, "Add. 1 2", "3", "math"),
    ({"messages": [USER, {"role": "assistant", "content": "so \\boxed{4}"}]}, [USER], "4", "math"),
    ({"prompt": json.dumps([USER]), "Final Answer": "4"}, [USER], "4", "math"),
    ({"question": "q", "ground_truth": "2 + 2 = 4 eggs\nA: 4"}, "q", "4", "math"),
    ({"question": "q", "answer": "Paris"}, "q", "Paris", "text"),
    ({"question": "q", "options": ["A)x", "B)y", "C)z"], "correct": "B"}, LISTED, "B", "choice"),
    ({"question": "q", "choices": ["x", "y", "z"], "answer": 0}, LISTED, "A", "choice"),
    ({"question": "q", "choices": "['x', 'y', 'z']", "label": "3"}, LISTED, "C", "choice"),
    ({"question": "q", "A": "x", "B": "y", "C": "z", "answer": "z"}, LISTED, "C", "choice"),
    (
        {"question": LISTED, "choices": {"text": [*"xyz"], "label": [*"ABC"]}, "answerKey": "A"},
        LISTED,
        "A",
        "choice",
    ),
    (
        {"text": "q", "test_list": ["assert f(1)", "assert f(2)"]},
        "q\nIt must pass this test, and others like it:\nassert f(1)",
        None,
        "code",
    ),
    ({"question": "q", "input_output": '{"inputs": ["1"], "outputs": ["2"]}'}, "q", None, "code"),
    (
        {"question": "f(n)", "input_output": {"fn_name": "f", "inputs": [[1]], "outputs": [2]}},
        "f(n)",
        None,
        "code",
    ),
    (
        {"prompt": [USER], "reward_model": {"ground_truth": '{"inputs": ["1"], "outputs": ["2"]}'}},
        [USER],
        None,
        "code",
    ),
]


def items(rows, **settings):
    return outrider.inspect_data(rows, quiet=True, **settings).items


@pytest.mark.parametrize(("row", "prompt", "answer", "domain"), LAYOUTS)
def test_usual_layouts_need_no_flags_and_their_clean_rows_read_back(
    tmp_path, row, prompt, answer, domain
):
    clean = tmp_path / "clean.jsonl"
    for (item,) in items([row], out=clean), items(clean):
        assert (item.prompt, item.answer, item.domain) == (prompt, answer, domain)
    assert json.loads(clean.read_text()).items() >= {"prompt": prompt, "answer": answer}.items()
    with pytest.raises(InputError, match="exists already"):
        items([row], out=clean)


@pytest.mark.parametrize(
    ("row", "message", "form", "answer"),
    [
        (
            {"choices": [*"xyz"], "answer": 1},
            "index-from-0 or as index-from-1",
            "index-from-0",
            "B",
        ),
        ({"choices": ["3", "5", "0"], "answer": 0}, "text or as index-from-0", "text", "C"),
        ({"answer": [1, 2]}, "row 1: the answer is a list", "all", "1, 2"),
    ],
)
def test_two_readings_are_named_and_a_flag_chooses(row, message, form, answer):
    with pytest.raises(InputError, match=message):
        items([{"question": "q"} | row])
    assert items([{"question": "q"} | row], answer_form=form)[0].answer == answer


def test_a_template_fills_in_columns_and_leaves_latex_alone():
    rows = [{"a": 1, "meta": {"b": "x"}, "answer": 2}]
    assert items(rows, prompt_template="{a} {meta.b} \\boxed{} \\frac{c}{d}")[0].prompt == (
        "1 x \\boxed{} \\frac{c}{d}"
    )
    with pytest.raises(InputError, match="Did you mean meta"):
        items(rows, prompt_template="{a} {mtea}")


def test_answers_that_nothing_could_match_are_reported():
    answers = [
        "1",
        None,
        " ",
        "\\frac{1}{2",
        "We add the two numbers up and then we are done",
        {"a": 1},
    ]
    reading = outrider.inspect_data(
        [{"question": str(n), "answer": a} for n, a in enumerate(answers)]
    )
    assert [item.answer for item in reading.items] == ["1"]
    assert sorted(reading.left_out.values()) == [[2, 3, 6], [4], [5]]


def test_doubtful_code_tasks_are_flagged_and_not_trained_on():
    tests = {"inputs": ["1", "77"], "outputs": ["2", "78"]}
    statements = [
        "Add one. 1 gives 2",
        "This is an interactive problem.",
        "If there are several answers, print any of them.",
        "Add one. 1 gives 2 and 77 gives 78",
    ]
    rows = [{"problem": statement, "tests": tests} for statement in statements]
    assert outrider.inspect_data(rows).flagged == {
        ("data", "that are interactive"): [2],
        ("data", "with several valid outputs"): [3],
        ("data", "with no hidden test"): [4],
    }
    assert [item.number for item in read_training([rows], GradingConfig()).items] == [1]
    assert len(read_training([rows], GradingConfig(code={"keep_flagged": True})).items) == 4


def test_the_overview_shows_what_a_run_would_see(llama, capsys):
    question = "Tom has 3 red apples and buys 4 more. How many apples has he?"
    rows = [{"question": f"Solve this: {question} Be brief.\x1b[2J", "answer": 7}]
    held_out = [
        {"problem": text, "answer": 7} for text in ("Another.", question.upper().replace(".", " ."))
    ]
    outrider.inspect_data(rows, eval_data=held_out, model=llama, max_new_tokens=8)
    shown = capsys.readouterr().out
    for part in (
        "question",
        "Tokens: least",
        "<bos>u Solve this",
        "Overlap: 1 of the 2 problems of data (2)",
    ):
        assert part in shown
    assert shown.count("\\boxed{}") == 1 and "\x1b" not in shown


@needs_real_files
@pytest.mark.parametrize("file", sorted(REAL_FILES.glob("[!Rl]*")), ids=lambda file: file.name)
def test_public_files_load_and_accept_their_own_answers(file):
    if file.name == "answer_cases.jsonl":
        pytest.skip("holds responses, and no problems")
    reading = outrider.inspect_data(file, quiet=True)
    left_out = sum(map(len, reading.left_out.values()))
    assert len(reading.items) + left_out == len(reading.mappings[0].table.rows) > 10 * left_out
    if reading.items[0].domain != "code":
        rows = [{**item.columns, "response": f"\\boxed{{{item.answer}}}"} for item in reading.items]
        assert all(row["correct"] is True for row in outrider.grade(rows, quiet=True))
