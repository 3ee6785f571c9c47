import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
import tiny

import outrider
from outrider import InputError
from outrider.cli import main
from outrider.evaluation import evaluator

PROBLEMS = tiny.HELD_OUT


def texts(folder, evaluation):
    rows = map(json.loads, (folder / evaluation.samples_file).read_text().splitlines())
    return [[rollout["text"] for rollout in row["rollouts"]] for row in rows]


def test_added_samples_give_what_one_evaluation_would(evaluate, tmp_path):
    (whole,) = evaluate("whole")
    (part,) = evaluate(samples=3)
    assert list(part.pass_at) == [1, 2, 3]
    assert outrider.evaluate(out=tmp_path / "eval", resume=True, samples=8) == [whole]
    assert texts(tmp_path / "eval", whole) == texts(tmp_path / "whole", whole)
    assert len((tmp_path / "eval" / "evals.jsonl").read_text().splitlines()) == 1
    assert evaluate(samples=2) == [whole]  # and nothing is ever taken away


def test_an_interrupted_evaluation_samples_only_what_it_lacks(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "SAVE_ROLLOUTS", 16)
    calls = []

    def reward(completions):
        calls.append(len(completions))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return tiny.digits(completions)

    with pytest.raises(KeyboardInterrupt):
        evaluate(reward=reward)
    with next((tmp_path / "eval").glob("samples/*")).open("a") as file:
        file.write('{"key": "torn')
    (resumed,) = evaluate(reward=reward)
    assert sum(calls[2:]) == 48 - 16
    assert resumed.pass_at == evaluate("whole")[0].pass_at


def test_samples_of_something_else_are_never_added(evaluate, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    evaluate(model=model)
    with pytest.raises(InputError, match=r"Cannot resume .* with --top-p"):
        evaluate(model=model, samples=9, top_p=0.5)
    with pytest.raises(InputError, match="the problems have changed"):
        evaluate(model=model, samples=9, data=PROBLEMS[1:])
    tiny.save_model(model, initializer_range=0.1)
    with pytest.raises(InputError, match="the model has changed"):
        evaluate(model=model, samples=9)


@pytest.mark.parametrize("fast_path", [True, False])
def test_each_set_has_its_own_protocol(evaluate, tmp_path, fast_path):
    own = {"a": {"temperature": 0, "samples": 3}, "b": {"stop": ["1", "e"], "max_new_tokens": 40}}
    a, b = evaluate(split_by="data_source", sets=own, fast_path=fast_path)
    assert [(e.dataset, e.problems, e.samples) for e in (a, b)] == [("a", 3, 3), ("b", 3, 8)]
    assert all(len(set(group)) == 1 for group in texts(tmp_path / "eval", a))
    (free,) = evaluate("free", data=PROBLEMS[1::2], max_new_tokens=40, fast_path=fast_path)
    cut = [
        [text.replace("e", "1").split("1")[0] for text in g] for g in texts(tmp_path / "free", free)
    ]
    assert texts(tmp_path / "eval", b) == cut
    assert b.cut_off < free.cut_off
    with pytest.raises(InputError, match=r"no such evaluation set.* The sets are a, b"):
        evaluate("typo", split_by="data_source", sets={"c": {"samples": 2}})


def test_a_range_of_temperatures(evaluate):
    assert [e.dataset for e in evaluate(temperature=[0.5, 1])] == ["data T=0.5", "data T=1"]


@pytest.mark.parametrize("lora", [{}, {"rank": 4}])
def test_a_runs_checkpoints_are_evaluated_as_a_series_from_the_base(train, evaluate, lora):
    held_out = {"eval_data": PROBLEMS, "eval_samples": 8, "eval_every": 2, "split_by": ""}
    run = train(steps=4, checkpoint_every=2, lr=2e-2, lora=lora, **held_out)
    series = evaluate(model=run.path)
    assert [(e.step, e.pass_at) for e in series] == [(e.step, e.pass_at) for e in run.evaluations]
    assert len({e.avg for e in series}) == 3


def test_verls_shards_get_the_command_that_merges_them(tmp_path):
    actor = tmp_path / "my run" / "global_step_20" / "actor"
    actor.mkdir(parents=True)
    (actor / "model_world_size_2_rank_0.pt").touch()
    for folder in actor, actor.parent, actor.parents[1]:
        with pytest.raises(InputError) as raised:
            outrider.evaluate(model=folder, data=PROBLEMS)
        assert f"verl.model_merger merge --backend fsdp --local_dir '{actor}'" in str(raised.value)


def test_responses_give_pass_at_k_the_vote_and_the_shares():
    rows = [
        {
            "question": "a",
            "answer": "1/2",
            "responses": ["\\boxed{0.5}", "\\boxed{\\frac12}", "\\boxed{3}", "?"],
        },
        *(
            {"question": "b", "answer": 2, "responses": r, "finish_reason": "stop"}
            for r in ("2", "1/4", "0.25")
        ),
        {"question": "b", "answer": 2, "responses": "so 2", "finish_reason": "length"},
    ]
    (e,) = outrider.evaluate(responses=rows)
    assert e.pass_at == pytest.approx({1: 3 / 8, 2: (5 / 6 + 1 / 2) / 2, 3: 7 / 8, 4: 1})
    assert (e.avg, e.majority, e.no_answer, e.cut_off) == (3 / 8, 1 / 2, 2 / 8, 1 / 8)
    assert all(low <= e.pass_at[k] <= high for k, (low, high) in e.pass_at_interval.items())


def test_dumps_of_verl_and_trl_become_a_series(tmp_path):
    (tmp_path / "verl").mkdir()
    (tmp_path / "trl").mkdir()
    problems = [{"question": f"What is {n} plus one", "answer": n + 1} for n in (1, 2)]
    for step, guesses in {10: "2334", 20: "2233"}.items():
        rows = [
            (
                f"user\n{p['question']}\nassistant\n",
                f"\\boxed{{{g}}}",
                p["answer"],
                float(g == str(p["answer"])),
            )
            for p, g in zip([problems[0]] * 2 + [problems[1]] * 2, guesses, strict=True)
        ]
        verl = [
            dict(zip(["input", "output", "gts", "score"], r, strict=True), step=step) for r in rows
        ]
        (tmp_path / "verl" / f"{step}.jsonl").write_text("\n".join(map(json.dumps, verl)))
        trl = [
            {
                "step": step,
                "prompt": p,
                "completion": c,
                "accuracy": s,
                "style": 1.0,
                "advantage": 0.0,
            }
            for p, c, _, s in rows
        ]
        table = pyarrow.Table.from_pylist(trl)
        pyarrow.parquet.write_table(table, tmp_path / "trl" / f"completions_{step:05d}.parquet")

    for folder, settings in (
        ("verl", {}),
        ("trl", {"score_column": "accuracy"}),
        ("trl", {"data": problems}),
    ):
        series = outrider.evaluate(responses=tmp_path / folder, **settings)
        assert [(e.dataset, e.step, e.avg) for e in series] == [(folder, 10, 0.5), (folder, 20, 1)]
    with pytest.raises(InputError, match="--score-column: accuracy or style"):
        outrider.evaluate(responses=tmp_path / "trl")


def test_compare_pairs_by_content_and_warns_of_what_differs(evaluate, tmp_path, capsys):
    evaluate("a")
    evaluate("b", data=[*PROBLEMS[:0:-1], {"question": "new"}], samples=4)
    evaluate("hot", temperature=2)
    capsys.readouterr()
    (same,) = outrider.compare(tmp_path / "a", tmp_path / "b").values()
    assert (same.problems, same.top) == (5, 4)
    warnings = capsys.readouterr().err
    assert "2 problems are in only one" in warnings and "different settings" not in warnings
    assert main(f"compare {tmp_path}/a {tmp_path}/hot@0 --out {tmp_path}/c.json".split()) == 0
    assert "different settings: temperature 1.0 against 2.0" in capsys.readouterr().err
    assert list(json.loads((tmp_path / "c.json").read_text())["sets"][0]["difference"]) == list(
        "12345678"
    )
    for runs, message in {
        "a": "Name a second",
        "a a@7": "It has steps 0",
        "a none": "not the folder",
    }.items():
        with pytest.raises(InputError, match=message):
            outrider.compare(*(tmp_path / run for run in runs.split()))


def test_commands_that_need_no_model_import_none(tmp_path):
    rows = [{"question": q, "answer": 1, "responses": ["1", "2"]} for q in "abc"]
    (tmp_path / "r.json").write_text(json.dumps(rows))
    script = (
        "import sys; from outrider.cli import main\n"
        "for line in 'eval --responses r.json --out e', 'compare e e', 'report e', 'data r.json':\n"
        "    assert main(line.split()) == 0\n"
        "assert not {'torch', 'transformers', 'sympy', 'sklearn', 'plotly'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("given", [{}, {"samples": 2}])
def test_the_stored_settings_of_responses_give_the_same_result(tmp_path, given):
    rows = [
        {"question": f"{n}", "answer": 1, "step": 5, "responses": ["1", "2"][:n]} for n in (1, 2)
    ]
    (first,) = outrider.evaluate(responses=rows, out=tmp_path / "a", **given)
    assert (first.dataset, first.problems) == ("data", 1 if given else 2)
    assert main(["eval", str(tmp_path / "a/config.toml"), "--out", str(tmp_path / "b")]) == 0
    assert (tmp_path / "b/evals.jsonl").read_text() == (tmp_path / "a/evals.jsonl").read_text()


def test_files_that_each_hold_a_series_are_not_pooled(tmp_path):
    for name, response in ("a", "1"), ("b", "2"):
        rows = [{"question": "q", "answer": 1, "step": n, "response": response} for n in (0, 9)]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    series = outrider.evaluate(responses=tmp_path)
    assert [(e.dataset, e.avg) for e in series] == [("a", 1), ("b", 0)] * 2
