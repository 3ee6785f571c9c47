"""A stored result is reused only if all that made it is the same."""

import datetime
import shutil
import sys

import pytest
import repertoires
import tiny
import transformers
from folders import snapshot
from same_run import assert_same_run

import outrider
from outrider import InputError
from outrider.inference.engine import FastSampler

HELD_OUT = {"eval_data": tiny.HELD_OUT, "eval_samples": 4, "split_by": ""}


def constant(value):
    return f"def reward(completions):\n    return [{value}] * len(completions)\n"


@pytest.fixture
def sampled(monkeypatch):
    """The sizes of the sampler's jobs."""
    sizes, generate = [], FastSampler.generate

    def counting(sampler, queue):
        sizes.extend(len(job.seeds) for job in queue)
        return generate(sampler, queue)

    monkeypatch.setattr(FastSampler, "generate", counting)
    return sizes


def test_an_edited_reward_grades_the_stored_text_again(evaluate, tmp_path, sampled, capsys):
    file = tmp_path / "mine.py"
    file.write_text(constant(1))
    assert evaluate(reward=f"{file}:reward")[0].avg == 1
    file.write_text(constant(0))
    sampled.clear()
    (result,) = evaluate(reward=f"{file}:reward", samples=12)
    assert (result.avg, result.samples, sum(sampled)) == (0, 12, 6 * 4)
    assert "reused 48 stored samples, and graded them again" in capsys.readouterr().out


def test_so_does_a_change_in_what_the_reward_reads(evaluate, tmp_path):
    def reward(completion_ids):
        return [len(ids) <= int((tmp_path / "limit").read_text()) for ids in completion_ids]

    (tmp_path / "limit").write_text("8")
    assert evaluate(reward=reward)[0].avg == 1
    (tmp_path / "limit").write_text("7")
    assert 0 < evaluate(reward=reward)[0].avg == evaluate("fresh", reward=reward)[0].avg < 1


def test_so_do_new_hidden_tests(evaluate, monkeypatch, capsys):
    code = "```python\ndef f(x):\n    return 1\n```"
    monkeypatch.setattr(
        "outrider.rollouts.runtime.Runtime.decode", lambda _, each: [code] * len(each)
    )
    task = {"prompt": "write f(x)", "test_list": ["assert f(1) == 1"]}
    assert evaluate(data=[task], reward="code", samples=2)[0].avg == 1
    assert evaluate(data=[task], reward="code", samples=2)[0].avg == 1
    assert "reused 2 stored samples\n" in capsys.readouterr().out
    task["test_list"].append("assert f(2) == 4")
    assert evaluate(data=[task], reward="code", samples=2)[0].avg == 0


def test_another_prompt_or_one_other_weight_is_refused_and_nothing_is_lost(evaluate, tmp_path):
    def chats(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "q"}]
        return {"data": [{"prompt": messages}], "reward": lambda prompts: [1] * len(prompts)}

    model = tiny.save_model(tmp_path / "model")
    evaluate(model=model, **chats("a"))
    before = snapshot(tmp_path / "eval")
    with pytest.raises(InputError, match="the prompts have changed"):
        evaluate(model=model, **chats("b"))
    nudged = tiny.plain_model(model)
    nudged.model.norm.weight.data[3] += 1e-4
    nudged.save_pretrained(model)
    with pytest.raises(InputError, match="the model has changed"):
        evaluate(model=model, **chats("a"))
    assert snapshot(tmp_path / "eval") == before


def by_key(completions, answer):
    return [key == "right" for key in answer]


def keyed(answer, **columns):
    return [{"question": f"x {i}", "answer": answer, **columns} for i in range(4)]


class Crash(outrider.Callback):
    def on_evaluation(self, evaluation):
        raise KeyboardInterrupt


def test_a_key_corrected_before_the_first_step_shows_no_gain(train, sampled, capsys):
    settings = {"reward": by_key, "data": [{"question": "t", "answer": "right"}], "eval_samples": 4}
    with pytest.raises(KeyboardInterrupt):
        train(eval_data=keyed("wrong"), callbacks=[Crash()], **settings)
    run = train(eval_data=keyed("right"), resume=True, **settings)
    assert [each.pass_at[1] for each in run.evaluations] == [1, 1]
    assert "reused 16 stored samples, and graded them again" in capsys.readouterr().out


def test_nor_is_the_baseline_of_another_model_taken_over(train, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        train(model=model, callbacks=[Crash()], **HELD_OUT)
    tiny.save_model(model, initializer_range=0.5)
    run = train(model=model, resume=True, **HELD_OUT)
    assert_same_run(run.path, train("fresh", model=model, **HELD_OUT).path)


SOURCE = """
import re, functools
import {helper}
LIMIT = 2
WORDS = {{"a": re.compile("x")}}
def count(text):
    return sum(map(str.isdigit, text))
class Judge:
    def __init__(self, least):
        self.least = least
    def __call__(self, completions):
        import {late}
        least = LIMIT + self.least + len(WORDS) - 1
        return [count(c) * {helper}.scale() >= least for c in completions]
reward = functools.partial(Judge(0))
"""


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mine", "LIMIT = 2", "LIMIT = 3"),
        ("mine", '"x"', '"y"'),
        ("mine", "isdigit", "isalpha"),
        ("mine", "Judge(0)", "Judge(1)"),
        ("mine", ">=", ">"),
        ("helper", "1", "2"),
        ("late", "1", "2"),
    ],
)
def test_a_resume_refuses_changed_code_unless_told(train, tmp_path, monkeypatch, file, old, new):
    names = {each: f"{each}_{tmp_path.name}" for each in ("mine", "helper", "late")}
    paths = {each: tmp_path / f"{name}.py" for each, name in names.items()}
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    paths["mine"].write_text(SOURCE.format(**names))
    for each in "helper", "late":
        paths[each].write_text("def scale():\n    return 1\n")
    settings = {"reward": f"{paths['mine']}:reward", "resume": True, **HELD_OUT}
    train(steps=1, **settings)
    paths["mine"].write_text(f"# a remark\n{paths['mine'].read_text()}\nSTEPS = 9\n")
    train(steps=2, **settings)

    paths[file].write_text(paths[file].read_text().replace(old, new))
    monkeypatch.delitem(sys.modules, names["helper"])
    with pytest.raises(InputError, match=r"the code of reward changed.*--accept-changes"):
        train(steps=3, **settings)
    run = train(steps=3, accept_changes=True, **settings)
    assert run.evaluations[0] == train("fresh", steps=1, **settings).evaluations[0]
    assert "The grading changed after step 2" in (run.path / "report.html").read_text()


def test_a_resume_refuses_other_columns_and_a_changed_method(train, tmp_path):
    file = tmp_path / "method.py"
    source = "import outrider\nclass Mine(outrider.Part):\n  def shape(self, g, a): return a * 2"
    file.write_text(source)
    settings = {"method": f"{file}:Mine", "resume": True}
    train(data=keyed("a", level=1), steps=1, **settings)
    train(data=keyed("a", level=1), steps=2, **settings)
    with pytest.raises(InputError, match="a column of --data changed"):
        train(data=keyed("a", level=2), steps=3, **settings)
    file.write_text(source.replace("* 2", "* 3"))
    with pytest.raises(InputError, match="the code of Mine changed"):
        train(data=keyed("a", level=1), steps=3, **settings)


def test_adapters_are_never_merged_into_another_base(train, evaluate, tmp_path):
    base = tiny.save_model(tmp_path / "base")
    run = train(model=base, lora={"rank": 2})
    original, before = shutil.copytree(base, tmp_path / "original"), snapshot(run.path)
    tiny.save_model(base, initializer_range=0.1)
    for attempt in (
        lambda: train(model=base, lora={"rank": 2}, resume=True, steps=3),
        lambda: outrider.export(run.path, out=tmp_path / "exported"),
        lambda: evaluate(model=run.path / "adapter"),
        lambda: evaluate(model=run.path),
    ):
        with pytest.raises(InputError, match=r"does not have the weights that .* began from"):
            attempt()
    assert snapshot(run.path) == before
    exported = outrider.export(run.path, out=tmp_path / "exported", base_model=original)
    assert (exported / "model.safetensors").read_bytes() == before[run.model / "model.safetensors"][
        0
    ]
    assert len(train(model=original, lora={"rank": 2}, resume=True, steps=3).metrics) == 3


def test_a_run_keeps_to_its_commit_on_the_hub(train, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(commit, spread):
        tiny.save_model(repository / "snapshots" / commit, initializer_range=spread)
        (repository / "refs" / "main").write_text(commit)

    settings = {"model": "owner/tiny", "lora": {"rank": 2}}
    publish("a" * 40, 0.15)
    whole = train("whole", steps=3, **settings)
    train(**settings)
    publish("b" * 40, 0.3)
    assert_same_run(whole.path, train(resume=True, steps=3, **settings).path)


def test_a_template_that_prints_the_date_resumes_on_another_day(
    train, tmp_path, monkeypatch, capsys
):
    model, tokenizer = tiny.save_model(tmp_path / "model"), tiny.make_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %m') }}" + tiny.CHAT_TEMPLATE
    tokenizer.save_pretrained(model)
    whole = train("whole", model=model, steps=3)
    train(model=model)

    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls):
            return datetime.datetime.now() + datetime.timedelta(days=1)

    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", Tomorrow)
    assert_same_run(whole.path, train(model=model, steps=3, resume=True).path)
    outrider.inspect_data(keyed("1"), model=model, max_new_tokens=8, template_date="2031-07-04")
    assert "04 07<bos>" in capsys.readouterr().out
    # The stored date wins over today's.
    later = {"model": model, "template_date": "2031-07-04"}
    train("dated", **later)
    resumed = train("dated", model=model, steps=3, resume=True)
    assert_same_run(train("dated whole", steps=3, **later).path, resumed.path)


def test_discovery_grades_its_stored_samples_again(llama, tmp_path, sampled):
    file = tmp_path / "mine.py"
    for value in 1, 0:
        file.write_text(constant(value))
        sampled.clear()
        found = repertoires.discover(llama, tmp_path / "found", reward=f"{file}:reward")
        assert found.findings["unguided_accuracy"] == value
    assert sampled == []


def test_verdicts_return_once_what_the_reward_reads_is_mended(evaluate, tmp_path):
    def reward(completions):
        return [float((tmp_path / "score").read_text())] * len(completions)

    for score, expected in ("0.5", None), ("1", 1):
        (tmp_path / "score").write_text(score)
        assert evaluate(reward=reward)[0].avg == expected
