"""Whoever words the instructions: the base model, another model, or an endpoint."""

from collections import deque
from typing import Any

from outrider import distributed
from outrider.algorithms.psra.trials import DISCOVERY, TrialStore
from outrider.config import DiscoveryConfig, EvalConfig, Protocol
from outrider.rewards.final_answer import after_thinking
from outrider.rollouts.step import seeds
from outrider.types import Messages

WRITER_TOKENS, WRITER_TEMPERATURE = 1024, 0.7


def write(
    requests: list[Messages], count: int, config: DiscoveryConfig, store: TrialStore
) -> list[list[str]]:
    """So many replies to each request."""
    context = store.context
    if config.writer and requests:
        return distributed.once(_by_another)(requests, count, config, context.runtime)
    asked = context.ask(requests)
    fitting = list(filter(None, asked))
    texts = deque(store.sample("wording", fitting, count).texts if fitting else [])
    return [
        [after_thinking(texts.popleft(), problem.opens_thinking) for _ in range(count)]
        if problem
        else []
        for problem in asked
    ]


def _by_another(
    requests: list[Messages], count: int, config: DiscoveryConfig, runtime: Any
) -> list[list[str]]:
    assert config.writer
    shared = runtime.config.model_dump(include={"device", "seed", "quiet"})
    settings = EvalConfig(
        model=[config.writer], data=["-"], endpoint=config.writer_endpoint, **shared
    )
    protocol = Protocol(
        temperature=WRITER_TEMPERATURE, top_p=1, top_k=0, max_new_tokens=WRITER_TOKENS
    )
    jobs = [(each, seeds(settings.seed, (DISCOVERY, n), count)) for n, each in enumerate(requests)]
    if config.writer_endpoint:
        from outrider.inference.endpoint import Endpoint

        replies = dict(Endpoint(settings, config.writer).respond(jobs, protocol))
    else:
        from outrider.rollouts.runtime import converse

        replies = dict(converse(settings, jobs, protocol, runtime.display))
    return [[after_thinking(text) for text, _ in replies[n]] for n in range(len(requests))]
