"""Sampling candidate instructions from the base model, another model, or an endpoint."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from outrider import distributed
from outrider.algorithms.psra.config import DiscoveryConfig
from outrider.algorithms.psra.trials import DISCOVERY, TrialStore
from outrider.config.commands import EvalConfig
from outrider.config.sampling import SamplingParams
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset
from outrider.inference.base import derive_seeds
from outrider.rewards.reasoning import after_thinking, reply_to
from outrider.rollouts.generator import RolloutJob
from outrider.types import Ints, Messages

if TYPE_CHECKING:
    from outrider.rollouts.runtime import Runtime

WRITER_TOKENS, WRITER_TEMPERATURE = 1024, 0.7


def write(
    requests: list[Messages], count: int, config: DiscoveryConfig, store: TrialStore
) -> list[list[str]]:
    """Return `count` replies to each request, and none to a request that is too long."""
    context = store.context
    if config.writer and requests:
        return distributed.once(_write_with_other_model)(requests, count, config, context.runtime)
    asked = context.ask(requests)
    fitting = list(filter(None, asked))
    texts = deque(store.sample("wording", fitting, count).texts if fitting else [])
    replies: list[list[str]] = [[] for _ in asked]
    for own, problem in zip(replies, asked, strict=True):
        if problem:
            own += [reply_to(problem, texts.popleft()) for _ in range(count)]
    return replies


def _write_with_other_model(
    requests: list[Messages], count: int, config: DiscoveryConfig, runtime: "Runtime"
) -> list[list[str]]:
    assert config.writer
    shared = runtime.config.model_dump(include={"device", "seed", "quiet"})
    settings = EvalConfig(
        model=[config.writer], data=["-"], endpoint=config.writer_endpoint, **shared
    )
    params = SamplingParams(
        temperature=WRITER_TEMPERATURE, top_p=1, top_k=0, max_new_tokens=WRITER_TOKENS
    )
    jobs = [
        (each, derive_seeds(settings.seed, (DISCOVERY, n), count))
        for n, each in enumerate(requests)
    ]
    if config.writer_endpoint:
        from outrider.inference.endpoint import Endpoint

        replies = dict(Endpoint(settings, config.writer).respond(jobs, params))
    else:
        replies = dict(_respond_locally(settings, jobs, params))
    return [[after_thinking(text) for text, _ in replies[n]] for n in range(len(requests))]


def _respond_locally(
    config: EvalConfig, jobs: Sequence[tuple[Messages, Ints]], params: SamplingParams
) -> Iterator[tuple[int, list[tuple[str, bool]]]]:
    """Load the writer model, and yield its replies in the form that `Endpoint.respond` does."""
    from outrider.models.source import inspect_model
    from outrider.rollouts.runtime import Runtime

    source = inspect_model(config.model[0])
    limit = min(params.max_new_tokens, (source.context_length or 1 << 20) // 2)
    items = [
        RawExample(chat, None, {}, "own", None, "requests", n) for n, (chat, _) in enumerate(jobs)
    ]
    runtime = Runtime(config, source, [(LoadedDataset("", [], items), limit)])
    runtime.update_weights(
        runtime.load_policy(), params.model_copy(update={"max_new_tokens": limit})
    )
    (problems,) = runtime.problem_sets
    yield from ((example.number, []) for example in items if example not in problems.items)
    pairs = zip(problems, problems.items, strict=True)
    queue = deque(RolloutJob(p.tokens, jobs[x.number][1], p, (x.number,)) for p, x in pairs)
    for job, attempts in runtime.respond(queue):
        yield job.key[0], [(each.text, each.completion.finished) for each in attempts]
