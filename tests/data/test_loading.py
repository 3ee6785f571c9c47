import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from grading import REAL_FILES, needs_real_files

from outrider import InputError
from outrider.config.commands import DataConfig
from outrider.data.dataset import read_training
from outrider.data.order import ProblemOrder
from outrider.data.problem_set import ProblemSet
from outrider.data.prompts import PromptBuilder
from outrider.models.source import inspect_model

CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "1+2"}]


@pytest.fixture
def load(llama):
    def run(source, model=llama, **settings):
        config = DataConfig(data=["-"], **{"max_new_tokens": 8} | settings)
        reading, model = read_training([source], config), inspect_model(model)
        builder = PromptBuilder(config, model.tokenizer)
        reading.problems = list(ProblemSet(reading, builder, model.context_length))
        return reading

    return run


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"question": "q", "answer": "5 + 5\n#### 1,000"}, "q", "1,000"),
        (
            {"problem": "q", "solution": "#### Steps\nso $\\boxed{\\frac{1}{2}}$."},
            "q",
            "\\frac{1}{2}",
        ),
        ({"problem": "q", "question": "q", "solution": "\\boxed{1}", "answer": "025"}, "q", "025"),
        ({"prompt": CHAT, "answer": "x", "reward_model": {"ground_truth": "3"}}, CHAT, "3"),
        ({"input": "q", "target": 43.0}, "q", "43"),
        ({"Question": "q", "Answer": 0}, "q", "0"),
        ({"question": "q", "answer": [1e-7]}, "q", "0.0000001"),
    ],
)
def test_usual_layouts_need_no_flags(load, tmp_path, suffix, row, prompt, answer):
    (problem,) = load(write(tmp_path / f"data{suffix}", [row])).problems
    assert (problem.prompt, problem.answer) == (prompt, answer)


def test_other_columns_can_be_named(load):
    rows = [{"q": "1+2", "meta": {"gold": 3}}]
    assert load(rows, prompt_column="q", answer_column="meta.gold").problems[0].answer == "3"


def test_a_file_saved_on_windows_reads_like_a_clean_one(load, tmp_path):
    path = tmp_path / "data.JSONL"
    path.write_bytes('\ufeff{"question": "a\u2028b", "answer": "1"}\r\n\r\n'.encode())
    assert [p.prompt for p in load(str(path)).problems] == ["a\u2028b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no rows"),
        (b'{"question": "a", "answer": 1}\n{"question": ', "line 2"),
        (b"[1, 2]", "row 1: expected named fields"),
        ('{"question": "a"}'.encode("utf-16"), "not UTF-8"),
        (b'{"q": "a", "answer": 1}', "no prompt column; it has q, answer"),
        (b'{"question": "a"}', "no answer column"),
        (b'{"question": "a", "prompt": "b", "answer": 1}', "both prompt and question"),
        (b'{"question": "a", "answer": 1, "target": 2}', "Choose one with --answer-column"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(str(tmp_path / "data.jsonl"))


def test_every_row_left_out_is_named_and_no_prompt_is_cut(load):
    pairs = [("a", 1), ("", 1), ("b", "N/A"), ("a", "1.0"), ("c", 1), ("c", 2), ("d" * 600, 1)]
    loaded = load([{"question": q, "answer": a} for q, a in pairs])
    assert [problem.prompt for problem in loaded.problems] == ["a"]
    assert sorted(loaded.left_out.values()) == [[2], [3], [4], [5, 6], [7]]
    assert "1 row over 504 tokens" in loaded.notes()[-1]
    with pytest.raises(InputError, match=r"No problem is left.*--max-prompt-tokens"):
        load([{"question": "abcdef", "answer": 1}], max_prompt_tokens=5)


def test_a_prompt_that_the_tokenizer_drops_is_left_out(load, monkeypatch):
    monkeypatch.setattr(PromptBuilder, "encode", lambda _, texts: [[], [5]])
    loaded = load([{"question": question, "answer": 1} for question in "ab"])
    assert loaded.left_out == {("data", "of which the tokenizer makes no token"): [1]}


def test_chat_prompts_equal_the_template_with_one_bos(load, llama):
    (problem,) = load([{"prompt": CHAT, "answer": 3}], instruction="").problems
    expected = inspect_model(llama).tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    assert problem.tokens.tolist() == expected["input_ids"]
    assert problem.tokens.tolist().count(tiny.BOS) == 1


def test_a_base_model_gets_the_tokenizers_default(load, tmp_path):
    base = tiny.save_model(tmp_path, chat=False)
    rows = [{"prompt": "1+2", "answer": 3}, {"prompt": CHAT, "answer": 3}]
    problems = load(rows, model=base, instruction="").problems
    expected = tiny.make_tokenizer()(["1+2", "be brief\n\n1+2"])["input_ids"]
    assert [problem.tokens.tolist() for problem in problems] == expected
    assert expected[0][0] == tiny.BOS


def test_system_prompt_examples_and_instruction_take_their_places(load):
    settings = {"system_prompt": "x", "few_shot": ["1+1", "2"], "instruction": "go"}
    (problem,) = load([{"question": "3+4", "answer": 7}], **settings).problems
    text = tiny.make_tokenizer().decode(problem.tokens)
    assert text == "<bos>s x<turn>u 1+1<turn>a 2<turn>u 3+4\ngo<turn>a "


def test_a_format_is_asked_for_only_where_math_needs_it(load):
    def asks(question, **settings):
        (problem,) = load([{"question": question, "answer": 1}], **settings).problems
        return "final answer" in tiny.make_tokenizer().decode(problem.tokens)

    assert asks("a")
    assert not asks("a, in \\boxed{}")
    assert not asks("a", reward=tiny.digits)


def test_a_large_set_is_tokenised_as_it_is_drawn_yet_long_prompts_are_found(llama, monkeypatch):
    monkeypatch.setattr("outrider.data.problem_set.CHECKED_AT_LOAD", 1)
    rows = [{"question": "a" * n, "answer": 1} for n in (3, 600, 4, 700, 450)]
    config, model = DataConfig(data=["-"], max_new_tokens=8, instruction=""), inspect_model(llama)
    reading = read_training([rows], config)
    problems = ProblemSet(reading, PromptBuilder(config, model.tokenizer), 512)
    assert (list(problems.built), list(reading.left_out.values())) == ([2], [[2, 4]])
    assert [len(problem.tokens) - len(problem.prompt) for problem in problems] == [6] * 3
    assert problems.longest == 456 and problems[0] is problems[0]


def test_template_options_reach_the_template(load, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = (
        "{{ effort }}{{ messages[0].content }}{{ '<think>' if enable_thinking }}"
    )
    model = tiny.save_model(tmp_path)
    tokenizer.save_pretrained(model)
    settings = {"model": model, "instruction": "", "template_options": '{"effort": "low"}'}
    rows = [{"question": "a", "answer": 1}]
    on, off = (load(rows, thinking=each, **settings).problems[0] for each in (True, False))
    assert (on.opens_thinking, off.opens_thinking) == (True, False)
    assert tokenizer.decode(off.tokens) == "lowa"


def test_each_pass_holds_every_problem_once_in_a_new_order():
    order = ProblemOrder(range(10), seed=0)
    drawn = [problem for _ in range(5) for problem in order.take(4)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]
    assert ProblemOrder(range(10), seed=0, drawn=7).take(13) == drawn[7:]


@needs_real_files
@pytest.mark.parametrize(
    ("name", "rows", "first_answer"),
    [
        ("gsm8k_test.jsonl", 1319, "18"),
        ("math500_test.jsonl", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("dapo_math_17k_2000.parquet", 2000, "34"),
    ],
)
def test_public_files(load, tmp_path, name, rows, first_answer):
    model = tiny.save_model(tmp_path, max_position_embeddings=8192)
    loaded = load(str(REAL_FILES / name), model=model)
    assert len(loaded.problems) + sum(map(len, loaded.left_out.values())) == rows
    assert len(loaded.problems) > 0.98 * rows
    assert loaded.problems[0].answer == first_answer
