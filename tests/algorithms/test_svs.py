import json

import numpy as np
import pytest
import tiny
from grading import fenced
from same_run import assert_same_run
from scripted import Script, right, text_of

import outrider
from outrider import InputError
from outrider.algorithms.svs.prompts import WORDINGS
from outrider.algorithms.svs.screening import extract, lacks_a_given, objection, with_interface
from outrider.types import Batch, Problem

SVS = {"prompt": "pose {solution}", "fenced": False, "budget": 0, "least_successes": 1}
IN_ORDER = {"more_updates": False}
"""Leaves the groups in the order in which they were sampled."""


def variant(number):
    return f"how much is v{number} of 20 and 30?"


@pytest.fixture
def play(train, monkeypatch):
    def run(replies, originals=("o 3 4?",), svs=None, **settings):
        script = Script(monkeypatch, replies)
        usual = {"method": "svs", "reward": "math", "instruction": "", "group_size": 8, "steps": 1}
        usual |= {"data": [{"question": text, "answer": 7} for text in originals]}
        usual |= {"prompts_per_step": len(originals), "max_new_tokens": 60}
        script.run = train(svs=SVS | (svs or {}), **usual | settings)
        script.metrics = script.run.metrics[0]
        return script

    return run


def every_accuracy(count=8):
    """Variant n is solved n times in 8."""
    return {"pose": list(map(variant, range(count))), **{f"v{n} ": right(n) for n in range(count)}}


def test_sources_lie_in_the_band_and_each_correct_solution_is_asked_about(play):
    def way(n, i):
        return f"way {'abcdefghi'[n]}{'abcdefghi'[i]} gives 7."

    replies = {f"o{n}": [way(n, i) for i in range(n)] + right(0, 8 - n) for n in range(9)}
    script = play({"pose": [""], **replies}, [f"o{n}" for n in range(9)])
    posed = sorted(prompt for prompt, count in script.asked if "pose" in prompt and count == 8)
    assert posed == [f"pose {way(n, i)}" for n in range(1, 5) for i in range(n)]
    assert sorted(script.trained()) == [
        f"o{n}" for n in range(1, 8)
    ]  # and nothing but the originals


def test_a_synthesis_earns_1_in_the_band_and_everything_trains_under_its_own_prompt(play):
    script = play(every_accuracy(9) | {"o ": right(1)}, svs={"syntheses": 9} | IN_ORDER)
    trained = script.trained()
    assert list(trained) == ["o 3 4?", *map(variant, range(1, 8)), "pose so 7."]
    assert [e.advantage > 0 for e in trained["pose so 7."]] == [1 <= n <= 5 for n in range(9)]
    written = [text_of(e.completion.tokens[:-1]) for e in trained["pose so 7."]]
    assert written == list(map(variant, range(9)))
    for n in range(1, 8):
        assert [text_of(e.completion.tokens[:-1]) for e in trained[variant(n)]] == right(n)
    examples = [example for group in trained.values() for example in group]
    assert {example.weight for example in examples} == {1}
    assert script.batches[0].divisor == sum(len(e.completion.tokens) for e in examples)
    funnel = [
        script.metrics[f"svs/{key}"] for key in ("sources", "syntheses", "distinct", "in_band")
    ]
    assert funnel == [1, 9, 9, 5]
    assert script.metrics["accuracy"] == 1 / 8  # of the originals alone
    assert script.metrics["rollouts"] == 8 + 9 + 72


@pytest.mark.parametrize(
    ("minibatches", "svs", "count"), [(1, {}, 3), (2, {}, 6), (2, IN_ORDER, None)]
)
def test_an_enlarged_batch_gets_more_minibatches_of_the_usual_size(play, minibatches, svs, count):
    originals = ["o a", "o b", "o c", "o d"]
    replies = every_accuracy() | {"o a": right(1), "o ": right(6)}
    (batch,) = play(replies, originals, svs, minibatches=minibatches).batches
    assert (len(batch.groups), batch.minibatches) == (4 + 7 + 1, count)
    if count == 3:
        kinds = [text_of(group[0].prompt)[:2] for group in batch.groups]
        assert all({"o ", "ho"} <= set(each) for each in np.array_split(kinds, count))


def test_a_later_part_that_builds_a_new_batch_keeps_the_minibatches(play):
    class Rebuild(outrider.Part):
        def revise(self, batch):
            return Batch(batch.groups, batch.divisor)

    (batch,) = play(every_accuracy() | {"o ": right(1)}, method=["svs", Rebuild]).batches
    assert batch.minibatches == len(batch.groups) == 9


@pytest.mark.parametrize(
    ("wording", "asks", "shots"),
    [({}, "that this solution solves", 4), ({"wording": "invent"}, "Write a new", 2)],
)
def test_the_built_in_prompt_shows_the_solution_and_not_the_problem(wording, asks, shots):
    svs = tiny.make_method("svs", svs=wording).parts["svs"]
    *examples, request = svs._request(SOURCE, SOLUTION)
    assert asks in request["content"] and SOLUTION in request["content"]
    assert not any("Ann" in turn["content"] for turn in (*examples, request))
    assert [turn["role"] for turn in examples] == ["user", "assistant"] * shots


@pytest.mark.parametrize("domain", ["math", "code"])
def test_the_built_in_examples_pass_the_screen(domain):
    source = Problem("What is asked here?", "1000", np.empty(0), domain=domain)
    examples = WORDINGS["reconstruct"][domain].examples
    for solution, problem in zip(examples[::2], examples[1::2], strict=True):
        assert objection(problem, source, solution) is None


@pytest.mark.parametrize(
    ("text", "lacks"),
    [
        ("Pam puts 1200 apples in bags of three times 40.0. How many bags?", False),
        ("Pam puts her apples in bags of 3 times 40. How many bags?", True),
        ("Pam puts 1200 apples in bags of 120. How many bags?", True),
    ],
)
def test_a_reconstruction_needs_the_large_numbers_that_the_solution_was_given(text, lacks):
    original = "Pam, who is 35, puts 1,200 apples in bags of 3 times 40. How many bags?"
    source = Problem(original, "10", np.empty(0), domain="math")
    assert lacks_a_given(text, source, "3 * 40 = 120, and 1200 / 120 = 10.") == lacks


@pytest.mark.parametrize(
    ("settings", "tried"),
    [({}, 1), ({"wording": "invent"}, 2), ({"prompt": "pose {solution}"}, 2)],
    ids=str,
)
def test_only_the_prompt_that_asks_for_the_same_numbers_is_held_to_them(
    play, tmp_path, settings, tried
):
    model = tiny.save_model(tmp_path / "model", "llama", max_position_embeddings=1024)
    replies = {"so 20": [variant(2), "how much is v3 of 21 and 30?"], " v": right(2)}
    replies["o "] = ["so 20 - 13 = 7.", *right(0, 7)]
    svs = {"prompt": None, "examples": []} | settings
    assert play(replies, ["o 20 and 3?"], svs, model=model).metrics["svs/solved"] == tried


def test_accepted_variants_are_a_problem_file_with_their_source(play):
    file = play(every_accuracy() | {"o ": right(1)}).run.path / "method" / "variants.jsonl"
    items = outrider.inspect_data(file).items
    assert [(item.prompt, item.answer) for item in items] == [
        (variant(n), "7") for n in range(1, 6)
    ]
    assert {item.columns["source"] for item in items} == {"o 3 4?"}
    assert variant(3) in (file.parents[1] / "report.html").read_text()


@pytest.mark.parametrize(("merge", "asked", "solved"), [(True, 1, 2), (False, 2, 16)])
def test_identical_solutions_and_variants_cost_once(play, merge, asked, solved):
    replies = {"pose": [variant(2), variant(7)], "v2": right(2), "v7": right(7), "o ": right(2)}
    script = play(replies, svs={"merge_identical": merge})
    assert [sum(key in prompt for prompt, _ in script.asked) for key in ("pose", " v")] == [
        asked,
        solved,
    ]
    assert len(script.batches[0].groups) == 1 + asked + solved
    assert [e.advantage > 0 for e in script.trained()["pose so 7."]] == [True, False] * 4


def test_the_budget_is_kept_and_what_it_leaves_unsolved_is_dropped(play):
    script = play(every_accuracy() | {"o ": right(1)}, svs={"budget": 4})
    assert script.metrics["rollouts"] == 8 + 4 * 8
    assert [e.advantage > 0 for e in script.trained()["pose so 7."]] == [False, True, True]
    assert script.metrics["svs/rejected/left unsolved"] == 5
    assert script.metrics["unscored_rollouts"] == 0


def test_the_budget_reaches_every_source_before_any_twice(play):
    replies = {f"o{n}": [f"{n}{i} so 7." for i in "abcd"] + ["so 9."] * 4 for n in "xyz"}
    script = play({"pose": [""], **replies}, ["ox", "oy", "oz"], svs={"budget": 7})
    posed = [prompt.split()[1] for prompt, _ in script.asked if "pose" in prompt]
    assert (sorted(posed[:3]), len(posed)) == (["xa", "ya", "za"], 4)


def test_bad_variants_get_0_without_being_solved_and_held_out_ones_are_dropped(play):
    held_out = "how much is held out 20 and 30?"
    replies = {"pose": [variant(2), "", "what is 7 plus 0 then?", held_out], "v2": right(2)}
    held = {"eval_data": [{"question": held_out, "answer": 50}], "eval_samples": 1}
    script = play(replies | {"o ": right(1), "held": right(1)}, svs={"syntheses": 4}, **held)
    assert [count for prompt, count in script.asked if "held" in prompt or "plus" in prompt] == [
        1,
        1,
    ]
    assert [e.advantage > 0 for e in script.trained()["pose so 7."]] == [True, False, False]
    assert [evaluation.problems for evaluation in script.run.evaluations] == [1, 1]


def test_a_single_hit_is_not_trained_on(play):
    replies = {"pose": [variant(1), variant(2)], "v1": right(1), "v2": right(2), "o ": right(1)}
    trained = play(replies, svs={"least_successes": 2}).trained()
    assert variant(1) not in trained and len(trained[variant(2)]) == 8
    assert [e.advantage > 0 for e in trained["pose so 7."]] == [False, True] * 4


@pytest.mark.parametrize("other", ["dars", "edas", "bbg"])
def test_other_parts_act_on_solving_groups_only(play, other):
    replies = {"pose": [variant(1), "", "", ""], "v1": right(1), "o ": right(1)}
    trained = play(replies, method=f"svs+{other}", svs=IN_ORDER).trained()
    original, solved, written = ([(e.advantage, e.weight) for e in g] for g in trained.values())
    assert original == solved
    rewards = np.array([1, 0, 0, 0] * 2)
    plain = (rewards - 0.25) / (1 if other == "dars" else rewards.std(ddof=1) + 1e-6)
    np.testing.assert_allclose(written, np.column_stack([plain, np.ones(8)]))
    assert len(solved) == (32 if other == "dars" else 8)
    assert other == "dars" or solved[-1][0] != pytest.approx(-(0.125**0.5), abs=1e-3)


def test_a_run_whose_syntheses_keep_failing_trains_on_and_says_so(play, capsys):
    script = play({"pose": [""], "o ": right(2)}, steps=5)
    assert all(step["trained_rollouts"] == 8 for step in script.run.metrics)
    assert "no usable variant for 5 steps" in capsys.readouterr().err


def test_a_code_variant_keeps_the_interface_and_the_tests(play):
    task = {"prompt": "write add.", "test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}
    attempts = [fenced("def add(a, b): return a + b"), *[fenced("def add(a, b): return 3")] * 3]
    replies = {"pose": ["join two piles of coins.", ""], "add": attempts}
    script = play(replies, data=[task], reward="auto", svs={"merge_identical": True})
    (item,) = outrider.inspect_data(script.run.path / "method" / "variants.jsonl").items
    assert item.prompt == "join two piles of coins.\nDefine `add(a, b)`."
    assert (item.checks.count, item.columns["accuracy"]) == (2, 0.25)
    assert len(script.trained()) == 3


def test_a_task_whose_verifier_needs_the_original_is_refused(train):
    with pytest.raises(InputError, match="svs cannot train on countdown problems: their verifier"):
        train(method="svs", data="task:countdown:validation", reward="countdown")


def test_resume_is_exact_with_the_models_own_variants(train):
    settings = {"method": "svs", "group_size": 8, "steps": 3, "checkpoint_every": 1}
    settings["svs"] = SVS | {
        "screen": False,
        "budget": 3,
        "source_band": (0.1, 0.9),
    }
    whole = train("whole", **settings)
    assert sum(step["svs/in_band"] for step in whole.metrics) > 0
    parts = train("parts", **settings)
    for later in list((parts.path / "checkpoints").iterdir()):
        if later.name.endswith("3"):
            later.rename(parts.path / "lost")
    assert_same_run(whole.path, train("parts", resume=True, **settings).path)
    files = [(run.path / "method" / "variants.jsonl").read_text() for run in (whole, parts)]
    assert files[0] == files[1] and json.loads(files[0].splitlines()[0])["step"] >= 1


SOURCE = Problem("Ann has 3 pens and buys 4 more. How many has she?", "7", np.empty(0))
SOLUTION = "She starts with three pens and then she gets four more, so 3 + 4 = 7."


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("A bus has 10 riders and 3 get off. How many stay?", None),
        ("Compute the sum of 2 and 5 exactly.", None),
        ("ann has 3 pens, and buys 4 more. How many has she ?", "repeats the original"),
        ("She starts with three pens and then she gets four more?", "copies the solution"),
        ("Tom adds 2 + 5 = 7 stones. How many has he?", "copies the solution"),
        ("Tom has 7 stones and drops 0. How many has he?", "states the answer"),
        ("What are 2 and 5 together? The answer is seven.", "states the answer"),
        ("Tom has 2 stones and finds 5 more.", "ill-posed"),
        ("Tom has some stones and finds 5. How many has he?", "ill-posed"),
        ("2 5?", "ill-posed"),
    ],
)
def test_screening(text, reason):
    assert objection(text, SOURCE, SOLUTION) == reason
    assert with_interface(text, SOURCE, SOLUTION) == text


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("<think>```\nno\n```</think>Here:\n```text\nfirst\n```\n```\nsecond\n```", "first"),
        ("```How many?```", "How many?"),
        ("```\nnever closed", None),
        ("no block", None),
    ],
)
def test_the_variant_is_the_first_fenced_block_after_thinking(text, found):
    (rollout,) = tiny.group_of([0]).rollouts
    object.__setattr__(rollout, "text", text)
    assert extract(rollout, opens_thinking=False, fenced=True) == found
