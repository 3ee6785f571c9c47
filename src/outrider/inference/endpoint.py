"""Responses from an OpenAI-compatible server."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

import openai

from outrider.config.commands import EvalConfig
from outrider.config.sampling import SamplingParams
from outrider.errors import InputError
from outrider.inference.base import derive_seeds
from outrider.types import Ints, Messages

MOST_PER_REQUEST = 8
TIMEOUT_SECONDS = 1800
OWN_DEFAULTS = (
    "The server refuses top-k and repetition penalty, so any defaults of its own applied."
)
Reply = tuple[str, bool]
"""A reply's text, and whether it ended before the length limit."""


def _dialects(top_k: int) -> list[dict[str, Any]]:
    """Return ways to override the sampling defaults in a served model's generation_config.json.

    The first is that of vLLM and SGLang, and the second that of transformers serve. OpenAI's own
    API has no such settings and refuses both, so the last resort, without top-k, is to send none.
    """
    neutral = {"repetition_penalty": 1.0, "min_p": 0.0}
    fields = {"top_k": top_k or -1, **neutral}
    generation_config = {"generation_config": json.dumps({"top_k": top_k, **neutral})}
    return [fields, generation_config] if top_k else [fields, generation_config, {}]


class Endpoint:
    """A client that samples text from an OpenAI-compatible server, with concurrent requests."""

    def __init__(self, config: EvalConfig, model: str) -> None:
        url = urlsplit(config.endpoint or "")
        self.config, self.model = config, model
        self.key = os.environ.get(config.api_key_env, "").strip()
        self.client = openai.OpenAI(
            base_url=url._replace(path=url.path.rstrip("/") or "/v1").geturl(),
            api_key=self.key or "none",
            max_retries=config.retries,
            timeout=openai.Timeout(TIMEOUT_SECONDS, connect=10),
        )
        self.per_request = MOST_PER_REQUEST
        self.closed = self.seen_to_sample = False
        self.dialect: int | None = None
        """The index of the entry of `_dialects` that the server has accepted."""
        self.caveats: list[str] = []

    def respond(
        self, jobs: Sequence[tuple[Messages, Ints]], params: SamplingParams
    ) -> Iterator[tuple[int, list[Reply]]]:
        """Yield (job index, one reply per seed) for each (messages, seeds) job as it finishes."""
        threads = ThreadPoolExecutor(self.config.concurrent_requests)
        futures = {
            threads.submit(self._replies, messages, seeds[i : i + MOST_PER_REQUEST], params): n
            for n, (messages, seeds) in enumerate(jobs)
            for i in range(0, len(seeds), MOST_PER_REQUEST)
        }
        replies: dict[int, list[Reply]] = {}
        try:
            for future in as_completed(futures):
                number = futures.pop(future)
                replies.setdefault(number, []).extend(future.result())
                if len(replies[number]) == len(jobs[number][1]):
                    self._check_that_it_samples(replies[number], params)
                    yield number, replies.pop(number)
        except BaseException:
            self.closed, self.client.max_retries = True, 0
            self.client.close()
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _check_that_it_samples(self, replies: list[Reply], params: SamplingParams) -> None:
        """Refuse a server that decodes greedily, which would make pass@k look like pass@1."""
        if self.seen_to_sample or not params.temperature or len(replies) < 2:
            return
        if len(set(replies)) == 1:
            hot = SamplingParams(temperature=1.0, top_p=1, max_new_tokens=params.max_new_tokens)
            messages = [{"role": "user", "content": "Make up ten odd words."}]
            if len(set(self._replies(messages, derive_seeds(0, (), 4), hot))) == 1:
                raise self._failure(
                    "its replies are all the same, so it ignores the temperature. For transformers "
                    "serve, set do_sample to true in the model's generation_config.json."
                )
        self.seen_to_sample = True

    def _replies(self, messages: Messages, seeds: Ints, params: SamplingParams) -> list[Reply]:
        """Return one reply per seed. Servers may ignore or refuse `n`, so it may ask many times."""
        replies: list[Reply] = []
        while len(replies) < len(seeds) and not self.closed:
            n = min(len(seeds) - len(replies), self.per_request)
            try:
                replies += self._request(messages, n, int(seeds[len(replies)]) >> 33, params)[:n]
            except openai.OpenAIError as error:
                if n == 1 or getattr(error, "status_code", None) not in (400, 422):
                    raise self._failure(f"{error} {getattr(error, 'body', '') or ''}") from None
                self.per_request = 1
        return replies

    def _request(
        self, messages: Messages, n: int, seed: int, params: SamplingParams
    ) -> list[Reply]:
        config = self.config
        template = dict(config.template_options)
        if config.thinking is not None:
            template["enable_thinking"] = config.thinking
        extra = {"chat_template_kwargs": template} if template else {}
        options: Any = {
            "model": self.model,
            "seed": seed,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "max_tokens": params.max_new_tokens,
        }
        if n > 1:
            options["n"] = n
        if params.stop:
            options["stop"] = params.stop
        create: Any = self.client.chat.completions.create
        if config.chat_template:
            options["messages"] = messages
        else:
            create = self.client.completions.create
            options["prompt"] = "\n\n".join(message["content"] for message in messages)
        result = self._send_in_dialect(
            lambda own: create(**options, extra_body=extra | own), params
        )
        if not getattr(result, "choices", None):
            raise self._failure(f"its reply holds no completion: {result}")
        replies = []
        for choice in result.choices:
            text = choice.message.content if config.chat_template else choice.text
            replies.append((text or "", choice.finish_reason != "length"))
        return replies

    def _send_in_dialect(
        self, send: Callable[[dict[str, Any]], Any], params: SamplingParams
    ) -> Any:
        """Send a request in the server's dialect, trying each in turn until one is accepted."""
        dialects = _dialects(params.top_k or 0)
        if self.dialect is not None:
            if self.dialect == len(dialects):
                raise self._failure("it takes no --top-k.")
            return send(dialects[self.dialect])
        refusals = []
        for number, settings in enumerate(dialects):
            try:
                result = send(settings)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as refusal:
                refusals.append(refusal)
                continue
            self.dialect = number
            if not settings:
                self.caveats[:] = [OWN_DEFAULTS]
            return result
        raise refusals[-1]

    def _failure(self, message: str) -> InputError:
        if self.key:
            message = message.replace(self.key, "[key]")
        message = " ".join(message.split())
        return InputError(f"{self.config.endpoint} failed: {message:.300}")
