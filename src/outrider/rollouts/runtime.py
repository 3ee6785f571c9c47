"""The runtime: a model, its tokenised problems and its rewards, ready to produce rollouts."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from outrider import distributed
from outrider.config.engine import RunConfig
from outrider.config.sampling import SamplingParams
from outrider.config.training import TrainConfig
from outrider.data.dataset import LoadedDataset
from outrider.data.problem_set import ProblemSet
from outrider.data.prompts import PromptBuilder
from outrider.errors import InputError
from outrider.inference.base import Sampler, SamplerSettings
from outrider.inference.cuda_checks import with_working_kernels
from outrider.inference.engine import FastSampler
from outrider.inference.generate import PlainSampler
from outrider.inference.stop_strings import StopStrings, before_stop
from outrider.models.compiler import compiling_pays
from outrider.models.hardware import choose_hardware
from outrider.models.memory import MemoryModel, least_free_bytes
from outrider.models.policy import Policy
from outrider.models.source import ModelSource
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.rollouts.generator import RolloutGenerator, RolloutJob
from outrider.rollouts.step import Rollouts
from outrider.types import Completion

logger = logging.getLogger(__name__)

USUAL_RESPONSE_TOKENS = 200
"""A low guess at the length of a response, for judging how long a run will take."""
METHOD_PROMPT_TOKENS = 4096
"""Spare length for the prompts that a method builds, since vLLM fixes its maximum at start-up."""


class Runtime:
    """The model, problems, rewards and sampler that training and evaluation both need.

    The constructor checks its inputs without loading weights, so that errors show early.
    `load_policy` then loads them.
    """

    sampler: Sampler
    room: int
    """The longest sequence, prompt and response together, that the sampler can hold."""

    def __init__(
        self, config: RunConfig, source: ModelSource, datasets: Sequence[tuple[LoadedDataset, int]]
    ) -> None:
        """Each data set comes with the length limit of its responses."""
        self.config, self.source = config, source
        self.hardware = choose_hardware(config.device, config.precision)
        _check_sampler(config)
        self.builder = PromptBuilder(config, source.tokenizer)
        self.problem_sets = [self._tokenise(*each) for each in datasets]
        pairs = zip(self.problem_sets, datasets, strict=True)
        self.longest = max(problems.longest + limit for problems, (_, limit) in pairs)
        """The most tokens in a prompt and its response."""
        if config.cache_tokens and config.cache_tokens < self.longest:
            raise InputError(
                f"--cache-tokens {config.cache_tokens} cannot hold one rollout of the longest "
                f"prompt, which takes {self.longest} tokens."
            )
        self.rewards = Rewards.for_examples(config, [x for each, _ in datasets for x in each.items])
        for dataset, _ in datasets:
            for note in dataset.notes():
                logger.warning(note)

    def load_policy(self, **training: Any) -> Policy:
        """Load the model, with the keywords of `Policy.load`, and make a sampler for it."""
        config, source = self.config, self.source
        obstacle, limit = None if config.fast_path else "--no-fast-path", source.packed_length_limit
        if limit and limit < self.longest:
            obstacle = f"its rotary embedding depends on the batch beyond {limit:,} tokens"
        policy = Policy.load(source, self.hardware, not obstacle, seed=config.seed, **training)
        if policy.fast_path:
            shapes = list(dict.fromkeys(policy.fast_path.attention))
            policy.hardware = with_working_kernels(self.hardware, shapes)
        self.compile = self._compiling_pays(policy) if config.compile is None else config.compile
        policy.compiler.enabled = self.compile and policy.fast
        self.room = self.cache_tokens = config.cache_tokens or self._fitting_cache(policy)
        if config.sampler == "vllm":
            from outrider.inference.vllm import VllmSampler

            self.room = self.longest + (METHOD_PROMPT_TOKENS if training else 0)
            self.sampler = VllmSampler(policy, config.vllm, self.room, config.concurrent_rollouts)
        else:
            self.sampler = FastSampler() if policy.fast else PlainSampler()
        if limit and policy.fast:
            self.room = min(self.room, limit)
        obstacle = obstacle or policy.obstacle
        path = f"plain path ({obstacle})" if obstacle else "fast path"
        name = source.adapter or source.name
        logger.info(f"{name}: {path}, {self.hardware.device}, {self.hardware.precision}")
        return policy

    def choices(self) -> dict[str, Any]:
        """Return the values chosen for the settings that depend on the hardware or the Hub."""
        precision, revision = self.hardware.precision, self.source.revision
        sized = {"cache_tokens": self.cache_tokens, "compile": self.compile}
        return {"precision": precision, "revision": revision, **sized}

    def update_weights(self, policy: Policy, params: SamplingParams) -> None:
        """Give the sampler the policy's current weights, to sample with these settings."""
        self.stop = params.stop
        stops = StopStrings(params.stop, self.source.tokenizer) if params.stop else None
        limits = self.cache_tokens, self.config.concurrent_rollouts
        settings = SamplerSettings(params, self.source.end_tokens, *limits, stops)
        self.sampler.update_weights(policy, settings)

    def respond(self, queue: deque[RolloutJob]) -> Iterator[tuple[RolloutJob, list[Attempt]]]:
        """Sample the jobs, and yield each with its responses as tokens and as text."""
        for job, completions in self.sampler.generate(queue):
            pairs = zip(completions, self.decode(completions), strict=True)
            yield job, [Attempt(job.problem, c, before_stop(text, self.stop)) for c, text in pairs]

    def rollouts(self, *key: int) -> Rollouts:
        """Return a method's interface for sampling. Each `key` gives its own random stream."""
        generator = RolloutGenerator(self.rewards, self.config.team)
        return Rollouts(generator, self.respond, (self.config.seed, *key))

    def decode(self, completions: list[Completion]) -> list[str]:
        """Return the text of each completion, without its end token."""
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

    def _compiling_pays(self, policy: Policy) -> bool:
        """Decide from the settings alone, so that the same command always runs the same code."""
        config = self.config
        length = min(config.max_new_tokens, USUAL_RESPONSE_TOKENS)
        if isinstance(config, TrainConfig):
            at_once = config.prompts_per_step * config.group_size
            tokens = min(config.steps * at_once * length, config.total_tokens or math.inf)
        else:
            at_once = config.concurrent_rollouts
            tokens = sum(map(len, self.problem_sets)) * getattr(config, "samples", 1) * length
        per_token = (6 if policy.trainable() else 2) * policy.model.num_parameters()
        flops = tokens * per_token / distributed.world_size()
        return compiling_pays(flops, tokens / at_once, self.hardware.cuda)

    def _fitting_cache(self, policy: Policy) -> int:
        fitting = MemoryModel.of(policy).cache_tokens(least_free_bytes(policy))
        return max(self.longest, min(fitting, self.longest * self.config.concurrent_rollouts))

    def _tokenise(self, dataset: LoadedDataset, max_new_tokens: int) -> ProblemSet:
        config = self.config.model_copy(update={"max_new_tokens": max_new_tokens})
        builder = PromptBuilder(config, self.source.tokenizer)
        problems = ProblemSet(dataset, builder, self.source.context_length)
        vocab_size = self.source.config.get_text_config().vocab_size
        token = max(p.tokens.max() for p in problems.built.values() or problems[:1])
        if token >= vocab_size:
            raise InputError(
                f"The prompts hold the token {self.source.tokenizer.decode(token)!r}, which was "
                f"added to the tokenizer. {self.source.name} has embeddings for "
                f"{vocab_size:,} only."
            )
        return problems


def _check_sampler(config: RunConfig) -> None:
    if config.sampler != "vllm":
        return
    if getattr(config, "dry_run", False):
        return
    if (ranks := distributed.world_size()) % config.team:
        raise InputError(
            f"--vllm.tensor-parallel {config.team} must divide the {ranks} ranks. "
            f"Start them with torchrun."
        )
    if not find_spec("vllm"):
        raise InputError("--sampler vllm needs its extra: pip install 'outrider[vllm]'")
