"""A task of three turns, and a model that has been taught to play it: tool_task.py OUT.

SmolLM2-135M cannot call tools, so it gets Qwen2.5's chat template and a few supervised steps. Each
of its turns begins with a random remark, so that the episodes of a group differ from the start.
"""

import operator
import random
import sys
import time
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, CHATS_PER_STEP = 24, 4
REMARK = (
    ["Well", "So", "Now", "Right", "Good", "Fine", "Okay", "Next"],
    [", I will", ", let me", ", we can", ", I can", ", we should", ", I must"],
    [" work on this.", " go on.", " take a step.", " do this part.", " move on.", " see."],
)
delay = 0.0
"""The seconds for which each tool sleeps."""


def make_tool(name: str, summary: str, operation):
    def function(a: int, b: int) -> int:
        time.sleep(delay)
        return operation(a, b)

    function.__name__ = name
    function.__doc__ = f"{summary}\n\nArgs:\n    a: The first.\n    b: The second."
    return function


TOOLS = [
    make_tool("multiply", "Multiply two integers.", operator.mul),
    make_tool("add", "Add two integers.", operator.add),
    make_tool("subtract", "Subtract two integers.", operator.sub),
    make_tool("divide", "Divide two integers.", operator.floordiv),
    make_tool("remainder", "The remainder of a division.", operator.mod),
]
NEEDED = TOOLS[:2]
"""The tools that the task needs. The others only make the prompt longer."""


def chat(rng: random.Random) -> list[dict]:
    """A question, with the two calls and the answer that solve it."""
    a, b, c = (rng.randrange(12, 100) for _ in range(3))
    messages = [{"role": "user", "content": f"What is {a} times {b}, plus {c}?"}]
    for tool, x, y in zip(NEEDED, (a, a * b), (b, c), strict=True):
        call = {
            "type": "function",
            "function": {"name": tool.__name__, "arguments": {"a": x, "b": y}},
        }
        messages.append({"role": "assistant", "content": remark(rng), "tool_calls": [call]})
        messages.append({"role": "tool", "name": tool.__name__, "content": str(tool(x, y))})
    return [*messages, {"role": "assistant", "content": f"{remark(rng)} It is {a * b + c}."}]


def remark(rng: random.Random) -> str:
    return "".join(map(rng.choice, REMARK))


def rows(count: int) -> list[dict]:
    rng = random.Random(1)
    return [{"prompt": chat(rng)[:1], "mixed": True} for _ in range(count)]


def teach(out: Path) -> None:
    from trl.chat_template_utils import qwen2_5_chat_template

    from outrider.algorithms.losses import Ppo
    from outrider.config.training import TrainConfig
    from outrider.models.hardware import choose_hardware
    from outrider.models.policy import Policy
    from outrider.models.source import inspect_model
    from outrider.training.learner import Learner
    from outrider.types import Batch, Completion, TrainingSample

    source, rng = inspect_model(MODEL), random.Random(0)
    source.tokenizer.chat_template = qwen2_5_chat_template

    def tokens(messages: list[dict], **options: bool) -> np.ndarray:
        return np.array(source.tokenizer.apply_chat_template(messages, NEEDED, **options).input_ids)

    def sample(messages: list[dict]) -> TrainingSample:
        whole, start = tokens(messages)[:-1], len(tokens(messages[:1], add_generation_prompt=True))
        written = np.zeros(len(whole), bool)
        for i in 1, 3, 5:
            begin = len(tokens(messages[:i], add_generation_prompt=True))
            written[begin : len(tokens(messages[: i + 1])) - 1] = True
        zeros = np.zeros(len(whole) - start)
        reply = Completion(whole[start:], zeros, zeros, True, loss_mask=written[start:])
        return TrainingSample(whole[:start], reply, 1.0, sampled_under=whole[:start])

    policy = Policy.load(source, choose_hardware("auto", "auto"), True, train=True)
    config = TrainConfig(
        model=MODEL, data="-", out=out, token_budget=2048, lr=2e-4, steps=STEPS,
        optimizer={"schedule": "cosine"},
    )  # fmt: skip
    learner = Learner(policy, config, Ppo())
    for step in range(1, STEPS + 1):
        samples = [sample(chat(rng)) for _ in range(CHATS_PER_STEP)]
        learner.update(Batch([samples], sum(s.completion.length for s in samples)), step)
    out.mkdir(parents=True)
    policy.save_unsharded(out)


if __name__ == "__main__":
    teach(Path(sys.argv[1]))
