import json

import numpy as np
import pytest
import repertoires
import tiny
import torch
from same_run import assert_same_run
from scripted import Script, right, text_of

import outrider
from outrider import InputError
from outrider.algorithms.psra import candidates, certification, space
from outrider.algorithms.psra.candidates import choose_instruction
from outrider.algorithms.psra.repertoire import Repertoire
from outrider.models.hidden_states import HiddenStates
from outrider.models.reference import ReferenceModel
from outrider.training.optimizer import Optimizer

ONE_PROBLEM = {"data": [{"question": "q", "answer": 7}], "prompts_per_step": 1, "steps": 1}
ONE_PROBLEM |= {"method": "psra", "reward": "math", "instruction": ""}


@pytest.fixture(scope="module")
def repertoire(model_of, tmp_path_factory):
    return repertoires.forged(model_of("llama"), tmp_path_factory.mktemp("psra") / "repertoire")


@pytest.mark.parametrize("transfer", ["likelihood", "importance"])
@pytest.mark.parametrize(("preservation", "failures"), [(0, False), (0.1, False), (0.1, True)])
def test_transfer_and_preservation_equal_a_naive_gradient(
    train, llama, monkeypatch, transfer, preservation, failures
):
    seen, step = {}, Optimizer.step

    def keep(optimizer, lr):
        seen.update({name: w.grad.clone() for name, w in optimizer.weights.items()})
        return step(optimizer, lr)

    class Keep(outrider.Callback):
        def on_step(self, metrics, groups):
            self.groups = groups

    monkeypatch.setattr(Optimizer, "step", keep)
    psra = {"instructions": ["use a"], "probes": 8, "transfer": transfer}
    psra |= {"transfer_failures": True} if failures else {}
    settings = ONE_PROBLEM | {"reward": tiny.digits, "callbacks": [kept := Keep()]}
    train(**settings, psra=psra | {"preservation": preservation})

    model, (unguided, guided), total = tiny.plain_model(llama), kept.groups, 0
    assert unguided.mixed and guided.mixed

    def logprobs(group, rollout):
        (table,) = tiny.plain_distributions(model, [group.problem.tokens], [rollout.tokens])
        return tiny.chosen(table, rollout.tokens)

    def ppo(now, then, advantage):
        ratio = (now - then.detach()).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()

    for arm in unguided, guided:
        advantages = (arm.rewards - arm.rewards.mean()) / (arm.rewards.std(ddof=1) + 1e-6)
        for rollout, advantage in zip(arm.rollouts, advantages, strict=True):
            plain, as_sampled = logprobs(unguided, rollout), logprobs(arm, rollout)
            if arm is unguided or rollout.reward or failures:
                total += ppo(plain, as_sampled if transfer == "importance" else plain, advantage)
            if arm is guided:
                total += preservation * ppo(as_sampled, as_sampled, advantage)
    (total / sum(len(r.tokens) for arm in kept.groups for r in arm.rollouts)).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(seen, expected, atol=2e-5, rtol=1e-3)


def test_the_budget_goes_to_unmixed_arms_and_those_that_stay_so_are_dropped(train, monkeypatch):
    script = Script(monkeypatch, {"use a": right(1, 2), "use b": right(0), "q": right(0)})
    (metrics,) = train(**ONE_PROBLEM, psra={"instructions": ["use a", "use b"]}).metrics
    assert (metrics["rollouts"], metrics["psra/budget/s1"]) == (3 * 2 + 10, 0)
    ((moved, kept, *_),) = script.batches[0].groups
    assert (text_of(moved.prompt), text_of(moved.sampled_under)) == ("q", "q\nuse a")
    assert (text_of(kept.prompt), kept.weight) == ("q\nuse a", 0.1)


@pytest.mark.parametrize(
    ("control", "rollouts"),
    [
        ({"budget": 0}, 3 * 2),
        ({"strategies": 1}, 2 * 2 + 10),
        ({"allocation": "random"}, 3 * 2 + 10),
        ({"coverage": False, "budget": 30}, 3 * 2 + 3 * 8),
        ({"generic": True, "repertoire": None}, 6 * 2 + 10),
    ],
    ids=str,
)
def test_controls(train, monkeypatch, repertoire, control, rollouts):
    Script(monkeypatch, {"q": right(0)})
    run = train(**ONE_PROBLEM, psra={"repertoire": repertoire} | control)
    assert run.metrics[0]["rollouts"] == rollouts


def test_a_resume_is_exact_and_evaluation_unguided(train, repertoire):
    settings = {"method": "psra+edas", "psra": {"repertoire": repertoire}, "steps": 4}
    settings |= {"eval_data": [{"question": "9"}], "eval_samples": 2, "eval_every": 2}
    whole = train("whole", **settings)
    train("parts", **settings | {"steps": 2})
    assert_same_run(whole.path, train("parts", resume=True, **settings).path)
    assert whole.metrics[-1]["psra/steerability/s2"] < 1  # it never did steer
    assert (
        json.loads((whole.path / whole.evaluations[-1].samples_file).read_text())["prompt"] == "9"
    )
    assert "Strategies at the last step" in (whole.path / "report.html").read_text()


def test_a_repertoire_of_other_weights_is_refused(train, repertoire, model_of):
    with pytest.raises(InputError, match="another base model"):
        train(model=model_of("qwen3"), method="psra", psra={"repertoire": repertoire})


def test_a_model_without_strategies_is_said_to_have_none(train):
    settings = {"data": repertoires.PROBLEMS, "psra": {"discovery": repertoires.DISCOVERY}}
    with pytest.raises(InputError, match="No strategy passed"):
        train(method="psra", **settings)


def test_an_edited_instruction_must_pass_again_and_only_it_is_sampled(train, llama, tmp_path):
    folder = repertoires.forged(llama, tmp_path / "found")
    repertoires.discover(llama, folder)
    stored = set(folder.glob("samples/*"))
    edited = Repertoire.load(folder)
    edited.candidates[0].instruction = "use c"
    edited.save(folder)
    with pytest.raises(InputError, match="s1 has not been certified as it stands"):
        train(method="psra", psra={"repertoire": folder})
    again = outrider.find_strategies(out=folder, resume=True)
    assert len(set(folder.glob("samples/*")) - stored) == 1
    assert [c.certificate.instruction for c in again.candidates] == ["use c", "use b"]
    assert not again.strategies


def test_a_given_instruction_passes_if_it_steers_and_fails_if_not(llama, tmp_path, monkeypatch):
    rare, usual = "aaaaaaaa 7", ["bbbbbbbb 9", "cccccccc 9"]
    # The second key is in the prompts that show the first instruction's exemplars.
    Script(monkeypatch, {"use a": [rare], rare: [rare], "": [rare, *usual * 2]})
    given = {"instructions": ["do well", "use a"]}
    found = repertoires.discover(llama, tmp_path / "out", discovery=repertoires.DISCOVERY | given)
    (strategy,) = found.strategies
    assert (strategy.name, strategy.instruction) == ("s2", "use a")
    assert {exemplar.solution for exemplar in strategy.exemplars} == {rare}
    assert strategy.certificate.occupancy["instruction"] == 1
    assert strategy.certificate.occupancy["unguided"] == pytest.approx(0.2, abs=0.03)
    assert "Of the 2 instructions given" in (tmp_path / "out" / "report.html").read_text()


def test_a_response_that_was_cut_off_is_the_last_choice_of_exemplar(llama, tmp_path, monkeypatch):
    whole, cut = "aaaaa 99", "aaaaaaaaaaaa 99"
    Script(monkeypatch, {"use a": [cut] * 5 + [whole], "": ["bbbbbbbb 99", "cccccccc 99"]})
    given = repertoires.DISCOVERY | {"instructions": ["use a"]}
    found = repertoires.discover(llama, tmp_path / "out", discovery=given, max_new_tokens=16)
    assert {exemplar.solution for exemplar in found.candidates[0].exemplars} == {whole}


def test_instructions_are_not_ignored_by_a_folder_that_has_its_candidates(llama, tmp_path):
    repertoires.discover(llama, tmp_path / "out")
    given = repertoires.DISCOVERY | {"instructions": ["use a"]}
    with pytest.raises(InputError, match=r"discovery\.instructions"):
        repertoires.discover(llama, tmp_path / "out", discovery=given)


@pytest.mark.parametrize("shifts", [[0.6], [0.6, 0]], ids=str)
def test_a_labelled_space_holds_on_new_problems_and_gives_a_placebo_little(shifts):
    rng, problem = np.random.default_rng(0), np.arange(128) // 4
    direction = rng.normal(size=600)

    def responses(shift):
        topics, noise = rng.normal(size=(32, 600))[problem], rng.normal(size=(128, 600))
        return HiddenStates(0.01 * (topics + noise + shift * direction), *[topics[:, :8]] * 3)

    sets = [responses(shift) for shift in (0, 0, *shifts)]
    labels = [0, *range(len(sets) - 1)]
    fitted, points = space.fit_labelled_space(sets, [problem] * len(sets), labels)
    assert np.mean(fitted.components(responses(0.6)) == 1) > 0.95
    assert np.mean(fitted.components(responses(0)) == 0) > 0.8
    assert fitted.points(responses(0.6)).mean(0) == pytest.approx(points[2].mean(0), abs=0.15)


def test_embeddings_equal_plain_hidden_states(llama):
    rng = np.random.default_rng(0)
    pairs = [(tiny.random_tokens(rng, 5), tiny.random_tokens(rng, n)) for n in (9, 3)]
    found = ReferenceModel(tiny.load_policy(llama)).embed(pairs)
    model, outputs = tiny.plain_model(llama), []
    model.model.layers[1].register_forward_hook(lambda *call: outputs.append(call[2][0]))
    for row, (prompt, response) in enumerate(pairs):
        model(torch.tensor([[*prompt, *response]]))
        states = torch.nn.functional.normalize(outputs[-1], dim=1).detach().numpy()
        early, middle, _ = np.split(states[5:], 3)
        assert found.response[row] == pytest.approx(np.r_[early.mean(0), middle.mean(0)], abs=1e-5)
        assert found.prompt_end[row] == pytest.approx(states[4], abs=1e-5)


def test_components_follow_the_method_and_not_the_stronger_topic():
    rng, problem = np.random.default_rng(0), np.arange(200).repeat(8)
    topics = 5 * rng.normal(size=(200, 6))
    method = rng.choice(3, len(problem), p=[0.8, 0.17, 0.03])
    response = np.hstack([topics[problem], 3 * np.eye(3)[method], np.zeros((len(problem), 20))])
    states = HiddenStates(response + 0.3 * rng.normal(size=response.shape), *[topics[problem]] * 3)
    fitted = space.fit_space(states, problem, 12, 0)
    labels = fitted.components(states)
    commonest = {each: np.bincount(method[labels == each]).argmax() for each in set(labels)}
    guessed = np.array([commonest[each] for each in labels])
    assert all((guessed[method == each] == each).mean() > 0.95 for each in range(3))
    refits = candidates.refits(fitted.points(states), problem, 12, 0)
    assert candidates.is_stable(guessed == 2, refits)
    assert not candidates.is_stable(rng.random(len(problem)) < 0.2, refits)


@pytest.mark.parametrize("name", ["Ada", "James", "James's", "Ada's"])
def test_an_instruction_may_not_name_a_person_of_the_problems(name):
    replies = [f"Start from {name} and count up."] * 2 + ["Work backwards."]
    problems = ["Today Ada gives James 3 plums. How many are left?"]
    assert choose_instruction(replies, problems) == "Work backwards."


def test_instructions_merge_by_their_effect_and_not_by_their_words():
    rng, ways = np.random.default_rng(0), np.eye(8)
    moves = {
        "Work forwards from the given amount.": ways[0],
        "Work backwards from the given amount.": ways[1],
        "Undo each event, last one first.": 0.5 * ways[1],
        "Be careful.": 0 * ways[0],
        "Be very careful.": 0 * ways[0],
    }
    instructions, right = dict(enumerate([*moves, "Be careful."])), 0
    for _ in range(100):
        placebo = rng.normal(0, 0.5, (64, 8))
        effects = {
            text: candidates.effect(move + rng.normal(0, 0.5, (64, 8)) - placebo)
            for text, move in moves.items()
        }
        merged = candidates.merge(instructions, effects)
        assert not any({0, 1} <= set(members) for members in merged)
        right += merged == [[0], [1, 2], [3, 5], [4]]
    assert right >= 90  # the weak effect is sometimes lost in the noise


def test_coverage_is_of_the_predicted_mass_that_no_rollout_reached():
    predicted = np.array([[0.5, 0.3, 0.1, 0.1], [0.1, 0.6, 0.2, 0.1]])
    gaps = certification.gap_mass(predicted, np.array([[0, 0], [1, 3]]))
    np.testing.assert_allclose(gaps, [[0, 0.3, 0.1, 0.1], [0.1, 0, 0.2, 0]])
    found = certification.coverage(gaps, [[0], [1, 2]])
    assert found["strategies"] == pytest.approx([0.6 / 0.8, 0.7 / 0.8])
    assert found["random"] == pytest.approx([2 / 4, 3 / 4], abs=0.03)
