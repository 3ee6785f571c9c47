"""The runtime: a model, its tokenised problems and its rewards, ready to produce rollouts."""

import gc
import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from outrider import distributed
from outrider.config.engine import RunConfig
from outrider.config.sampling import SamplingParams
from outrider.config.training import TrainConfig
from outrider.data.dataset import LoadedDataset
from outrider.data.problem_set import ProblemSet
from outrider.data.prompts import PromptBuilder
from outrider.episodes.chat_format import ChatFormat
from outrider.episodes.play import Rules
from outrider.episodes.toolbox import Toolbox
from outrider.errors import InputError
from outrider.inference.base import Sampler, SamplerSettings
from outrider.inference.cuda_checks import with_working_kernels
from outrider.inference.engine import FastSampler
from outrider.inference.generate import PlainSampler
from outrider.inference.stop_strings import StopStrings, before_stop
from outrider.models.budgets import choose_budgets, savings, this_machine
from outrider.models.compiler import compiling_pays
from outrider.models.hardware import choose_hardware
from outrider.models.loading import weightless
from outrider.models.memory import Budgets, Machine, MemoryModel
from outrider.models.policy import Policy
from outrider.models.shape import ModelShape
from outrider.models.source import ModelSource
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.rollouts.episodes import EpisodeScheduler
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
    `load_policy` then sizes the run and loads them, and `close` frees them.
    """

    sampler: Sampler
    budgets: Budgets
    room: int
    """The longest sequence, prompt and response together, that the sampler can hold."""

    def __init__(
        self, config: RunConfig, source: ModelSource, datasets: Sequence[tuple[LoadedDataset, int]],
        toolbox: Toolbox | None = None,
    ) -> None:  # fmt: skip
        """Each data set comes with the length limit of its responses.

        With a `toolbox`, the rollouts are episodes.
        """
        self.config, self.source, self.toolbox = config, source, toolbox
        self.hardware = choose_hardware(config.device, config.precision)
        _check_sampler(config)
        self.builder = PromptBuilder(config, source.tokenizer, toolbox.schemas if toolbox else None)
        self.chat: ChatFormat | None = None
        if toolbox:
            self.chat = ChatFormat(self.builder, source.end_tokens, toolbox.has_tools)
            toolbox.check([example for dataset, _ in datasets for example in dataset.items])
        self.problem_sets = [self._tokenise(*each) for each in datasets]
        pairs = zip(self.problem_sets, datasets, strict=True)
        self.longest = max(problems.longest + limit for problems, (_, limit) in pairs)
        """The most tokens in a prompt and its response."""
        if toolbox:
            self.longest += toolbox.config.max_observation_tokens
            self.longest = min(self.longest, source.context_length or self.longest)
        if config.cache_tokens and config.cache_tokens < self.longest:
            raise InputError(
                f"--cache-tokens {config.cache_tokens} cannot hold one rollout of the longest "
                f"prompt, which takes {self.longest} tokens."
            )
        self.loaded: list[Policy] = []
        """The models whose memory `close` frees."""
        self.rewards = Rewards.for_examples(config, [x for each, _ in datasets for x in each.items])
        for dataset, _ in datasets:
            for note in dataset.notes():
                logger.warning(note)

    def memory_model(self, machine: Machine, needs_base: bool = False) -> MemoryModel:
        """Return the model of this run's memory on a machine. It loads no weights."""
        return MemoryModel(
            ModelShape.of(weightless(self.source)),
            self.config,
            machine,
            max(problems.longest for problems in self.problem_sets),
            self.longest,
            needs_base,
            self.source.four_bit,
            self.config.fast_path,
        )

    def load_policy(self, needs_base: bool = False, **training: Any) -> Policy:
        """Size the run, load the model with the keywords of `Policy.load`, and make its sampler.

        `needs_base` says whether the method will load the frozen base model too.
        """
        config, source = self.config, self.source
        memory = self.memory_model(this_machine(self.hardware), needs_base)
        self.budgets = choose_budgets(memory)
        if training:
            offload = self.budgets.offload
            training |= {"offload": offload, "sharded": offload or distributed.world_size() > 1}
        obstacle, limit = None if config.fast_path else "--no-fast-path", source.packed_length_limit
        if limit and limit < self.longest:
            obstacle = f"its rotary embedding depends on the batch beyond {limit:,} tokens"
        with self._process_group():
            policy = Policy.load(source, self.hardware, not obstacle, seed=config.seed, **training)
        self.loaded.append(policy)
        if memory.fast and not policy.fast:  # which only the loaded model could show
            as_loaded = config.model_copy(update={"offload": True} if policy.offloaded else {})
            plain = choose_budgets(replace(memory, config=as_loaded, fast=False))
            if plain.offload != policy.offloaded:
                raise InputError(
                    "This run will not fit on the plain path. It would with --offload."
                )
            self.budgets = plain
        if flags := savings(memory, self.budgets):
            logger.info(f"To fit in memory, this run uses {', '.join(flags)}")
        if policy.fast_path:
            shapes = list(dict.fromkeys(policy.fast_path.attention))
            experts = any(matrix.experts for matrix in memory.shape.matrices)
            policy.hardware = with_working_kernels(self.hardware, shapes, experts)
        self.compile = self._compiling_pays(policy) if config.compile is None else config.compile
        policy.compiler.enabled = self.compile and policy.fast
        self.room = self.budgets.cache_tokens
        if config.sampler == "vllm":
            from outrider.inference.vllm import VllmSampler

            self.room = self.longest + (METHOD_PROMPT_TOKENS if training else 0)
            self.sampler = VllmSampler(policy, config.vllm, self.room, config.concurrent_rollouts)
        elif policy.fast:
            self.sampler = FastSampler(self.budgets.resident, self.longest + METHOD_PROMPT_TOKENS)
        else:
            self.sampler = PlainSampler()
        if limit and policy.fast:
            self.room = min(self.room, limit)
        obstacle = obstacle or policy.obstacle
        path = f"plain path ({obstacle})" if obstacle else "fast path"
        name = source.adapter or source.name
        logger.info(f"{name}: {path}, {self.hardware.device}, {self.hardware.precision}")
        return policy

    def choices(self) -> dict[str, Any]:
        """Return the values chosen for the settings that depend on the hardware or the Hub."""
        chosen = {"precision": self.hardware.precision, "revision": self.source.revision}
        return chosen | {"compile": self.compile} | self.sampler_limits()

    def sampler_limits(self) -> dict[str, int]:
        """Return the least limits of any rank's sampler, which may have had to lower them."""
        limits = self.budgets.cache_tokens, self.budgets.concurrent_rollouts
        if isinstance(self.sampler, FastSampler):
            limits = self.sampler.lowered_limits or limits
        cache, rollouts = map(min, zip(*distributed.gather(limits), strict=True))
        return {"cache_tokens": cache, "concurrent_rollouts": rollouts}

    def release_sampler(self) -> None:
        """Free what the sampler keeps between steps, now and from now on."""
        if isinstance(self.sampler, FastSampler):
            self.sampler.resident = False
            self.sampler.close()

    def close(self) -> None:
        """End all workers, and free the memory of the sampler and of the loaded models.

        A traceback or a user's object may still refer to a model, so its weights are emptied.
        """
        self.rewards.close()
        if self.toolbox:
            self.toolbox.close()
        if hasattr(self, "sampler"):
            self.sampler.close()
        hidden = any(policy.root or policy.source.four_bit for policy in self.loaded)
        while self.loaded:
            _empty(self.loaded.pop())
        if hidden and self.hardware.cuda:
            gc.collect()  # FSDP and bitsandbytes keep tensors of their own, in cycles
        torch.cuda.empty_cache()

    def update_weights(self, policy: Policy, params: SamplingParams) -> None:
        """Give the sampler the policy's current weights, to sample with these settings."""
        self.params = params
        stops = StopStrings(params.stop, self.source.tokenizer) if params.stop else None
        limits = self.budgets.cache_tokens, self.budgets.concurrent_rollouts
        settings = SamplerSettings(params, self.source.end_tokens, *limits, stops)
        self.sampler.update_weights(policy, settings)

    def respond(self, queue: deque[RolloutJob]) -> Iterator[tuple[RolloutJob, list[Attempt]]]:
        """Sample the jobs, and yield each with its responses as tokens and as text."""
        if self.toolbox and self.chat:
            context = min(self.room, self.source.context_length or self.room)
            rules = Rules(self.toolbox, self.chat, self.params, context)
            most, steps = self.budgets.concurrent_rollouts, self.toolbox.config.rejoin_steps
            yield from EpisodeScheduler(self.sampler, rules, most, steps).run(queue)
            return
        for job, completions in self.sampler.generate(queue):
            texts = (before_stop(text, self.params.stop) for text in self.decode(completions))
            yield (
                job,
                [Attempt(job.problem, *pair) for pair in zip(completions, texts, strict=True)],
            )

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

    def _process_group(self) -> AbstractContextManager[None]:
        """Return a context with a process group, which FSDP needs to offload in one process."""
        if self.budgets.offload and distributed.group() is None:
            return distributed.joined(self.config.device, self.config.rank_timeout, even_alone=True)
        return nullcontext()

    def _tokenise(self, dataset: LoadedDataset, max_new_tokens: int) -> ProblemSet:
        config = self.config.model_copy(update={"max_new_tokens": max_new_tokens})
        builder = replace(self.builder, config=config)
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


def _empty(policy: Policy) -> None:
    policy.working.discard()
    policy.reshard()
    for weight in policy.parameters.values():
        weight.grad = None
        if not policy.root:
            weight.data = weight.data.new_empty(0)


def _check_sampler(config: RunConfig) -> None:
    if config.sampler != "vllm":
        return
    if config.team > 1 and getattr(config, "has_episodes", False):
        raise InputError(
            "Tools and environments need --vllm.tensor-parallel 1. The ranks that share a model "
            "would each make every call, and could get different results."
        )
    if getattr(config, "dry_run", False):
        return
    if (ranks := distributed.world_size()) % config.team:
        raise InputError(
            f"--vllm.tensor-parallel {config.team} must divide the {ranks} ranks. "
            f"Start them with torchrun."
        )
    if not find_spec("vllm"):
        raise InputError("--sampler vllm needs its extra: pip install 'outrider[vllm]'")
