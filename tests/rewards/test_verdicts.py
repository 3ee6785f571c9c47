"""What counts as correct is stated or plain to see, and else nothing is reported."""

import pytest
import tiny
from folders import rows_of
from same_run import assert_same_run

import outrider
from outrider import InputError

HELD_OUT = {"eval_data": tiny.HELD_OUT, "eval_samples": 4, "split_by": ""}


def formatted(completions, **_):
    return [float(place % 4 != 3) for place in range(len(completions))]


def accuracy(completions, **_):
    return [float(place % 4 == 0) for place in range(len(completions))]


def in_turn(*values):
    return lambda completions: [values[place % len(values)] for place in range(len(completions))]


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": [formatted, accuracy]},
        {"reward": [formatted, accuracy], "reward_weights": [0, 1]},
        {"reward": in_turn(1, 2, 5, 3)},
        {"reward": in_turn(0.93, -0.6, -0.9, -0.7)},
        {"reward": in_turn(0, -3, -8, 0)},
        {"reward": in_turn(-1, 0, 1, 1)},
        {"reward": accuracy, "reward_weights": [-1]},
    ],
    ids=["a pair", "a weight of 0", "a judge", "cosine", "length", "three values", "a penalty"],
)
def test_without_verdicts_it_trains_by_reward_and_reports_no_accuracy(train, capsys, settings):
    run = train(**settings, **HELD_OUT)
    assert all(step["accuracy"] is None and step["grad_norm"] > 0 for step in run.metrics)
    assert [(each.pass_at, each.avg) for each in run.evaluations] == [({}, None)] * 2
    assert run.evaluations[0].reward == pytest.approx(run.metrics[0]["reward"])
    out, err = capsys.readouterr()
    assert "pass@1" not in out and err.count("--verdict-") >= 1
    assert "No verdicts" in (run.path / "report.html").read_text()
    with pytest.raises(InputError, match="has no pass@k"):
        outrider.compare(run.path)


@pytest.mark.parametrize(
    ("settings", "printed"),
    [
        ({"reward": accuracy}, "accuracy gives it 1."),
        ({"reward": in_turn(1, -1, -1, -1)}, "<lambda> gives it 1."),
        ({"reward": [formatted, accuracy], "verdict_from": "accuracy"}, "accuracy gives it 1."),
        ({"reward": [formatted, accuracy], "verdict_from": accuracy}, "accuracy gives it 1."),
        ({"reward": in_turn(4, 1, 3, 2), "verdict_threshold": 4}, "gives it 4 or more."),
        (
            {"reward": [formatted, in_turn(*({"score": 3, "correct": not i} for i in range(4)))]},
            "<lambda> says so in its `correct`",
        ),
    ],
)
def test_the_source_of_verdicts_is_printed_and_used(train, capsys, settings, printed):
    run = train(method="dars", dars={"cap": 4}, **settings, **HELD_OUT)
    assert [step["accuracy"] for step in run.metrics] == [0.25] * 2
    assert [each.pass_at[1] for each in run.evaluations] == [0.25] * 2
    assert printed in capsys.readouterr().out


def test_a_built_in_verifier_decides_wherever_it_stands():
    rows = [{"question": "q", "answer": 4, "responses": ["\\boxed{5}", "\\boxed{4}"]}]
    (row,) = outrider.grade(rows, reward=[in_turn(1), "math"])
    assert (row["correct"], row["reward"]) == ([False, True], [1, 2])
    (row,) = outrider.grade(rows, reward=in_turn(0.5, 2))
    assert (row["correct"], row["reward"]) == ([None, None], [0.5, 2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": ["math", in_turn({"score": 1, "correct": True})]}, "each say which"),
        ({"reward": [formatted, accuracy], "verdict_from": "acuracy"}, "Did you mean accuracy"),
        ({"reward": [formatted, accuracy], "verdict_threshold": 1}, "needs --verdict-from"),
        ({"reward": [formatted, in_turn(0.5)], "verdict_from": "<lambda>"}, "--verdict-threshold"),
        ({"reward": in_turn({"score": 1, "correct": "False"})}, "It is True or False"),
    ],
)
def test_an_unclear_source_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        outrider.grade([{"question": "q", "answer": 4, "response": "4"}], **settings)


class Nosy(outrider.Part):
    def shape(self, group, advantages):
        return advantages / (1 + group.successes)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"method": name}
            for name in ("dapo", "dars", "maxrl", "bbg", "edas", "outrider", [Nosy])
        ),
        {"keep_best": 1, **HELD_OUT},
        {"stop_at": 0.5, **HELD_OUT},
    ],
    ids=lambda settings: str(next(iter(settings.items()))),
)
def test_what_needs_verdicts_stops_at_the_first_grades(train, tmp_path, settings):
    with pytest.raises(InputError, match="--verdict-threshold"):
        train(reward=in_turn(1, 2, 5, 3), **settings)
    assert rows_of(tmp_path / "run/metrics.jsonl") == []
    run = train(reward=in_turn(1, 2, 5, 3), verdict_threshold=5, **settings)
    assert run.metrics[0]["accuracy"] == 0.25


def late_credit(completions, trainer_state):
    return in_turn(1, 0, 0.5 * (trainer_state.global_step >= 2), 0)(completions)


def test_verdicts_are_withdrawn_when_a_reward_leaves_0_and_1_and_regained_by_a_threshold(train):
    settings = {"reward": late_credit, "eval_every": 1, "steps": 3, **HELD_OUT}
    assert train(**settings | {"steps": 1}).evaluations[0].pass_at[1] == 0.25
    run = train(resume=True, **settings)
    assert [each.pass_at for each in run.evaluations] == [{}] * 4
    assert [step["accuracy"] for step in run.metrics] == [None] * 3
    assert '"correct"' not in (run.path / run.evaluations[0].samples_file).read_text()
    assert_same_run(run.path, train("whole", **settings).path)
    run = train(resume=True, verdict_threshold=0.5, **settings)
    assert [each.pass_at[1] for each in run.evaluations] == [0.25, 0.25, 0.5, 0.5]


def test_a_method_that_loses_its_verdicts_saves_and_can_go_on(train, tmp_path):
    settings = {"reward": late_credit, "method": "dars", "dars": {"cap": 4}, "steps": 4}
    with pytest.raises(InputError, match=r"dars needs .* \(0, 0.5, 1\)"):
        train(**settings)
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()
    assert train(resume=True, verdict_threshold=1, **settings).metrics[3]["accuracy"] == 0.25


def test_samples_without_a_verdict_qualify_the_result(evaluate):
    (result,) = evaluate(reward=[formatted, in_turn(1, None)], verdict_from="<lambda>")
    assert result.pass_at[1] == 0.5
    assert result.caveats == ["24 of the 48 samples got no verdict, and count as wrong."]


def test_a_column_of_graded_scores_is_no_verdict():
    rows = [{"prompt": "q", "completion": "a", "score": score} for score in (1, 2, 5, 4)]
    assert outrider.evaluate(responses=rows)[0].pass_at == {}
    assert outrider.evaluate(responses=rows, verdict_threshold=4)[0].pass_at[1] == 0.5


@pytest.mark.parametrize("verl", [False, True])
def test_a_function_cannot_change_the_problems(train, verl):
    seen = []

    def as_trl(prompts, tags):
        for prompt, each in zip(prompts, tags, strict=True):
            seen.append((len(prompt), each.pop()))
            prompt.append({"role": "assistant", "content": "mine"})
        return [0] * len(prompts)

    def as_verl(solution_str, extra_info):
        seen.append((1, extra_info["tags"].pop()))
        return 0

    row = {"prompt": [{"role": "user", "content": "a"}], "tags": list(range(99))}
    train(data=[row | {"extra_info": {"tags": row["tags"]}}], reward=as_verl if verl else as_trl)
    assert set(seen) == {(1, 98)}


def test_two_functions_of_one_name_keep_their_metrics(train):
    step = train(reward=[in_turn(0.25), in_turn(2)]).metrics[0]
    assert (step["rewards/<lambda>"], step["rewards/<lambda>_2"]) == (0.25, 2)


def test_a_reward_on_token_ids_never_gets_none():
    with pytest.raises(InputError, match="takes `completion_ids`"):
        outrider.grade([{"question": "q", "response": "a"}], reward=lambda completion_ids: [0])
