"""The papers' small analyses: DARS's rescues, EDAS's branches and BBG's boundary."""

from dataclasses import replace

import numpy as np
import pytest
from tiny import group_of, make_method

from outrider.algorithms.reporting import describe_method
from outrider.report.charts import of_methods
from outrider.report.run_data import RunData


def lines_in_report(run, title):
    charts = of_methods(RunData(run.path, "run", None, describe_method))
    (chart,) = (each for each in charts if title in each.title)
    return {trace["name"]: trace["y"] for trace in chart.traces}


def test_dars_reports_the_share_of_all_wrong_problems_that_it_rescues(train):
    rounds = []

    def reward(prompts, trainer_state):
        rounds.append(prompts)
        if trainer_state.global_step:
            return [1.0] * len(prompts)
        solved = "ab" if len(rounds) == 2 else "a"
        return [float(p in solved and i == prompts.index(p)) for i, p in enumerate(prompts)]

    data = [{"question": letter} for letter in "abcd"]
    run = train(method="dars", dars={"cap": 8}, data=data, reward=reward, prompts_per_step=4)
    assert set(rounds[1]) == set("abcd")  # a is sampled again too, but was never all wrong
    assert [(m["dars/retried"], m["dars/rescued"]) for m in run.metrics] == [(3, 1 / 3), (0, None)]
    assert lines_in_report(run, "rescues") == {"rescued": [0.3333]}


def test_edas_reports_the_share_of_groups_in_each_branch():
    groups = [
        group_of([1, 1, 1]),
        group_of([1, 1, 0], errors=[None, None, "a"]),
        *[group_of([1, 0, 0], errors=[None, "a", "a"]) for _ in range(3)],
        *[group_of([0, 0, 0], errors="aab") for _ in range(4)],
        group_of([1, 0, 0]),
    ]
    _, metrics = make_method("grpo+edas").credit(groups)
    names = "few_errors", "same_error", "diverse_errors", "no_classes"
    assert [metrics[f"edas/{name}"] for name in names] == [0.2, 0.3, 0.4, 0.1]


def test_the_report_draws_the_branches_of_edas(train):
    def reward(completions):
        return [{"score": 0, "correct": False, "error_class": "a"} for _ in completions]

    lines = lines_in_report(train(method="edas", reward=reward, steps=1), "branch")
    assert lines.pop("one repeated error: penalised") == [1]
    assert list(lines.values()) == [[0]] * 3


SOLVED_AT = {"a": {0, 2, 3}, "b": {1}, "c": {2, 3}, "d": set()}
"""The steps, from 0, at which each problem is solved. b and then c enter the boundary."""


def by_schedule(prompts, trainer_state):
    return [float(trainer_state.global_step in SOLVED_AT[prompt[0]]) for prompt in prompts]


@pytest.fixture
def train_bbg(train):
    data = [{"question": letter} for letter in SOLVED_AT]
    settings = {"method": "bbg", "data": data, "reward": by_schedule, "prompts_per_step": 4}
    return lambda **more: train(**settings | more)


def test_bbg_counts_the_problems_that_ever_entered_the_boundary_across_a_resume(train_bbg):
    held_out = [{"question": f"{letter} again"} for letter in SOLVED_AT]
    settings = {"eval_data": held_out, "eval_every": 1, "eval_samples": 2}
    train_bbg(steps=2, **settings)
    run = train_bbg(steps=4, resume=True, **settings)
    assert lines_in_report(run, "boundary") == {
        "all wrong when first drawn": [3, 3, 3, 3],
        "solved since": [0, 1, 2, 2],
    }
    (table,) = RunData(run.path, "run", None, describe_method).method.tables
    assert table.rows[0][1:] == ["4", "2", "0", "1", "1"]


def test_bbg_counts_from_the_resume_of_a_run_that_stored_no_state():
    method = make_method("bbg")
    method.load_state_dict({"bbg": {}})  # as format version 1 stored it
    counts = [method.credit([group_of(r)])[1]["bbg/ever_entered"] for r in ([0, 0], [0, 1], [0, 0])]
    assert counts == [0, 1, 1]


def test_bbg_counts_neither_a_methods_own_problems_nor_a_second_draw_in_one_step():
    method, variant = make_method("bbg"), group_of([0, 0])
    variant.problem = replace(variant.problem, kind="variant", tokens=np.array([7]))
    _, metrics = method.credit([group_of([0, 0]), group_of([1, 0]), variant])
    assert (metrics["bbg/began_outside"], metrics["bbg/ever_entered"]) == (0, 0)
