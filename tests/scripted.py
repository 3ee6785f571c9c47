"""Training with a sampler that says what a test tells it to."""

import itertools

import numpy as np
import tiny

from outrider.rollouts.runtime import Runtime
from outrider.training.learner import Learner

TOKENIZER = tiny.make_tokenizer()


class Script:
    """`replies` maps a part of a prompt to the texts that its rollouts get in turn, for ever.

    Texts go to the verifier as they are. Their tokens are what the tiny tokenizer makes of them.
    """

    def __init__(self, monkeypatch, replies):
        self.replies = {key: itertools.cycle(texts) for key, texts in replies.items()}
        self.asked, self.batches, self.texts = [], [], {}
        load_policy, update = Runtime.load_policy, Learner.update

        def loading(runtime, *arguments, **keywords):
            policy = load_policy(runtime, *arguments, **keywords)
            runtime.sampler.generate = self.generate
            return policy

        monkeypatch.setattr(Runtime, "load_policy", loading)
        monkeypatch.setattr(Runtime, "decode", lambda _, each: [self.texts[c] for c in each])
        monkeypatch.setattr(
            Learner, "update", lambda s, b, n: self.batches.append(b) or update(s, b, n)
        )

    def generate(self, queue):
        while queue:
            job = queue.popleft()
            prompt = text_of(job.prompt)
            self.asked.append((prompt, len(job.seeds)))
            texts = next(texts for key, texts in self.replies.items() if key in prompt)
            yield job, [self._completion(next(texts)) for _ in job.seeds]

    def _completion(self, text):
        ids = TOKENIZER.encode(text, add_special_tokens=False)
        self.texts[completion := tiny.completion(np.array([*ids, tiny.EOS]))] = text
        return completion

    def trained(self, step=0):
        """Each group's examples, by its prompt."""
        return {text_of(group[0].prompt): group for group in self.batches[step].groups}


def text_of(tokens):
    return TOKENIZER.decode(tokens).removeprefix("<bos>u ").removesuffix("<turn>a ")


def right(count, of=8):
    return ["so 7."] * count + ["so 9."] * (of - count)
