import gzip
import json

import datasets
import pytest

import outrider
from outrider import InputError

ROWS = [
    {"question": 'Say "a, b";\nthen é', "answer": "025"},
    {"question": "Half?", "answer": "1/2"},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'question,answer\n"Say ""a, b"";\nthen é",025\nHalf?,1/2\n'


def read(*sources, **settings):
    items = outrider.inspect_data(*sources, quiet=True, **settings).items
    return [{"question": item.prompt, "answer": item.answer} for item in items]


def saved(folder, name, text):
    (path := folder / name).parent.mkdir(exist_ok=True)
    data = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl.gz", LINES),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({"train": ROWS, "test": [{"question": "no", "answer": 1}]})),
        ("a.json", json.dumps(dict(zip("xy", ROWS, strict=True)))),
        (
            "a.json",
            json.dumps({key: {i: row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
        ),
        ("a.csv", CSV),
        ("a.csv.gz", CSV),
        (
            "a.CSV",
            "\ufeffMy problems,\r\n,\r\n"
            + CSV.replace("question,answer", "Question , Answer")
            + ",\r\n",
        ),
        ("a.csv", 'sep=;\nquestion;answer;\n"Say ""a, b"";\nthen é";="025";\nHalf?;\'1/2;\n'),
        ("a.tsv", 'question\tanswer\n"Say ""a, b"";\nthen é"\t025\nHalf?\t1/2'),
    ],
)
def test_every_form_reads_the_same(tmp_path, name, text):
    assert read(saved(tmp_path, name, text)) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.csv", "question,answer\nadd 1,2,3\n", "row 2: 3 cells under 2 headings"),
        ("a.csv", 'question,answer\na,1\n"b,2\n', "row 3: a quote is misplaced"),
        ("a.csv", "question;answer\na;0,5\n", "row 2: .* Write 0.5 or 0, 5"),
        ("a.csv", "question,answer,answer\na,1,2\n", "two columns named answer"),
        (
            "a.csv",
            "question,answer\na,2-Jan\nb,1.23457E+11\n",
            r"turned into a date or rounded \(2, 3\)",
        ),
        ("a.json", '[{"question": "a"},\n]', "not valid JSON: .* line 2"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", json.dumps({"easy": ROWS, "hard": ROWS}), "several lists of rows: easy, hard"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "PK", "Save the sheet as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_safely_is_refused_with_cause_and_row(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, name, text), reward="math")


def test_a_folder_mixes_layouts_and_never_its_test_split(tmp_path):
    saved(tmp_path, "train-00000-of-00002.jsonl", json.dumps(ROWS[0]))
    saved(tmp_path, "train/more.csv", "problem,target\nHalf?,1/2")
    saved(tmp_path, "test-00000-of-00001.jsonl", '{"question": "held out", "answer": 1}')
    saved(tmp_path, "README.md", "notes")
    assert sorted(read(tmp_path), key=str) == sorted(ROWS, key=str)
    assert read(tmp_path / "train-*.jsonl") == ROWS[:1]


def test_duplicates_are_found_across_sources(tmp_path):
    again = [{"input": "Half?", "target": 0.5}]
    assert read(saved(tmp_path, "a.csv", CSV), again) == ROWS


def test_datasets_in_memory_on_disk_and_on_the_hub(tmp_path, monkeypatch):
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS[:1]))
    splits["train"] = datasets.Dataset.from_list(ROWS)
    splits.save_to_disk(tmp_path / "saved")
    assert read(splits["train"]) == read(splits) == read(tmp_path / "saved") == ROWS

    def load_dataset(name, subset, split):
        if (name, subset) != ("owner/set", "main"):
            raise FileNotFoundError("no such data set")
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert (read("owner/set/main"), read("owner/set/main:test")) == (ROWS, ROWS[:1])
    with pytest.raises(InputError, match="on the Hub it fails: no such data set"):
        read("owner/other")
    with pytest.raises(InputError, match="is not a file or folder"):
        read("owner/train.jsonl")
