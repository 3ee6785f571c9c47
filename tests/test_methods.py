import json
from dataclasses import replace
from itertools import combinations, permutations
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
from same_run import assert_same_run
from tiny import group_of, make_method

import outrider
from outrider import Callback, InputError, Part
from outrider.algorithms.registry import PARTS
from outrider.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
ESTIMATORS = ["grpo", "dr-grpo", "rloo", "reinforce", "w-reinforce"]
ESTIMATORS += ["maxrl", "graded-maxrl", "pass-at-k"]
REFUSED = [*combinations(ESTIMATORS, 2), ("dapo", "dars"), ("dapo", "bbg"), ("gspo", "cispo")]
REFUSED += [("dapo", "psra"), ("dars", "psra"), ("svs", "psra")]
REFUSED += [(explorer, "second-chance") for explorer in ("dapo", "dars", "psra")]
# A random model has no strategies to find, and writes no fenced block.
FOR_A_RANDOM_MODEL = {
    "psra": {"instructions": ["a"], "probes": 8, "budget": 0},
    "svs": {"prompt": "{solution}", "fenced": False, "screen": False},
}
ALLOWED = [*PARTS, *("+".join(pair) for pair in combinations(PARTS, 2) if pair not in REFUSED)]


def one_in_four(completions):
    """Every group is mixed and hard, so that every method has something to train."""
    return [
        {"score": 1.5 if i % 4 == 0 else len(text) / 100, "error_class": text[:1].isdigit()}
        for i, text in enumerate(completions)
    ]


@pytest.mark.parametrize("method", ALLOWED)
def test_every_method_and_pair_trains_and_resumes_exactly(train, method):
    settings = {
        "method": method,
        "verdict_threshold": 1,
        "reward": one_in_four,
        "prompts_per_step": 2,
        "epochs": 2,
    }
    settings |= {"group_size": 8, "max_new_tokens": 4, "quiet": True}
    settings |= {name: table for name, table in FOR_A_RANDOM_MODEL.items() if name in method}
    whole = train("whole", **settings)
    assert all(step["grad_norm"] > 0 for step in whole.metrics)
    train("parts", steps=1, **settings)
    assert_same_run(whole.path, train("parts", resume=True, **settings).path)


@pytest.mark.parametrize("pair", REFUSED, ids="+".join)
def test_a_pair_that_makes_no_sense_is_refused_with_the_reason(pair):
    with pytest.raises(InputError, match=r"do not combine: \w+"):
        make_method("+".join(pair))


@pytest.mark.parametrize("names", [("dars", "bbg", "edas"), ("gspo", "dapo", "dr-grpo")])
def test_the_order_of_names_does_not_matter(names):
    assert len({make_method("+".join(order)).describe() for order in permutations(names)}) == 1


def test_what_parts_imply_for_each_other():
    assert "Dars(schedule='hw', cap=64, std=True)" in make_method("grpo+dars").describe()
    assert "WReinforce(positive=0.3)" in make_method("dars+bbg").describe()
    assert make_method("dapo+gspo").config.loss.clip_high == 4e-4
    assert make_method("dapo+dr-grpo").config.loss.average == "token"
    with pytest.raises(InputError, match="--group-size 4 must exceed"):
        make_method("pass-at-k", group_size=4)


@pytest.mark.parametrize("method", [method for method in ALLOWED if "psra" not in method])
def test_credit_does_not_depend_on_the_order_of_rollouts_or_groups(method):
    rng = np.random.default_rng(0)
    groups = [
        group_of(rng.uniform(-1, 1.6, n), list(rng.integers(1, 11, n)), list(rng.integers(0, 3, n)))
        for n in (1, 4, 8, 8, 19)
    ]
    shuffled = [replace(g, rollouts=list(rng.permutation(g.rollouts))) for g in reversed(groups)]

    def credit(groups):
        made = make_method(method, max_new_tokens=10)
        if "rehearsal" in made.parts:
            made.parts["rehearsal"].start(Mock(step=1, recall=lambda name: []))
        batch, _ = made.credit(groups)
        examples = (example for group in batch.groups for example in group)
        return {id(e.completion.tokens): e.advantage * e.weight / batch.divisor for e in examples}

    assert credit(shuffled) == pytest.approx(credit(groups))
    assert any(credit(groups).values())


def test_the_high_entropy_example_masks_all_but_its_share():
    group = group_of([1, 0], lengths=[4, 6])
    entropies = [0, 9, 1, 2], [3, 4, 8, 5, 6, 7]
    for rollout, values in zip(group.rollouts, entropies, strict=True):
        rollout.entropies[:] = values
    batch, _ = make_method(f"dapo+{EXAMPLES}/high_entropy.py:HighEntropy").credit([group])
    assert [e.weight.tolist() for e in batch.groups[0]] == [[0, 1, 0, 0], [0, 0, 1, 0, 0, 0]]
    assert batch.divisor == 2


def test_the_examples_combine_take_flags_and_resume_from_the_command_line(llama, tmp_path, capsys):
    method = f"{EXAMPLES}/retry.py:Retry+{EXAMPLES}/high_entropy.py:HighEntropy"
    flags = f"train --model {llama} --data task:word-problems --method {method} --group-size 2"
    flags += f" --reward {tiny.__file__}:digits --max-new-tokens 4 --prompts-per-step 6"
    flags += " --high-entropy.share 0.5 --retry.rounds=2 --out"
    assert main(f"{flags} {tmp_path}/whole --steps 2".split()) == 0
    assert main(f"{flags} {tmp_path}/parts --steps 1".split()) == 0
    assert main(f"train --out {tmp_path}/parts --resume --steps 2".split()) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    first, last = map(json.loads, (tmp_path / "whole/metrics.jsonl").read_text().splitlines())
    assert 0 < first["retry/rescued"] < last["retry/rescued"]
    assert "Retry(rounds=2)" in capsys.readouterr().out
    assert main(f"{flags} {tmp_path}/typo --retry.round 1".split()) == 2
    assert "Did you mean retry.rounds?" in capsys.readouterr().err


def test_a_class_from_python_sets_per_token_advantages(train):
    class FirstTokenOnly(Part):
        scale: float

        def revise(self, batch):
            def first(e):
                return replace(e, advantage=self.scale * (np.arange(len(e.completion.tokens)) == 0))

            return replace(batch, groups=[list(map(first, group)) for group in batch.groups])

    settings = {"first_token_only": {"scale": 3}, "loss": {"average": "max-length"}}
    (metrics,) = train(method=["rloo", FirstTokenOnly], steps=1, **settings).metrics
    assert metrics["loss"] == pytest.approx(-3 / 8)
    with pytest.raises(InputError, match=r"--first-token-only\.scale is required"):
        train("other", method=FirstTokenOnly)


def test_a_part_that_gives_the_wrong_number_of_values_is_named():
    class Short(Part):
        def advantages(self, group):
            return [1.0]

    with pytest.raises(InputError, match=r"Short\.\w+ must give 2 finite numbers"):
        make_method(Short).credit([group_of([1, 0])])


def test_state_that_cannot_be_saved_is_refused_before_training(train, tmp_path):
    class Hoarder(Part):
        def state_dict(self):
            return {"seen": set()}

    with pytest.raises(InputError, match="state_dict must hold JSON"):
        train(method=Hoarder)
    assert not (tmp_path / "run").exists()


def test_callbacks_see_the_run_and_can_end_it(train):
    events = []

    class Validator(Callback):
        def on_step(self, metrics, groups):
            events.append(("step", metrics["step"], len(groups)))
            return metrics["step"] == 2

        def on_evaluation(self, evaluation):
            events.append(("evaluation", evaluation.step))

        def on_checkpoint(self, folder):
            events.append(folder.name)

    run = train(steps=9, eval_data=[{"question": "x"}], callbacks=[Validator()])
    assert events == [
        ("evaluation", 0),
        ("step", 1, 3),
        ("step", 2, 3),
        "step-000002",
        ("evaluation", 2),
    ]
    assert (run.model / "model.safetensors").exists()


def test_training_stops_when_validation_levels_off(train):
    scores = iter([0.1, 0.3, 0.2, 0.5, 0.5, 0.4, 0.9])

    def reward(prompts):
        correct = round(10 * next(scores)) if prompts[0] == "x" else 1
        return [i < correct for i in range(len(prompts))]

    settings = {"eval_data": [{"question": "x"}], "eval_every": 1, "eval_samples": 10}
    run = train(steps=9, patience=2, reward=reward, **settings)
    assert len(run.metrics) == 5
    assert len(outrider.train(out=run.path, resume=True, reward=reward).metrics) == 5


def test_a_run_stops_at_a_pass_at_1_and_goes_on_without_it(train):
    settings = {"steps": 8, "lr": 1e-2, "eval_every": 1, "eval_data": [{"question": "9"}]}
    whole = train("whole", **settings)
    scores = [evaluation.pass_at[1] for evaluation in whole.evaluations]
    goal = max(scores[1:5])
    stopped = train("parts", stop_at=goal, **settings)
    assert len(stopped.metrics) == scores.index(goal, 1)
    assert train("parts", resume=True, **settings).metrics == stopped.metrics
    train("parts", resume=True, stop_at=None, **settings)
    assert_same_run(whole.path, stopped.path)


def test_warm_up_then_cosine(train):
    run = train(steps=5, lr=1e-3, optimizer={"warmup_steps": 2, "schedule": "cosine"})
    assert [1000 * step["lr"] for step in run.metrics] == pytest.approx([0.5, 1, 1, 0.75, 0.25])
