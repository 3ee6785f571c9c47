import html
import json
import re
import shlex
from pathlib import Path

import pytest

import outrider
from outrider.algorithms.reporting import suggestions
from outrider.cli import main
from outrider.report.advice import command
from outrider.report.methods import COVERAGE, UNSOLVED_PROBLEMS

AWKWARD = "my run's $HOME; <b>"
REWARDS = """
def collapsing(prompts, trainer_state):
    if not prompts[0].startswith("x"):
        return [i % 2 for i in range(len(prompts))]
    step = trainer_state.global_step
    return [int(p[2:]) % 2 if step else int(i % 4 == 0) for i, p in enumerate(prompts)]

def gaining(prompts, trainer_state):
    if not prompts[0].startswith("x"):
        return [i % 2 for i in range(len(prompts))]
    return [min(trainer_state.global_step, int(p[2:]) % 2) for p in prompts]

def solving(prompts, trainer_state):
    return [min(trainer_state.global_step, 1)] * len(prompts)
"""


@pytest.mark.parametrize(
    ("method", "for_unsolved", "for_coverage"),
    [
        ("grpo", "dars", "dars"),
        ("dars", None, "svs"),
        ("dapo", None, "svs"),
        ("svs", "dars", "dars"),
        ("psra", None, None),
        ("rehearsal+second-chance", None, "svs"),
        ("missing.py:Mine", "dars", "dars"),
    ],
)
def test_only_parts_that_are_new_and_combine_are_advised(method, for_unsolved, for_coverage):
    found = suggestions(method.split("+"))
    assert (found.get(UNSOLVED_PROBLEMS), found.get(COVERAGE)) == (for_unsolved, for_coverage)


def suggested(page):
    """The words of the page's first command, as a shell splits them."""
    found = re.search(r'<pre class="command">([^<]*)</pre>', page.read_text())
    return shlex.split(html.unescape(found[1]))


@pytest.fixture
def trained(train, tmp_path):
    def run(reward, **settings):
        (tmp_path / "advised.py").write_text(REWARDS)
        held_out = {"eval_data": [{"question": f"x {i}"} for i in range(40)], "eval_samples": 4}
        return train(AWKWARD, reward=f"{tmp_path}/advised.py:{reward}", **held_out, **settings).path

    return run


def test_the_command_after_a_collapse_trains_with_another_method(trained):
    path = trained("collapsing", method="grpo")
    program, *words = suggested(path / "report.html")
    assert program == "outrider" and not main(words)
    assert 'method = "grpo+dars"' in Path(f"{path}-dars/config.toml").read_text()
    assert Path(f"{path}-dars/best").is_dir()


@pytest.mark.parametrize("limit", [{}, {"steps": 99, "total_tokens": 100}, {"stop_at": 0.4}])
def test_the_command_after_a_gain_trains_on(trained, limit):
    path = trained("gaining", eval_every=1, **limit)
    steps = (path / "metrics.jsonl").read_text().count("\n")
    assert not main(suggested(path / "report.html")[1:])
    assert (path / "metrics.jsonl").read_text().count("\n") > steps


def test_more_steps_are_not_advised_once_every_problem_is_solved(trained):
    words = suggested(trained("solving") / "report.html")
    assert words[-2:] == ["--eval-data", "HARDER_PROBLEMS.jsonl"]


def test_the_commands_after_evaluations_lead_to_a_comparison(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for file, answer in ("first.jsonl", "2"), ("OTHER_RESPONSES", "1"):
        rows = ({"question": f"q{n}", "answer": 1, "responses": [answer] * 2} for n in range(30))
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    outrider.evaluate(responses="first.jsonl", out=AWKWARD)
    words = suggested(Path(AWKWARD, "report.html"))
    both = words.index("&&")
    Path("OTHER_RESPONSES").rename(words[both - 1] + ".jsonl")
    assert not main([*words[1 : both - 1], words[both - 1] + ".jsonl"])
    assert not main(words[both + 2 :])
    assert not main(suggested(Path("report.html"))[1:])
    assert "From A to B: gaining" in capsys.readouterr().out


def test_a_folder_is_never_read_as_a_flag():
    assert command("outrider", "compare", Path("--a b")) == "outrider compare './--a b'"
