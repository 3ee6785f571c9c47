"""Models, environments and a scripted sampler for the tests of episodes."""

import functools
import json
import time
from importlib.resources import files

import numpy as np
import pytest
import tiny
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import outrider
from outrider.inference.engine import FastSampler
from outrider.types import Completion

ENDS = [tiny.EOS, tiny.TURN, *range(41, 46)]
"""So many end tokens that a random model ends a turn after a few tokens."""
CHATML = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>"]
QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
QWEN_TAGS += ["<think>", "</think>"]


def save_talker(folder, family="llama"):
    """A random model that plays real episodes with `Echo`."""
    return tiny.save_model(folder, family, eos_token_id=ENDS)


class Echo:
    """Answers as many replies as the row says, with a text that depends on the reply."""

    def reset(self, answers, seed):
        self.left = answers
        return f" {seed % 7}" * (answers % 2)

    def on_reply(self, reply):
        time.sleep(0)  # which a test may make longer
        self.left -= 1
        return f"no {reply[::-1]}" if self.left >= 0 else None


ECHO_ROWS = [{"question": f"{i} + {i} =", "answers": i % 4} for i in range(8)]


def template(name):
    pytest.importorskip("trl")
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def chat_tokenizer(name):
    """A small byte-level BPE with one of the chat templates that TRL ships."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([template("qwen3"), template("llama3_2")], trainer)
    special = LLAMA if "llama" in name else CHATML
    core.add_special_tokens(special)
    if "qwen" in name:  # as in Qwen's own tokenizers, these are added tokens and not special
        core.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in QWEN_TAGS])
    ends = {"eos_token": special[0], "bos_token": special[-1] if "llama" in name else None}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template(name), **ends)


def save_chat_model(folder, name="qwen2_5"):
    tokenizer = chat_tokenizer(name)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    tiny.save_model(folder, eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)
    return str(folder)


def call(name, **arguments):
    """A call as Qwen2.5 writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script(monkeypatch, policy, name="qwen2_5"):
    """Make the sampler write `policy(chat so far, seed)`, or the replies of a list in turn."""
    tokenizer = chat_tokenizer(name)

    def steps(sampler, queue):
        while queue:
            job = queue.popleft()
            chat = tokenizer.decode(job.prompt)
            turn = chat.count("assistant<|end_header_id|>") + chat.count("<|im_start|>assistant")
            text = policy(chat, int(job.seeds[0])) if callable(policy) else policy[turn - 1]
            ids = np.array([*tokenizer.encode(text), tokenizer.eos_token_id], np.int32)
            kept = ids[: job.max_tokens]
            zeros = np.zeros(len(kept), np.float32)
            yield [(job, [Completion(kept, zeros, zeros, len(kept) == len(ids))])]

    monkeypatch.setattr(FastSampler, "steps", steps)


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a * b


def say(text: str) -> str:
    """Return the text.

    Args:
        text: The text.
    """
    return text


class Played(outrider.Callback):
    """Keeps the last step's metrics, groups and first rollout."""

    def on_step(self, metrics, groups):
        self.metrics, self.groups = metrics, groups
        self.rollout = (groups[0].rollouts + groups[0].unscored)[0]
        self.episode = self.rollout.episode
        self.results = [m["content"] for m in self.episode.messages if m["role"] != "assistant"]


QUESTION = {"prompt": [{"role": "user", "content": "What is 6 times 7?"}], "answer": 42}


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return functools.cache(lambda name: save_chat_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def play(train, chat_model, monkeypatch):
    """Train one step with a scripted model, and return what was `Played`."""

    def run(replies, template="qwen2_5", **settings):
        script(monkeypatch, replies, template)
        usual = {"model": chat_model(template), "data": [QUESTION], "reward": "auto", "steps": 1}
        usual |= {"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 400, "instruction": ""}
        train(callbacks=[played := Played()], **usual | settings)
        return played

    return run
