"""Differences are of shared problems, and whatever qualifies a result goes with it."""

import json
import re

import numpy as np
import pytest

import outrider
from outrider import InputError
from outrider.evaluation.finding import judge


def responses(numbers, right, answer=1, step=0):
    """Of each problem's four responses, `right(number)` say 1."""
    return [
        {
            "question": f"problem {n}",
            "answer": answer(n) if callable(answer) else answer,
            "step": step,
            "responses": ["1"] * right(n) + ["9"] * (4 - right(n)),
        }
        for n in numbers
    ]


@pytest.fixture
def stored(tmp_path):
    def store(name, rows, **settings):
        outrider.evaluate(responses=rows, out=tmp_path / name, quiet=True, **settings)
        return tmp_path / name

    return store


def charts(page):
    found = re.findall(r'class="chart"[^>]*><script[^>]*>(.*?)</script>', page.read_text())
    return {chart["title"]: chart for chart in map(json.loads, found)}


def test_problems_with_another_answer_key_are_no_collapse(stored, tmp_path, capsys):
    a = stored("a", responses(range(200), lambda n: 4))
    b = stored("b", responses(range(200), lambda n: 4, answer=lambda n: "1.0" if n % 2 else 2))
    (result,) = outrider.compare(a, b, out=tmp_path / "c.json").values()
    assert (result.problems, result.change(1), result.fell) == (100, 0, [])
    page = outrider.write_report(a, b, out=tmp_path / "r.html")
    for text in capsys.readouterr().err, (tmp_path / "c.json").read_text(), page.read_text():
        assert "100 problems have another answer key" in text
    with pytest.raises(InputError, match="200 problems have another answer key"):
        outrider.compare(a, stored("c", responses(range(200), lambda n: 4, answer=2)))


def test_other_tests_are_another_answer_key(stored):
    task = {"prompt": "write f(x)", "response": "def f(x):\n    return 1"}
    a, b = (stored(f"{n}", [task | {"test_list": [f"assert f(0) == {n}"]}]) for n in (1, 2))
    with pytest.raises(InputError, match="other tests"):
        outrider.compare(a, b)


def test_other_settings_and_rewards_are_stored_with_a_comparison(evaluate, tmp_path):
    evaluate("a", reward=lambda completions: [1] * len(completions))
    evaluate("b", reward=lambda completions: [0] * len(completions), temperature=2)
    outrider.compare(tmp_path / "a", tmp_path / "b", out=tmp_path / "c.json")
    page = outrider.write_report(tmp_path / "a", tmp_path / "b", out=tmp_path / "r.html")
    for text in (tmp_path / "c.json").read_text(), page.read_text():
        assert "temperature 1.0 against 2.0" in text and "s code differs" in text


def test_a_change_is_shown_and_drawn_on_shared_problems_only(tmp_path, capsys):
    def right(n):
        return n // 100 * 2

    rows = responses(range(200), right) + responses(range(100, 300), right, step=5)
    outrider.evaluate(responses=rows, out=tmp_path / "run")
    out, err = capsys.readouterr()
    assert re.search(r"pass@1 +50.0% +50.0% +\+0.0", out) and "100 shared problems" in out
    assert "200 problems are in only one" in err
    drawn = charts(tmp_path / "run/report.html")
    (curves,) = (chart for title, chart in drawn.items() if title.startswith("pass@k on"))
    assert [trace["y"][0] for trace in curves["traces"]] == [0.5, 0.5]


def test_so_are_two_folders_side_by_side(stored, tmp_path):
    a, b = (stored(f"{n}", responses(range(n, n + 200), lambda n: n // 100)) for n in (0, 100))
    drawn = charts(outrider.write_report(a, b, out=tmp_path / "r.html"))
    (curves,) = (chart for title, chart in drawn.items() if title.endswith("at the end"))
    assert [trace["y"][0] for trace in curves["traces"]] == [0.25, 0.25]


def test_steps_that_share_no_problem_show_no_change(capsys):
    rows = responses(range(9), lambda n: 0) + responses(range(9, 18), lambda n: 4, step=5)
    outrider.evaluate(responses=rows)
    out, err = capsys.readouterr()
    assert "+100" not in out and "step 0 and step 5 share no problem" in err


def test_a_fall_at_the_first_try_is_no_gain(stored):
    rng = np.random.default_rng(0)
    rows = [
        {"question": f"{n}", "answer": 1, "step": step, "responses": [str(int(x)) for x in draws]}
        for step, chance in [(0, lambda n: 0.8 * (n % 10 < 3)), (9, lambda n: 0.035)]
        for n in range(1500)
        for draws in [rng.random(16) < chance(n)]
    ]
    folder = stored("run", rows)
    (result,) = outrider.compare(folder).values()
    assert {1, 8} <= set(result.fell) and result.rose == [16]
    assert judge(result).name == "trade-off"
    assert "more --steps" not in (folder / "report.html").read_text()


def test_a_problem_with_fewer_samples_is_accounted_for():
    rows = responses(range(10), lambda n: n % 2)
    rows[0]["responses"] = ["9"]
    (result,) = outrider.evaluate(responses=rows)
    assert result.pass_at == {1: 0.125}
    assert "1 of the 10 problems have fewer than 4 samples" in result.caveats[0]
    assert "On the other 9, pass@4 is 55.6%" in result.caveats[0]
    (result,) = outrider.evaluate(responses=rows, samples=4)
    assert (result.problems, result.pass_at[4]) == (9, pytest.approx(5 / 9))
    assert "were left out" in result.caveats[0]


def test_a_response_that_lm_eval_logs_for_each_filter_counts_once():
    rows = [
        {"doc_id": 0, "question": "q", "target": 7, "resps": [["7", "8"]], "filter": name}
        | {"filtered_resps": [found]}
        for name, found in [("strict-match", "[invalid]"), ("flexible-extract", "7")]
    ]
    (result,) = outrider.evaluate(responses=rows, response_column="resps")
    assert result.pass_at == {1: 0.5, 2: 1}
    with pytest.raises(InputError, match="--split-by filter"):
        outrider.evaluate(responses=rows, response_column="filtered_resps")


def test_rows_that_are_left_out_are_stored_with_the_result(evaluate):
    (result,) = evaluate(data=[{"question": "a"}, {"question": "b" * 600}])
    assert result.caveats[0].startswith("1 row was left out: those over 504 tokens")


@pytest.mark.parametrize("steps", [(0.0, 10.0), ("step_0", "checkpoint-10")])
def test_steps_are_never_pooled(steps):
    rows = [
        row for n, step in enumerate(steps) for row in responses([1], lambda _, n=n: n, step=step)
    ]
    assert [(e.step, e.avg) for e in outrider.evaluate(responses=rows)] == [(0, 0), (10, 0.25)]
    with pytest.raises(InputError, match="its step is 'final'"):
        outrider.evaluate(responses=responses([1], lambda _: 1, step="final"))
