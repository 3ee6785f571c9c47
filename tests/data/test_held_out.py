"""Held-out problems stay out of training, and no part of a prompt is dropped."""

import json
import random

import datasets
import pytest
import tiny
from folders import rows_of, write_rows

import outrider
from outrider import InputError
from outrider.data.column_mapping import RawExample
from outrider.data.overlap import Index, overlap, words_of

TRAINING = [{"question": f"t {i}", "answer": i} for i in range(3)]
TESTS = [{"question": f"x {i}", "answer": i} for i in range(3)]


def trained_on(run):
    return {row["prompt"] for row in rows_of(run.path / "rollouts.jsonl")}


@pytest.fixture
def folder_of(tmp_path):
    def write(training, held_out):
        write_rows(tmp_path / "data" / f"{training}.jsonl", TRAINING)
        write_rows(tmp_path / "data" / f"{held_out}.jsonl", TESTS)
        return tmp_path / "data"

    return write


@pytest.mark.parametrize("pattern", ["", "**.jsonl"])
@pytest.mark.parametrize(
    "names",
    [
        ("Train", "Test"),
        ("train", "eval"),
        ("trainset", "testset"),
        ("train", "heldout"),
        ("gsm8kTrain", "gsm8k_hold-out"),
    ],
    ids=str,
)
def test_files_that_name_their_splits_are_kept_apart(train, folder_of, names, pattern):
    source = folder_of(*names) / pattern
    run = train(data=source, eval_data=source, eval_samples=1)
    assert trained_on(run) == {row["question"] for row in TRAINING}
    assert (run.evaluations[0].problems, run.evaluations[0].dataset) == (3, names[1])


@pytest.mark.parametrize(
    "names",
    [
        ("train", "MATH500"),
        ("problems", "heldout"),
        ("gsm8k", "aime24"),
        ("train", "train/test"),
        ("val", "test"),
    ],
    ids=str,
)
def test_a_folder_that_leaves_doubt_is_refused_with_its_files(train, folder_of, names):
    with pytest.raises(InputError, match="for training") as refusal:
        train(data=folder_of(*names))
    assert all(f"{name}.jsonl" in str(refusal.value) for name in names)


def test_files_that_name_no_split_are_all_read(train, folder_of):
    assert len(trained_on(train(data=folder_of("algebra", "contest")))) == 6


@pytest.mark.parametrize("label", [lambda s: {"split": s}, lambda s: {"extra_info": {"split": s}}])
def test_rows_go_by_their_split_column(train, tmp_path, capsys, label):
    rows = [row | label("train") for row in TRAINING] + [row | label("test") for row in TESTS]
    file = write_rows(tmp_path / "all.jsonl", rows)
    run = train(data=file, eval_data=file, eval_samples=1)
    assert trained_on(run) == {row["question"] for row in TRAINING}
    assert run.evaluations[0].problems == 3
    assert "split is test (4, 5, 6)" in capsys.readouterr().err
    for doubtful in rows[3:], [*rows, TESTS[0] | label("other")]:
        with pytest.raises(InputError, match=r"for training.*--ignore-columns"):
            train("refused", data=doubtful)
    assert len(outrider.inspect_data(rows[3:]).items) == 3
    assert (
        len(trained_on(train("all", data=rows, ignore_columns=["split", "extra_info.split"]))) == 6
    )


def test_a_data_set_with_a_test_split_alone_is_not_trained_on(train):
    with pytest.raises(InputError, match="nothing that is for training"):
        train(data=datasets.DatasetDict(test=datasets.Dataset.from_list(TESTS)))


def test_evaluation_problems_are_left_out_of_training_and_named(train, capsys):
    again = [{"question": "X  0."}, {"question": "x 2"}]
    run = train(data=[*TRAINING, *again], eval_data=TESTS, eval_samples=1, eval_limit=1)
    assert trained_on(run) == {row["question"] for row in TRAINING}
    assert "left out 2 rows found also in --eval-data (4, 5)" in capsys.readouterr().err
    assert run.evaluations[0].caveats == []
    assert trained_on(train("later", data=[*TRAINING, *again], exclude_data=TESTS)) == trained_on(
        run
    )
    with pytest.raises(InputError, match=r"Every training problem .* --keep-overlap"):
        train("none", data=again, eval_data=TESTS)


@pytest.mark.parametrize(
    "settings", [{"data": TESTS}, {"data": TESTS[:2] + TRAINING, "keep_overlap": True}]
)
def test_results_on_training_problems_are_marked_everywhere(train, tmp_path, capsys, settings):
    run, mark = train(eval_data=TESTS, eval_samples=2, **settings), "on training problems"
    assert all(mark in each.caveats[0] for each in run.evaluations)
    assert mark in (run.path / "report.html").read_text()
    capsys.readouterr()
    outrider.compare(run.path, out=tmp_path / "c.json")
    assert mark in capsys.readouterr().err and mark in (tmp_path / "c.json").read_text()


def item(text):
    return RawExample(text, None, {}, "own", None, "", 0)


def test_a_problem_is_found_within_an_instruction_on_either_side():
    bare = item("Ada has 3 plums and buys 4 more. How many has she now?")
    wrapped, other = item(f"Solve this. {bare.text} Box it."), item("Solve this. Box it.")
    assert overlap([bare], [other, wrapped]) == ([bare], [wrapped])
    assert overlap([wrapped], [other, bare]) == ([wrapped], [bare])


def test_the_index_finds_what_a_plain_search_does():
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["a", "b", "ab"], k=rng.randint(1, 12))) for _ in range(600)]
    items = list(map(item, texts[:300]))
    index = Index(items)
    for text in texts:
        expected = [
            each
            for each in items
            if each.text == text
            or (len(words_of(each.text)) > 3 and f" {each.text} " in f" {text} ")
        ]
        assert sorted(index.within(text)) == sorted(expected)


@pytest.mark.parametrize("column", ["image", "Images", "audio"])
def test_a_problem_is_not_posed_without_its_image(train, capsys, column):
    rows = [row | {column: {"bytes": None, "path": None}} for row in TRAINING]
    rows.append(TESTS[0] | {column: "figure.png"})
    assert trained_on(train(data=rows)) == {row["question"] for row in TRAINING}
    assert f"left out 1 row whose {column} a text model cannot" in capsys.readouterr().err
    assert len(trained_on(train("blind", data=rows, ignore_columns=column))) == 4


def test_tools_reach_the_template_or_stop_the_run(train, tmp_path, capsys):
    tools = [{"type": "function", "function": {"name": "adder"}}]
    with pytest.raises(InputError, match="has tools, and the model has no chat template that"):
        train(data=[{"question": "q", "tools": tools}])
    model, tokenizer = tiny.save_model(tmp_path / "model"), tiny.make_tokenizer()
    tokenizer.chat_template = (
        "{{ tools[0].function.name if tools }} {{ tone }} {{ messages[0].content }}"
    )
    tokenizer.save_pretrained(model)
    row = {"question": "q", "answer": 1, "tools": json.dumps(tools)}
    row["chat_template_kwargs"] = {"tone": "calm"}
    outrider.inspect_data([row], model=model, max_new_tokens=8)
    assert "adder calm q" in capsys.readouterr().out
