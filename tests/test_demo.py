"""The demo's script, on a tiny model."""

import runpy
import sys
from pathlib import Path

import tiny
import tomli_w

import outrider
from outrider.storage import read_rows, read_toml

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_the_demo_reports_both_methods_and_repeats_no_work(tmp_path, monkeypatch, capsys):
    model = tiny.save_model(tmp_path / "model", "llama", max_position_embeddings=1024)
    small = {"model": str(model), "few_shot": [], "max_new_tokens": 3, "prompts_per_step": 2}
    (file := tmp_path / "demo.toml").write_text(
        tomli_w.dumps(read_toml(DEMO.with_suffix(".toml")) | small | {"device": "cpu"})
    )
    main = runpy.run_path(str(DEMO))["main"]
    main.__globals__["SETTINGS"] = file
    main.__globals__["EVALUATION"].update(limit=3, samples=2, device="cpu")
    for settings in main.__globals__["METHODS"].values():
        settings["steps"] = 2
    monkeypatch.setattr(sys, "argv", ["demo.py", "--out", str(out := tmp_path / "out")])

    def steps():
        return [read_rows(each) for each in sorted(out.glob("training/*/metrics.jsonl"))]

    main()
    first = steps()
    assert [["rehearsal/solutions" in row for row in run] for run in first] == [
        [False, False],
        [True, True],
    ]
    ours = outrider.compare(out / "base", out / "outrider", quiet=True)["task:word-problems:test"]
    assert f"and {ours.after[2]:.1%} with the recipe" in capsys.readouterr().out
    assert all(name in (out / "report.html").read_text() for name in ("grpo", "against base"))
    main()
    assert steps() == first
