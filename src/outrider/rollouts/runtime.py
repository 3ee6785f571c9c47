"""What training and evaluation both set up: all checks first, and only then the weights."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import transformers

from outrider import distributed
from outrider.config import EvalConfig, Protocol, SamplingConfig
from outrider.console import Display
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset
from outrider.data.problem_set import ProblemSet
from outrider.data.prompts import PromptBuilder
from outrider.errors import InputError
from outrider.evaluation.eval_sets import EvalSet
from outrider.evaluation.evaluator import Arrivals, Evaluator, Responder
from outrider.inference.base import Job, Sampler, SamplingSettings
from outrider.inference.engine import FastSampler
from outrider.inference.generate import PlainSampler
from outrider.inference.stop_strings import StopStrings, before_stop
from outrider.models import budgets
from outrider.models.hardware import choose_hardware
from outrider.models.policy import Policy
from outrider.models.source import FAST_FAMILIES, ModelSource, inspect_model
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.rollouts.step import Rollouts
from outrider.runs.folder import RunFolder
from outrider.types import Completion, Ints, Messages

POSED_TOKENS = 4096
"""vLLM's length is fixed at its start, and a method's own prompts may be so much longer."""


class Runtime:
    sampler: Sampler
    training: ProblemSet
    room: int
    """The most tokens of one rollout, with its prompt, that the sampler can hold."""

    def __init__(
        self,
        config: SamplingConfig,
        source: ModelSource,
        display: Display,
        training: LoadedDataset | None,
        eval_sets: Sequence[EvalSet] = (),
    ) -> None:
        transformers.logging.disable_progress_bar()
        self.config, self.source, self.display, self.eval_sets = config, source, display, eval_sets
        self.hardware = choose_hardware(config.device, config.precision)
        _check_sampler(config, source)
        self.builder = PromptBuilder(config, source.tokenizer)
        self.longest = 0
        """The most tokens in a prompt and its response."""
        if training:
            self.training = self._tokenise(training, config.max_new_tokens)
        self.held_out = [self._tokenise(s.reading, s.protocol.max_new_tokens) for s in eval_sets]
        if config.cache_tokens and config.cache_tokens < self.longest:
            raise InputError(
                f"--cache-tokens {config.cache_tokens} cannot hold one rollout of the longest "
                f"prompt, which takes {self.longest} tokens."
            )
        readings = [*([training] if training else []), *(each.reading for each in eval_sets)]
        self.rewards = Rewards.for_items(
            config, [item for r in readings for item in r.items], display
        )
        for note in (note for reading in readings for note in reading.notes()):
            display.warn(note)

    def load_policy(self, temperature: float = 1.0, **training: Any) -> Policy:
        """Also settles, in the config, what was left to the hardware."""
        config = self.config
        obstacle = self.source.fast_path_obstacle if config.fast_path else "--no-fast-path"
        policy = Policy.load(self.source, self.hardware, fast=not obstacle, **training)
        config.precision, config.revision = self.hardware.precision, self.source.revision
        config.cache_tokens = config.cache_tokens or max(
            self.longest,
            min(budgets.cache_tokens(policy), self.longest * config.concurrent_rollouts),
        )
        settings = SamplingSettings(
            config.max_new_tokens,
            temperature,
            self.source.end_tokens,
            config.cache_tokens,
            config.concurrent_rollouts,
        )
        if config.sampler == "vllm":
            from outrider.inference.vllm import VllmSampler

            longest = self.longest + (POSED_TOKENS if training else 0)
            self.sampler = VllmSampler(policy, settings, config.vllm, longest)
            self.room = longest
        else:
            self.sampler = (FastSampler if policy.fast else PlainSampler)(policy, settings)
            self.room = config.cache_tokens
        path = f"plain path ({obstacle})" if obstacle else "fast path"
        name = self.source.adapter or self.source.name
        self.display.say(f"{name}: {path}, {self.hardware.device}, {config.precision}")
        return policy

    @contextmanager
    def running(self) -> Iterator[None]:
        with closing(self.rewards), self.display:
            yield

    def rollouts(self, *key: int) -> Rollouts:
        key = (self.config.seed, *key)
        progress = self.display.add_rollouts
        return Rollouts(self.sampler, self.rewards, self.decode, key, progress, self.config.team)

    def collector(self, number: int, step: int, folder: RunFolder) -> Evaluator:
        file, items = folder.sample_file(step, number), self.eval_sets[number].reading.items
        return Evaluator(self.config, folder, self.rewards, self.display, file, items)

    def responder(self, number: int, weights: str = "", model: str = "") -> Responder:
        problems = self.held_out[number]
        respond = partial(self.respond, problems, self.eval_sets[number].protocol)
        identity = {"weights": weights, "model": model}
        ends = sorted(self.source.end_tokens)
        return Responder(respond, problems, lambda place: (problems[place].tokens, ends), identity)

    def decode(self, completions: list[Completion]) -> list[str]:
        ids = [tuple(completion.tokens.tolist()) for completion in completions]
        # Special tokens stay, since some models' think tags are among them.
        texts = {
            each: self.source.tokenizer.decode(
                np.array(each[:-1] if each[-1] in self.source.end_tokens else each, int),
                clean_up_tokenization_spaces=False,
            )
            for each in set(ids)
        }
        return [texts[each] for each in ids]

    def _tokenise(self, reading: LoadedDataset, max_new_tokens: int | None) -> ProblemSet:
        config = self.config.model_copy(update={"max_new_tokens": max_new_tokens})
        builder = PromptBuilder(config, self.source.tokenizer)
        problems = ProblemSet(reading, builder, self.source.context_length)
        rows = self.source.config.get_text_config().vocab_size
        if (token := max(p.tokens.max() for p in problems.built.values() or problems[:1])) >= rows:
            raise InputError(
                f"The prompts hold the token {self.source.tokenizer.decode(token)!r}, which was "
                f"added to the tokenizer. {self.source.name} has embeddings for {rows:,} only."
            )
        self.longest = max(self.longest, problems.longest + config.max_new_tokens)
        return problems

    def respond(self, problems: ProblemSet, protocol: Protocol, seeds: dict[int, Ints]) -> Arrivals:
        usual, stop = self.sampler.settings, protocol.stop or []
        self.sampler.settings = usual._replace(
            **protocol.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}),
            stops=StopStrings(stop, self.source.tokenizer) if stop else None,
        )
        places = {Job(problems[place].tokens, each): place for place, each in seeds.items()}
        self.sampler.wake()  # now, while the ranks are still in step

        def arrivals() -> Arrivals:
            try:
                for job, completions in self.sampler.generate(deque(places)):
                    pairs = zip(completions, self.decode(completions), strict=True)
                    problem = problems[places[job]]
                    yield places[job], [Attempt(problem, c, before_stop(t, stop)) for c, t in pairs]
            finally:
                self.sampler.sleep()
                self.sampler.settings = usual

        return arrivals()


def _check_sampler(config: SamplingConfig, source: ModelSource) -> None:
    if config.sampler != "vllm":
        return
    if source.config.model_type not in FAST_FAMILIES:
        raise InputError(f"--sampler vllm takes {', '.join(FAST_FAMILIES)} models.")
    if getattr(config, "dry_run", False):
        return
    if distributed.world_size() % config.team:
        raise InputError(
            f"--vllm.tensor-parallel {config.team} must divide the {distributed.world_size()} ranks. "
            f"Start them with torchrun."
        )
    if not find_spec("vllm"):
        raise InputError("--sampler vllm needs its extra: pip install 'outrider[vllm]'")


def converse(
    config: EvalConfig, jobs: Sequence[tuple[Messages, Ints]], protocol: Protocol, display: Display
) -> Iterator[tuple[int, list[tuple[str, bool]]]]:
    """What `Endpoint.respond` gives, from a model that is loaded for the purpose."""
    source = inspect_model(config.model[0])
    room = (source.context_length or 1 << 20) // 2
    protocol = protocol.model_copy(
        update={"max_new_tokens": min(protocol.max_new_tokens or room, room)}
    )
    items = [
        RawExample(messages, None, {}, "own", None, "requests", n)
        for n, (messages, _) in enumerate(jobs)
    ]
    runtime = Runtime(
        config, source, display, None, [EvalSet("", LoadedDataset("", [], items), protocol)]
    )
    runtime.load_policy()
    problems = runtime.held_out[0]
    yield from ((item.number, []) for item in items if item not in problems.items)
    wanted = {place: jobs[item.number][1] for place, item in enumerate(problems.items)}
    for place, attempts in runtime.respond(problems, protocol, wanted):
        yield problems.items[place].number, [(a.text, a.completion.finished) for a in attempts]
