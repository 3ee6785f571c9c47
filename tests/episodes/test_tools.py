"""Calls that fail, the limits of an episode, and the built-in `python`."""

import asyncio
import sys
import threading
import time

import agents
import pytest
from agents import call, chat_model, multiply, play, say  # noqa: F401
from transformers.utils import get_json_schema

import outrider
from outrider import InputError

# ruff: noqa: F811


def misbehave(how: str) -> str:
    """Fail.

    Args:
        how: In which way.
    """
    if how == "raise":
        raise ValueError("no good")
    if how == "exit":
        sys.exit(3)
    while how == "spin":
        pass
    time.sleep(5)
    return "late"


async def misbehave_async(how: str) -> str:
    """Fail.

    Args:
        how: In which way.
    """
    if how == "wait":
        await asyncio.sleep(60)
    return "fine" if how == "not" else misbehave(how)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (call("misbehave", how="raise"), "{'error': 'no good'}"),
        (call("misbehave", how="exit"), "3"),
        (call("misbehave", how="sleep"), "within 0.5 seconds"),
        (call("misbehave", how="spin"), "within 0.5 seconds"),
        (call("misbehave_async", how="raise"), "no good"),
        (call("misbehave_async", how="exit"), "SystemExit"),
        (call("misbehave_async", how="wait"), "within 0.5 seconds"),
        (call("misbehave_async", how="spin"), "within 0.5 seconds"),
        (call("multiply", a=1), "missing 1 required"),
        (call("multiply", a=1, b=2, c=3), "unexpected keyword"),
        (call("<|im_end|>"), "There is no tool < |im_end|>. The tools are multiply"),
        ("<tool_call>\n{'name': multiply}\n</tool_call>", "malformed"),
        ('<tool_call>\n{"name": "multiply", "arguments": [1]}\n</tool_call>', "not an object"),
        ("<tool_call>\n[]\n</tool_call>", "no name"),
    ],
)
def test_a_failed_call_gives_the_model_an_error_and_the_episode_goes_on(play, reply, error):
    replies = [reply, call("misbehave_async", how="not"), "42"]
    tools = [multiply, misbehave, misbehave_async]
    played = play(replies, tools=tools, tool_seconds=0.5, group_size=1)
    assert played.results[0].startswith("{'error': ") and error in played.results[0]
    assert played.results[1] == "fine" and played.rollout.verdict.correct
    counted = [played.metrics[key] for key in ("turns", "tool_calls", "tool_failures")]
    assert counted == [3, 2, 0.5]
    frames = sys._current_frames().values()
    assert not any(f.f_code is misbehave.__code__ and f.f_locals["how"] == "spin" for f in frames)


@pytest.mark.parametrize("workers", [1, 4])
def test_calls_of_different_episodes_run_at_once_up_to_a_limit(play, workers):
    barrier = threading.Barrier(4)

    def meet() -> bool:
        """Wait for three other calls."""
        return barrier.wait(10 if workers > 1 else 0.3) >= 0

    played = play([call("meet"), "42"], tools=[meet], group_size=4, tool_workers=workers)
    assert played.metrics["tool_failures"] == (0 if workers == 4 else 1)


@pytest.mark.parametrize(
    ("limit", "ending", "turns"),
    [
        ({"max_turns": 3}, "turns", 3),
        ({"max_observation_tokens": 200}, "observations", 3),
        ({"max_observation_tokens": 10**6, "max_turns": 99, "max_new_tokens": 3000}, "", 0),
        ({"max_new_tokens": 200}, "tokens", 3),
    ],
    ids=["turns", "observations", "context", "tokens"],
)
def test_a_limit_truncates_the_episode_and_no_result_is_its_answer(play, limit, ending, turns):
    def forever(chat, seed):
        return call("multiply", a=2, b=21)

    def multiply(a: int, b: int) -> str:
        """Multiply.

        Args:
            a: One number.
            b: The other.
        """
        return f"The answer is \\boxed{{{a * b}}}." + "." * 50

    tokenizer = agents.chat_tokenizer("qwen2_5")
    reply = len(tokenizer.encode(forever("", 0))) + 1
    if "max_new_tokens" in limit and ending:
        limit = {"max_new_tokens": 2 * reply + 5}
    played = play(forever, tools=[multiply], **limit)
    rollout, episode = played.rollout, played.episode
    assert not rollout.finished and rollout.verdict.outcome == "no_answer"
    assert episode.messages[-1]["role"] == "assistant" and rollout.written[-1]
    if not ending:
        assert 3900 < len(episode.prompt) + len(rollout.tokens) <= 4096
        return
    assert (episode.ending, episode.turns) == (ending, turns)
    assert rollout.length == (2 * reply + 5 if ending == "tokens" else 3 * reply)
    assert played.metrics["generated_tokens"] == 2 * rollout.length
    assert played.metrics["observation_tokens"] == len(rollout.tokens) - rollout.length > 100
    assert played.metrics["out_of_turns"] == (ending == "turns")


def test_a_long_result_is_shortened_in_the_middle(play):
    played = play([call("say", text="a" * 30 + "b" * 30), "42"], tools=[say], max_result_chars=10)
    assert played.results == ["aaaaa\n[50 characters left out]\nbbbbb"]


def test_a_tools_column_chooses_the_rows_tools(play):
    schema = get_json_schema(say)
    schema["function"]["description"] = "Parrot."
    replies = [call("multiply", a=1, b=2), call("say", text="x"), "42"]
    played = play(replies, tools=[multiply, say], data=[agents.QUESTION | {"tools": [schema]}])
    prompt = agents.chat_tokenizer("qwen2_5").decode(played.episode.prompt)
    assert "Parrot." in prompt and "multiply" not in prompt
    assert "no tool multiply" in played.results[0] and played.results[1] == "x"
    with pytest.raises(InputError, match="row 1 has a schema for say, which neither"):
        play(replies, tools=[multiply], data=[agents.QUESTION | {"tools": [schema]}], out="b")


def test_the_python_tool_runs_in_the_sandbox(play, tmp_path):
    (secret := tmp_path / "secret").write_text("kept")
    programs = {
        "x = 6\nprint('x is', x)\nx * 7": "x is 6\n42",
        "x": "NameError",
        "print(1)\n1 / 0": "1\\nZeroDivisionError: division by zero (line 2)",
        "def f(:": "SyntaxError",
        "y = 1": "printed nothing",
        "while True: pass": "timed out",
        f"open({str(secret)!r}).read()": "PermissionError",
    }
    replies = [*(call("python", code=code) for code in programs), "42"]
    played = play(replies, tools="python", code={"seconds": 0.5}, max_new_tokens=900, group_size=1)
    for result, expected in zip(played.results, programs.values(), strict=True):
        assert expected in result
    assert played.episode.failures == 5


def undocumented(x: int):
    return x


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [undocumented]}, "undocumented needs type hints, and a Google-style"),
        ({"tools": [say, say]}, "2 tools have the name say"),
        ({"tools": [{"name": "say"}]}, "cannot be called"),
        ({"tools": "pyhton"}, "FILE.py:NAME"),
        (
            {"tools": [say], "method": "svs", "group_size": 8},
            "svs cannot train on multi-turn problems: it",
        ),
        (
            {"tools": [say], "method": "psra", "psra": {"generic": True}},
            "psra cannot train on multi",
        ),
        ({"tools": [say], "max_tool_calling_iterations": 2}, "is --max-turns here"),
        (
            {"environment_factory": agents.Echo, "data": [{"answers": 2, "answer": 1}]},
            "has no prompt, and Echo.reset returned none",
        ),
        ({"environment_factory": object}, "has no method `reset`"),
        ({"environment_factory": [agents.Echo, agents.Echo]}, "needs its own name"),
        ({"environment_factory": {"a": agents.Echo}}, "row 1 must name one of a in the column"),
        ({"environment_factory": agents.Echo}, "Echo.reset raised TypeError.*answers"),
    ],
)
def test_what_cannot_work_is_refused(play, settings, message):
    with pytest.raises(InputError, match=message):
        play(["42"], **settings)


def test_a_stored_chat_is_graded_by_the_models_last_message():
    result = {"role": "tool", "content": "\\boxed{42}"}
    chats = [[{"role": "assistant", "content": text}, result] for text in ("", "It is 42.")]
    graded = outrider.grade([{"response": chat, "answer": 42} for chat in chats])
    assert [row["verdict"] for row in graded] == ["no_answer", "correct"]


def test_a_comparison_says_that_only_one_side_had_tools(evaluate, chat_model, monkeypatch):
    agents.script(monkeypatch, ["42"])
    both = {"model": chat_model("qwen2_5"), "data": [agents.QUESTION], "reward": "auto"}
    (comparison,) = outrider.compare(
        evaluate("a", **both), evaluate("b", tools=say, **both)
    ).values()
    assert "tools [] against ['say']" in comparison.caveats[0]


def test_existing_responses_take_no_tools():
    with pytest.raises(InputError, match="need a local --model"):
        outrider.evaluate(responses="responses.jsonl", tools=[say])
