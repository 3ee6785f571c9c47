"""The rules of one episode, from its prompt to its last reply."""

import re
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from outrider.config.sampling import SamplingParams
from outrider.data.column_mapping import RawExample
from outrider.episodes.chat_format import ChatFormat
from outrider.episodes.environment import Answer, Environment, error_message
from outrider.episodes.toolbox import Toolbox, schema_name
from outrider.errors import InputError, first_line
from outrider.inference.base import Job, derive_seeds
from outrider.inference.stop_strings import before_stop
from outrider.rewards.reasoning import reply_to
from outrider.rewards.verifier import Attempt
from outrider.types import Completion, Episode, Ints, Problem, with_opening

T = TypeVar("T")
Play = Generator[Job | Future[Any], Any, T]
"""An episode in progress. It yields what it waits for, and is sent the result: a job is answered
with its completion, and a future with its value."""


@dataclass
class Player:
    """Plays episodes. It leaves to its caller when turns are sampled and results are taken up."""

    toolbox: Toolbox
    chat: ChatFormat
    params: SamplingParams
    context: int
    """The longest sequence that the model and the sampler can hold."""

    def play(self, problem: Problem, seed: int, task_seed: int) -> Play[Attempt]:
        """Play one episode of a problem, and return it as a response to grade."""
        if not problem.graded:  # a method's own request, which has no tools
            reply = yield Job(problem.tokens, np.array([seed], np.uint64))
            return Attempt(problem, reply, self._text_and_end(reply)[0])

        background = self.toolbox.caller.in_background
        environment, give_back = self.toolbox.lend(problem.columns)
        episode = Episode(problem.tokens, on_graded=give_back)
        if environment.factory:
            row = self.toolbox.for_reset(problem.columns)
            self._open(episode, problem, (yield background(environment.reset, row, task_seed)))
        attempt = yield from self._turns(episode, problem, environment, seed)
        if environment.has("get_reward"):
            episode.reward = yield background(environment.reward)
        episode.environment = environment.instance
        return attempt

    def _turns(
        self, episode: Episode, problem: Problem, environment: Environment, seed: int
    ) -> Play[Attempt]:
        """Alternate between the model and the environment until one of them, or a limit, ends."""
        limits, background = self.toolbox.config, self.toolbox.caller.in_background
        variables = self.chat.builder.variables(_example(problem))
        schemas = variables.get("tools", [])
        to_write = self.params.max_new_tokens
        to_observe = limits.max_observation_tokens - (len(episode.prompt) - len(problem.tokens))
        pieces: list[Completion] = []
        tokens, added, job = episode.prompt, episode.prompt, None
        for turn in range(1, limits.max_turns + 1):
            # The model's turn. The first has the seed that a rollout without tools would have.
            seeds = np.array([seed], np.uint64) if turn == 1 else derive_seeds(seed, (turn,), 1)
            most = min(to_write, self.context - len(tokens))
            job = Job(tokens, seeds, max_tokens=most, keep=True, continues=job)
            reply: Completion = yield job
            job.continues = None  # so that an episode does not hold the prompts of all its turns
            pieces.append(reply)
            to_write -= len(reply.tokens)
            text, end = self._text_and_end(reply)
            message, malformed = self._message(text, end, added, schemas)
            episode.messages.append(message)
            calls = message.get("tool_calls")
            finished = reply.finished and not (calls or malformed)

            # The environment's turn. As in TRL, the calls of the last turn are not run.
            if not reply.finished:
                episode.ending = "tokens"
                break
            if not finished and turn == limits.max_turns:
                episode.ending = "turns"
                break
            if malformed:
                answer = Answer([{"role": "tool", "name": "error", "content": malformed}], 1, 1)
            elif calls:
                offered = list(map(schema_name, schemas))
                answer = yield background(environment.run_calls, calls, offered)
            elif environment.has("on_reply"):
                answer = yield background(environment.on_reply, reply_to(problem, text))
            else:
                break
            episode.calls += answer.calls
            episode.failures += answer.failures
            if answer.ends:
                episode.ending, finished = "environment", True
            if not answer.messages:
                break

            # The answer joins the episode only if the model can still reply to it.
            messages = list(map(self._as_read, answer.messages))
            added = self.chat.observation(messages, bool(end), variables)
            tokens = np.concatenate([tokens, reply.tokens, added], dtype=np.int32)
            to_observe -= len(added)
            if turn == limits.max_turns or not to_write:
                episode.ending = "turns" if to_write else "tokens"
                break
            if to_observe < 0 or len(tokens) >= self.context:
                episode.ending = "observations"
                break
            episode.messages += messages
            pieces.append(_unwritten(added))
        return Attempt(problem, _joined(pieces, finished, episode), text)

    def _open(self, episode: Episode, problem: Problem, opening: str) -> None:
        """Add the text that `reset` has returned to the episode's prompt."""
        if not opening:
            return
        episode.opening = self.chat.as_text(opening, "user")
        example = _example(problem)._replace(prompt=with_opening(problem.prompt, episode.opening))
        episode.prompt = self.chat.builder.encode([self.chat.builder.render(example)])[0]
        added = len(episode.prompt) - len(problem.tokens)
        room = self.context - 1 - len(problem.tokens)
        if added > (most := min(self.toolbox.config.max_observation_tokens, room)):
            raise InputError(
                f"The environment's `reset` returned {added:,} tokens. --max-observation-tokens "
                f"and the model's context leave room for {most:,}."
            )

    def _text_and_end(self, reply: Completion) -> tuple[str, str]:
        """Return a reply's text, and its end token or "" if it has none."""
        length = len(reply.tokens) - (int(reply.tokens[-1]) in self.chat.end_tokens)
        text, end = map(self.chat.decode, np.split(reply.tokens, [length]))
        return before_stop(text, self.params.stop), end

    def _message(
        self, text: str, end: str, before: Ints, schemas: list[Any]
    ) -> tuple[dict[str, Any], str | None]:
        """Return a reply as a chat message, and the error for the model if a call is malformed."""
        try:
            return self.chat.parse(text, end, self.chat.decode(before), schemas), None
        except ValueError as error:
            complaint = error_message(f"The tool call is malformed: {first_line(error):.200}")
            return {"role": "assistant", "content": text}, complaint

    def _as_read(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return a message as the model may read it: of limited size, and without chat markup."""
        text, most = message["content"], self.toolbox.config.max_result_chars
        if len(text) > most:
            start, end = text[: most - most // 2], text[len(text) - most // 2 :]
            text = f"{start}\n[{len(text) - most:,} characters left out]\n{end}"
        message = message | {"content": self.chat.as_text(text, message["role"])}
        if "name" in message:  # which the model has chosen, and some templates show
            message["name"] = re.sub(r"[^\w.-]", "_", message["name"][:100])
        return message


def _example(problem: Problem) -> RawExample:
    fields = problem.prompt, problem.answer, problem.columns, problem.domain, problem.checks
    return RawExample(*fields, "A problem", 0)


def _unwritten(tokens: Ints) -> Completion:
    zeros = np.zeros(len(tokens), np.float32)
    return Completion(tokens, zeros, zeros, True, loss_mask=np.zeros(len(tokens), bool))


def _joined(pieces: list[Completion], finished: bool, episode: Episode) -> Completion:
    tokens, logprobs, entropies, written = (
        np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("tokens", "logprobs", "entropies", "written")
    )
    return Completion(tokens, logprobs, entropies, finished, loss_mask=written, episode=episode)
