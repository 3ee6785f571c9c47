"""The rules of one episode, from its prompt to its last reply."""

import re
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from outrider.config.episodes import EMPTY_PROMPT
from outrider.config.sampling import SamplingParams
from outrider.data.column_mapping import RawExample
from outrider.episodes.chat_format import ChatFormat
from outrider.episodes.environment import Answer, error_message
from outrider.episodes.toolbox import Toolbox, schema_name
from outrider.errors import InputError, first_line
from outrider.inference.base import Job, derive_seeds
from outrider.inference.stop_strings import before_stop
from outrider.rewards.reasoning import reply_to
from outrider.rewards.verifier import Attempt
from outrider.types import Completion, Episode, Ints, Messages, Problem, with_opening

type Play[T] = Generator[Job | Future[Any], Any, T]
"""A part of an episode in progress. It yields what it waits for, and is sent the result: a job is
answered with its completion, and a future with its value."""


class Rules(NamedTuple):
    """What all episodes under one set of sampling settings have in common."""

    toolbox: Toolbox
    chat: ChatFormat
    params: SamplingParams
    context: int
    """The longest sequence that the model and the sampler can hold."""

    def play(self, problem: Problem, seed: int, task_seed: int) -> Play[Attempt]:
        """Play one episode. The caller decides when turns are sampled and results are taken up."""
        if problem.graded:
            return (yield from _Player(self, problem, seed).play(task_seed))
        completion = yield Job(problem.tokens, np.array([seed], np.uint64))  # a method's request
        return Attempt(problem, completion, self.text_and_end(completion)[0])

    def text_and_end(self, completion: Completion) -> tuple[str, str]:
        """Return a completion's text, and its end token or "" if it has none."""
        length = len(completion.tokens) - (int(completion.tokens[-1]) in self.chat.end_tokens)
        text, end = map(self.chat.decode, np.split(completion.tokens, [length]))
        return before_stop(text, self.params.stop), end


class _Reply(NamedTuple):
    """One of the model's turns."""

    text: str
    complete: bool
    has_end_token: bool
    calls: list[dict[str, Any]]
    complaint: str | None
    """The error message for the model, if a call is malformed."""

    @property
    def calls_a_tool(self) -> bool:
        return bool(self.calls or self.complaint)


class _Player:
    """The state of one episode."""

    def __init__(self, rules: Rules, problem: Problem, seed: int) -> None:
        self.rules, self.problem, self.seed = rules, problem, seed
        self.chat, self.limits = rules.chat, rules.toolbox.config
        self.in_background = rules.toolbox.caller.in_background
        self.environment, give_back = rules.toolbox.lend(problem.columns)
        self.episode = Episode(problem.tokens, on_graded=give_back)
        fields = problem.prompt, problem.answer, problem.columns, problem.domain, problem.checks
        self.example = RawExample(*fields, "A problem", 0)
        self.variables = self.chat.builder.variables(self.example)
        self.schemas = self.variables.get("tools", [])
        self.pieces: list[Completion] = []
        """The model's replies and the observations between them."""
        self.job: Job | None = None
        self.tokens_to_write = rules.params.max_new_tokens
        self.tokens_to_observe = self.limits.max_observation_tokens

    def play(self, task_seed: int) -> Play[Attempt]:
        """Alternate between the model and the environment, until one of them or a limit ends it."""
        episode, environment = self.episode, self.environment
        if environment.factory:
            row = self.rules.toolbox.for_reset(self.problem.columns)
            self._open((yield self.in_background(environment.reset, row, task_seed)))
        while True:
            reply = yield from self._reply()
            answer = yield from self._answer(reply)
            episode.calls += answer.calls
            episode.failures += answer.failures
            if answer.ends:
                episode.ending = "environment"
            if not (answer.messages and self._observe(answer.messages, reply)):
                break
        if environment.has("get_reward"):
            episode.reward = yield self.in_background(environment.reward)
        episode.environment = environment.instance
        finished = answer.ends or (reply.complete and not reply.calls_a_tool)
        return Attempt(self.problem, _joined(self.pieces, finished, episode), reply.text)

    def _open(self, opening: str) -> None:
        """Add the text that `reset` has returned to the episode's prompt."""
        if not opening and self.problem.prompt == EMPTY_PROMPT:
            raise InputError(
                f"A problem has no prompt, and {self.environment.name}.reset returned none either. "
                f"If the data has prompts, name their column with --prompt-column."
            )
        if not opening:
            return
        episode, builder, before = self.episode, self.chat.builder, len(self.problem.tokens)
        episode.opening = self.chat.as_text(opening, "user")
        prompt = with_opening(self.problem.prompt, episode.opening)
        (episode.prompt,) = builder.encode([builder.render(self.example._replace(prompt=prompt))])
        added = len(episode.prompt) - before
        if added > (most := min(self.tokens_to_observe, self.rules.context - 1 - before)):
            raise InputError(
                f"The environment's `reset` returned {added:,} tokens. --max-observation-tokens "
                f"and the model's context leave room for {most:,}."
            )
        self.tokens_to_observe -= added

    def _reply(self) -> Play[_Reply]:
        """Sample the model's next turn, and add it to the episode."""
        turn, tokens = self.episode.turns, self._tokens()
        # The first turn has the seed that a rollout without tools would have.
        seeds = derive_seeds(self.seed, (turn,), 1) if turn else np.array([self.seed], np.uint64)
        most = min(self.tokens_to_write, self.rules.context - len(tokens))
        self.job = Job(tokens, seeds, max_tokens=most, keep=True, continues=self.job)
        completion: Completion = yield self.job
        self.job.continues = None  # so that an episode does not hold the prompts of all its turns

        text, end = self.rules.text_and_end(completion)
        before = self.pieces[-1].tokens if self.pieces else tokens
        try:
            message, complaint = self.chat.parse(text, end, before, self.schemas), None
        except ValueError as error:
            message = {"role": "assistant", "content": text}
            complaint = error_message(f"The tool call is malformed: {first_line(error):.200}")
        self.pieces.append(completion)
        self.episode.messages.append(message)
        self.tokens_to_write -= len(completion.tokens)
        calls = message.get("tool_calls", [])
        return _Reply(text, completion.finished, bool(end), calls, complaint)

    def _answer(self, reply: _Reply) -> Play[Answer]:
        """Return what the tools or the environment say to a reply."""
        environment = self.environment
        if not reply.complete:
            self.episode.ending = "tokens"
        elif reply.calls_a_tool and self.episode.turns == self.limits.max_turns:
            self.episode.ending = "turns"  # as in TRL, the calls of the last turn are not run
        elif reply.complaint:
            return Answer([{"role": "tool", "name": "error", "content": reply.complaint}], 1, 1)
        elif reply.calls:
            offered = list(map(schema_name, self.schemas))
            return (yield self.in_background(environment.run_calls, reply.calls, offered))
        elif environment.has("on_reply"):
            text = reply_to(self.problem, reply.text)
            return (yield self.in_background(environment.on_reply, text))
        return Answer([])

    def _observe(self, messages: Messages, reply: _Reply) -> bool:
        """Add the messages to the episode if the model can still reply, and return whether so."""
        messages = list(map(self._as_read, messages))
        tokens, messages = self.chat.observation(messages, reply.has_end_token, self.variables)
        room = min(self.tokens_to_observe, self.rules.context - 1 - len(self._tokens()))
        if self.episode.turns == self.limits.max_turns:
            self.episode.ending = "turns"
        elif not self.tokens_to_write:
            self.episode.ending = "tokens"
        elif len(tokens) > room:
            self.episode.ending = "observations"
        else:
            zeros, unwritten = np.zeros(len(tokens), np.float32), np.zeros(len(tokens), bool)
            self.pieces.append(Completion(tokens, zeros, zeros, True, loss_mask=unwritten))
            self.episode.messages += messages
            self.tokens_to_observe -= len(tokens)
            return True
        return False

    def _as_read(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return a message as the model may read it: of limited size, and without chat markup."""
        text, most = message["content"], self.limits.max_result_chars
        if len(text) > most:
            start, end = text[: most - most // 2], text[len(text) - most // 2 :]
            text = f"{start}\n[{len(text) - most:,} characters left out]\n{end}"
        message = message | {"content": self.chat.as_text(text, message["role"])}
        if "name" in message:  # which the model has chosen, and some templates show
            message["name"] = re.sub(r"[^\w.-]", "_", message["name"][:100])
        return message

    def _tokens(self) -> Ints:
        parts = [self.episode.prompt, *(piece.tokens for piece in self.pieces)]
        return np.concatenate(parts, dtype=np.int32)


def _joined(pieces: list[Completion], finished: bool, episode: Episode) -> Completion:
    tokens, logprobs, entropies, written = (
        np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("tokens", "logprobs", "entropies", "written")
    )
    return Completion(tokens, logprobs, entropies, finished, loss_mask=written, episode=episode)
