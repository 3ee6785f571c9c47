from contextlib import closing

import pytest
from grading import graded

import outrider
from outrider import InputError
from outrider.config.grading import CodeConfig
from outrider.data import gym
from outrider.sandbox.sandbox import Sandbox


def test_only_a_full_score_is_correct_and_an_answer_cannot_act(tmp_path):
    item, *_ = outrider.inspect_data("task:gym/countdown,size=12", quiet=True).items
    touch = f"open({str(tmp_path / 'touched')!r}, 'w')"
    answers = [item.answer, "1 + 1", "((", touch, f"__import__('os').getpid() and {item.answer}"]
    verdicts = graded(item.columns, [f"<answer>{answer}</answer>" for answer in answers])
    assert verdicts == ["correct", "1 + 1", "((", "code in the answer", "code in the answer"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ("1.0", "full credit to nonsense"),
        ("float(entry in answer)", "full credit to a list of guesses"),
        ("0.5", "rejects the task's own answers"),
        ("1 / 0", "rejects the task's own answers"),
    ],
)
def test_a_task_that_cannot_tell_right_from_wrong_is_refused(scorer, message):
    prelude = f"score = lambda answer, entry: {scorer}"
    rows = [{"answer": a, "gym_entry": a, "gym_prelude": prelude} for a in "abc"]
    with closing(Sandbox(CodeConfig())) as sandbox, pytest.raises(InputError, match=message):
        gym._check_scorer("lax", rows, sandbox)
