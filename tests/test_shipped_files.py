"""The files in recipes/, and the studies of the papers' claims in studies/."""

from pathlib import Path

import numpy as np
import pytest
import repertoires
from tiny import group_of, make_method

from outrider.algorithms.method import estimator_of, parts_of
from outrider.algorithms.settings import train_config
from outrider.study.plan import read_plan

ROOT = Path(__file__).parents[1]
PAPERS = ["dars", "bbg", "edas", "svs", "psra"]


@pytest.mark.parametrize("name", [*PAPERS, "dars-breadth"])
def test_a_recipe_needs_only_a_model_data_and_a_folder(name):
    config = train_config(ROOT / f"recipes/{name}.toml", {"model": "-", "data": "-", "out": "-"})
    assert config.uses(name.removesuffix("-breadth"))
    assert estimator_of(parts_of(config).values()) or config.uses("dapo")


@pytest.mark.parametrize("paper", PAPERS)
def test_a_papers_study_has_five_seeds_and_equal_steps(paper, llama, tmp_path, monkeypatch):
    (tmp_path / "studies").symlink_to(ROOT / "studies")
    if paper == "psra":
        repertoires.forged(llama, tmp_path / "runs/dial-strategies")
    monkeypatch.chdir(tmp_path)
    design, entries = read_plan(ROOT / f"studies/{paper}.toml")
    assert {(entry.seeds, entry.budget[0]) for entry in entries} == {(5, "steps")}
    uses = {
        entry.method: train_config(None, entry.settings | {"out": "-"}).uses(paper)
        for entry in entries
    }
    assert any(uses.values()) and not uses[design.baseline]


def test_shuffled_error_classes_give_the_advantages_of_edas_to_other_rollouts():
    methods = ["grpo+edas", f"grpo+{ROOT}/studies/shuffled_edas.py:ShuffledEdas"]
    rarest = []
    for length in range(1, 41):  # each length seeds another shuffle
        group = group_of([1, 0, 0, 0, 0], [length] * 5, [None, "a", "a", "a", "b"])
        plain, shuffled, again = (
            [sample.advantage for sample in make_method(method).credit([group])[0].groups[0]]
            for method in (*methods, methods[1])
        )
        assert shuffled == again and shuffled[0] == plain[0] and np.argmax(plain[1:]) == 3
        assert sorted(shuffled) == pytest.approx(sorted(plain))
        rarest.append(np.argmax(shuffled[1:]))
    assert set(rarest) == {0, 1, 2, 3}
