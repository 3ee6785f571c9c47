"""DataFrames, chats with tool calls or content in parts, and references with several boxes."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
from grading import REAL_FILES, graded, needs_real_files

import outrider
from outrider import InputError
from outrider.config.grading import PromptConfig
from outrider.data.prompts import PromptBuilder
from outrider.data.references import reference_of

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CHAT = [
    {"role": "user", "content": "1 + 1"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "name": "add", "content": "2"},
]
SHOWS_CALLS = (
    "{% for m in messages %}{{ m.role }} {% if 'tool_calls' in m %}"
    "{{ m.tool_calls[0].function.name }}{% else %}{{ m.content }}{% endif %}.{% endfor %}"
)


def read(rows, **settings):
    return outrider.inspect_data(rows, quiet=True, **settings)


def test_a_frame_gives_the_rows_of_its_parquet_file(tmp_path):
    rows = [
        {"id": "x", "prompt": CHAT[:1], "answer": 2, "tags": [1, 2], "note": None},
        {
            "id": "y",
            "prompt": [{"role": "user", "content": "b"}],
            "answer": 3,
            "tags": [],
            "note": "n",
        },
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    frame = pd.read_parquet(tmp_path / "rows.parquet").set_index("id")
    assert isinstance(frame["prompt"].iloc[0], np.ndarray)
    columns = [item.columns for item in read(frame).items]
    assert json.loads(json.dumps(columns, allow_nan=False)) == rows
    with pytest.raises(InputError, match="several columns named answer"):
        read(pd.concat([frame, frame[["answer"]]], axis=1))


def test_a_run_on_a_frame_resumes_without_it(train):
    frame = pd.DataFrame({"question": ["a", "b", "c"], "answer": [1, None, 3]})
    frame["day"] = pd.to_datetime(["2020-01-02", None, "2021-03-04"])
    run = train(data=frame, eval_data=pd.DataFrame(tiny.HELD_OUT), eval_samples=2, steps=1)
    assert len(outrider.train(out=run.path, resume=True, steps=2).metrics) == 2


@pytest.mark.parametrize("arrow", [False, True])
def test_tool_calls_reach_the_template_or_are_refused(arrow):
    rows = [{"prompt": CHAT, "answer": 2}]
    if arrow:  # which gives every message every key
        keys = dict.fromkeys(key for message in CHAT for key in message)
        rows[0]["prompt"] = [keys | message for message in CHAT]
    (example,), tokenizer = read(rows).items, tiny.make_tokenizer()
    with pytest.raises(InputError, match="no chat template that shows them"):
        PromptBuilder(PromptConfig(), tokenizer).render(example)
    tokenizer.chat_template = SHOWS_CALLS
    text = PromptBuilder(PromptConfig(instruction=""), tokenizer).render(example)
    assert text == "user 1 + 1.assistant add.tool 2."


def test_a_final_tool_call_is_never_posed():
    assert read([{"messages": CHAT[:2], "answer": 2}]).items[0].prompt == CHAT[:1]
    with pytest.raises(InputError, match="ends in a tool call"):
        read([{"prompt": CHAT[:2], "answer": 2}])


def test_parts_of_text_are_joined_and_other_parts_leave_the_row_out():
    parts = [{"type": "text", "text": "1 +"}, {"type": "text", "text": " 1", "image": None}]
    contents = parts, [*parts, {"type": "image"}]
    found = read([{"prompt": [{"role": "user", "content": c}], "answer": 2} for c in contents])
    assert [item.prompt for item in found.items] == [CHAT[:1]]
    assert any("part of type image" in note for note in found.notes())


@pytest.mark.parametrize(
    ("question", "any_order"),
    [
        ("What are the width and the height?", False),
        ("Solve the system for x, y.", False),
        ("Find all roots, in increasing order.", False),
        ("(a) Find all roots of f. (b) Find all roots of g.", False),
        ("Find all roots of f, and the minimum of f.", False),
        ("Find all roots of x^2 - 5x + 6.", True),
    ],
)
def test_the_boxes_of_a_reference_keep_their_order_unless_a_set_is_asked_for(question, any_order):
    row = {"question": question, "answer": "One is \\boxed{2}. The other is \\boxed{3}."}
    right = ["\\boxed{2, 3}", "\\boxed{2} and \\boxed{3}", "\\boxed{2; 3}"]
    swapped, wrong = ["\\boxed{3, 2}", "\\boxed{3}, \\boxed{2}"], ["\\boxed{3}", "\\boxed{2, 3, 4}"]
    accepted = [each == "correct" for each in graded(row, right + swapped + wrong)]
    assert accepted == [True] * 3 + [any_order] * 2 + [False] * 2


@needs_real_files
def test_the_solutions_of_aime_restate_their_one_answer():
    rows = map(json.loads, (REAL_FILES / "aime24_test.jsonl").read_text().splitlines())
    several = [row for row in rows if row["solution"].count("\\boxed") > 1]
    assert len(several) > 14
    for row in several:
        reference = reference_of(row["solution"])
        assert graded({"answer": reference}, [f"\\boxed{{{row['answer']}}}"]) == ["correct"]
