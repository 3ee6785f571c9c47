"""Where responses end: at the chat template's end of turn, and at stop strings."""

import json
from contextlib import suppress

import pytest
import repertoires
import tiny

import outrider


class Keep(outrider.Callback):
    def __init__(self):
        self.rollouts = []

    def on_step(self, metrics, groups):
        self.rollouts += [rollout for group in groups for rollout in group.rollouts]


@pytest.fixture
def base_with_template(tmp_path):
    """A model whose template ends a reply with a special token that is not an end token."""
    folder, tokenizer = tiny.save_model(tmp_path / "base"), tiny.make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.save_pretrained(folder)
    return folder


def ends_at_turn(train, **settings):
    keep = Keep()
    train(callbacks=[keep], **{"steps": 1, "group_size": 32} | settings)
    with_turn = [each for each in keep.rollouts if tiny.TURN in each.tokens]
    assert with_turn
    return all(each.finished and "<turn>" not in each.text for each in with_turn)


def test_the_end_of_the_templates_turn_ends_a_response(train, base_with_template):
    assert ends_at_turn(train, model=base_with_template)
    assert not ends_at_turn(train, out="off", model=base_with_template, end_at_turn=False)
    assert not ends_at_turn(train, out="text", model=base_with_template, chat_template=False)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_stop_string_ends_rollouts_and_evaluations_and_is_hidden_from_rewards(train, fast_path):
    keep, seen = Keep(), []

    def reward(completions):
        seen.extend(completions)
        return tiny.digits(completions)

    run = train(
        reward=reward, stop=["7", "a"], eval_data=tiny.HELD_OUT[:1], eval_samples=16,
        group_size=16, fast_path=fast_path, callbacks=[keep],
    )  # fmt: skip
    ids = {tiny.VOCABULARY.index(each) for each in "7a"}
    stopped = [each for each in keep.rollouts if ids & set(each.tokens)]
    assert stopped and all(each.finished and not ids & set(each.tokens[:-1]) for each in stopped)
    rows = (run.path / run.evaluations[-1].samples_file).read_text().splitlines()
    evaluated = [each["text"] for row in rows for each in json.loads(row)["rollouts"]]
    assert evaluated and not set("7a") & set("".join(seen + evaluated))
    assert max(step["logprob_gap"] for step in run.metrics) < 1e-4


def test_a_stop_string_also_ends_what_svs_and_psra_sample_for_themselves(train, tmp_path):
    keep, seven = Keep(), tiny.VOCABULARY.index("7")
    svs = {"prompt": "pose {solution}", "fenced": False, "screen": False, "least_successes": 1}
    settings = {"stop": ["7"], "steps": 1, "group_size": 8, "max_new_tokens": 12}
    train(method="svs", svs=svs, callbacks=[keep], **settings)
    assert len(keep.rollouts) > 3 * 8 and any(seven in each.tokens for each in keep.rollouts)
    assert not any(seven in each.tokens[:-1] for each in keep.rollouts)

    psra = {"discovery": repertoires.DISCOVERY}
    with suppress(outrider.InputError):  # a random model has no strategies to find
        train("psra", method="psra", psra=psra, data=repertoires.PROBLEMS, **settings)
    files = list((tmp_path / "psra").rglob("samples/*.json"))
    rows = [row[0] for file in files for row in json.loads(file.read_text())["rows"]]
    assert any(row[-1] == seven for row in rows) and not any(seven in row[:-1] for row in rows)
