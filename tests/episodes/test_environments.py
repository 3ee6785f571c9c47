"""Environments in TRL's shape and beyond it, with every method, in training and in evaluation."""

import json
import random
import re
import sqlite3

import agents
import pytest
from agents import call, chat_model, play  # noqa: F401
from datasets import Dataset

import outrider
from outrider.cli import main
from outrider.storage import read_rows
from outrider.training.learner import Learner

# ruff: noqa: F811


class Tally:
    """Draws its own task, and scores it."""

    def reset(self, **kwargs) -> str:
        self.total, self.goal = 0, random.randint(1, 999)
        return f"Reach {self.goal}."

    def get_reward(self) -> float:
        return float(self.total == self.goal)

    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total


class SeededTally(Tally):
    def reset(self, seed, goal=None):
        self.total, self.goal = 0, goal or seed % 999 + 1
        return f"Reach {self.goal}."


class Maze:
    def reset(self, **row):
        self.row, self.database = row, sqlite3.connect(":memory:")  # bound to its thread
        return "Find the exit."

    async def get_reward(self):
        return {"score": 0.5, "correct": False}

    def leave(self) -> str:
        """Leave the maze."""
        self.database.execute("select 1")
        raise outrider.EndEpisode


def half_right(chat, seed):
    if "exit" in chat:
        return call("leave")
    if "<tool_response>\n" in chat:
        return "Done."
    return call("add", amount=int(re.findall(r"Reach (\d+)", chat)[-1]) + seed % 2)


@pytest.fixture
def batches(monkeypatch):
    kept, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda s, b, n: kept.append(b) or update(s, b, n))
    return kept


def test_an_environment_may_own_the_data_and_the_reward(chat_model, monkeypatch, tmp_path, batches):
    agents.script(monkeypatch, half_right)
    made = []
    run = outrider.train(
        model=chat_model("qwen2_5"), environment_factory=lambda: made.append(Tally()) or made[-1],
        out=tmp_path / "run", steps=2, prompts_per_step=2, group_size=4, max_new_tokens=99,
    )  # fmt: skip
    assert len(made) == 8
    assert all(0 < step["accuracy"] == step["rewards/Tally"] < 1 for step in run.metrics)
    tokenizer, goals = agents.chat_tokenizer("qwen2_5"), set()
    for sample in batches[0].groups[0]:  # each is trained under the prompt that it was given
        goals.add(goal := int(re.search(r"Reach (\d+)", tokenizer.decode(sample.prompt))[1]))
        amount = sample.completion.episode.messages[1]["content"]
        assert sample.completion.reward == (int(amount) == goal)
    assert len(goals) > 1


def test_rows_choose_their_environment_and_rewards_get_what_trl_gives(play):
    seen = {}

    def reward(prompts, completions, environments, episodes, **kwargs):
        for prompt, completion, each in zip(prompts, completions, environments, strict=True):
            seen[type(each)] = prompt, completion, getattr(each, "row", None)
        return [-0.125 * episode.turns for episode in episodes]

    data = Dataset.from_dict({"environment": ["tally-1", "maze", "maze"], "level": [1, 2, 2]})
    played = play(
        half_right, data=data, environment_factory={"tally-1": Tally, "maze": Maze}, reward=reward,
        prompts_per_step=3, verdict_from=["Tally", "Maze"],
    )  # fmt: skip
    prompt, completion, row = seen[Maze]
    assert prompt == [{"role": "user", "content": "Find the exit."}] and row == {"level": 2}
    assert completion[0]["tool_calls"][0]["function"] == {"name": "leave", "arguments": {}}
    assert [message["role"] for message in seen[Tally][1]] == ["assistant", "tool", "assistant"]
    mazes = [g for g in played.groups if g.problem.columns["environment"] == "maze"]
    assert len(mazes) == 2
    rollout = mazes[0].rollouts[0]
    assert (rollout.reward, rollout.finished, rollout.episode.ending) == (
        0.375,
        True,
        "environment",
    )
    text = agents.chat_tokenizer("qwen2_5").decode(rollout.episode.prompt)
    assert '"leave"' in text and '"add"' not in text and "get_reward" not in text


def test_a_named_built_in_verifier_grades_beside_the_environment(play):
    played = play([call("add", amount=5), "42"], environment_factory=SeededTally, reward="math",
                  data=[agents.QUESTION | {"goal": 5}])  # fmt: skip
    assert played.rollout.reward == 2 and played.rollout.extras == {"math": 1, "SeededTally": 1}


@pytest.mark.parametrize(
    "method", ["dars", "bbg", "grpo+edas", "dapo", "gspo", "rloo", "dr-grpo", "outrider"]
)
def test_methods_train_on_episodes(play, method, batches):
    rows = [{"prompt": "", "level": level} for level in range(3)]
    played = play(
        half_right, data=rows, environment_factory=SeededTally, method=method, steps=2,
        prompts_per_step=4, group_size=4, max_new_tokens=99,
    )  # fmt: skip
    assert played.metrics["grad_norm"] > 0 and played.metrics["turns"] == 2
    assert all(len({r.episode.opening for r in g.rollouts}) == 1 for g in played.groups)
    assert len({g.rollouts[0].episode.opening for g in played.groups}) > 1
    samples = [sample for group in batches[-1].groups for sample in group]
    assert any(s.sampled_under is not None for s in samples) == (method == "outrider")
    tokenizer = agents.chat_tokenizer("qwen2_5")
    for sample in samples:  # the recipe's rehearsed solutions too
        tokens, written = sample.completion.tokens, sample.completion.written
        assert "Reach" in tokenizer.decode(sample.prompt)
        assert "<tool_response>" in tokenizer.decode(tokens[~written])
        assert "<tool_response>" not in tokenizer.decode(tokens[written])
    if method == "dars":
        assert played.metrics["rollouts_per_prompt"] > 4


def test_held_out_tasks_are_told_apart_by_their_rows(play):
    rows = [{"prompt": "Play. ", "goal": goal} for goal in (1, 2, 3, 4)]
    played = play(
        half_right, data=rows[:3], eval_data=rows[2:], environment_factory=SeededTally,
        prompts_per_step=4, eval_samples=2,
    )  # fmt: skip
    assert {group.problem.columns["goal"] for group in played.groups} == {1, 2}


CODE = '''
def double(x: int) -> int:
    """Double a number.

    Args:
        x: The number.
    """
    return 2 * x

class Coach:
    def reset(self, answer):
        self.answer = str(answer)

    def on_reply(self, reply):
        return None if self.answer in reply else "Use the tool."
'''


def test_the_command_line_trains_resumes_evaluates_and_reports(chat_model, monkeypatch, tmp_path):
    agents.script(monkeypatch, ["No idea.", call("double", x=21), "It is 42."])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code.py").write_text(CODE)
    (tmp_path / "data.jsonl").write_text(json.dumps(agents.QUESTION | {"environment": "coach"}))
    both = f"--model {chat_model('qwen2_5')} --data data.jsonl --max-new-tokens 99 "
    both += "--tools code.py:double --environment-factory coach=code.py:Coach"
    main(f"train {both} --out run --steps 1 --prompts-per-step 1 --group-size 2".split())
    main(f"eval {both} --out eval --samples 2".split())
    monkeypatch.chdir(tmp_path.parent)
    main(["train", "--out", str(tmp_path / "run"), "--resume", "--steps", "2"])

    rows = read_rows(tmp_path / "run/rollouts.jsonl")
    (evaluated,) = read_rows(tmp_path / "eval/samples/step-000000-set-1.jsonl")
    assert len(rows) == 2
    for rollout in rows[1]["rollouts"][0], evaluated["rollouts"][0]:
        contents = [message["content"] for message in rollout["episode"]["messages"]]
        assert contents == ["No idea.", "Use the tool.", "", "42", "It is 42."]
        assert (rollout["text"], rollout["verdict"]) == ("It is 42.", "correct")
    for folder in "run", "eval":
        page = (tmp_path / folder / "report.html").read_text()
        assert "[user]\\nUse the tool." in page and "[tool double]\\n42" in page

    (tmp_path / "code.py").write_text(CODE.replace("2 * x", "3 * x"))
    with pytest.raises(outrider.InputError, match="the code of double changed"):
        outrider.train(out=tmp_path / "run", resume=True, steps=3)
    with pytest.raises(outrider.InputError, match="the prompts have changed"):
        outrider.evaluate(out=tmp_path / "eval", resume=True)


NOTES = '''
notes = set()

def write() -> None:
    """Write a note."""
    notes.add(1)

def read() -> int:
    """Count the notes."""
    return len(notes)

def noted(completions):
    return [len(notes)] * len(completions)
'''


def test_tools_and_rewards_from_one_file_share_its_variables(play, tmp_path):
    (file := tmp_path / "notes.py").write_text(NOTES)
    tools = [f"{file}:write", f"{file}:read"]
    played = play([call("write"), call("read"), "Done."], tools=tools, reward=f"{file}:noted")
    assert played.results == ["None", "1"] and played.rollout.reward == 1


def test_an_evaluation_is_graded_again_from_its_episodes_or_played_again(
    evaluate, chat_model, monkeypatch
):
    resets = []
    agents.script(monkeypatch, lambda *a: resets.append("Done" in half_right(*a)) or half_right(*a))
    settings = {"model": chat_model("qwen2_5"), "data": [{"goal": 3}], "max_new_tokens": 99}
    settings |= {"environment_factory": SeededTally, "reward": "auto"}
    first, again = (evaluate(**settings)[0].pass_at for _ in range(2))
    assert first == again and 0 < first[1] < 1 and sum(resets) == 8

    def reached(environments):
        return [float(each.total == 4) for each in environments]

    (other,) = evaluate(**settings | {"reward": reached, "verdict_from": "reached"})
    assert other.pass_at[1] == 1 - first[1] and sum(resets) == 16 and not other.caveats
    (mixed,) = evaluate("mixed", **settings | {"environment_factory": Tally})
    assert "pass@k is not that of one task" in mixed.caveats[0]
