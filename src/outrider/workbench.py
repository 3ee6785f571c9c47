"""What training and evaluation both set up: all checks first, and only then the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from outrider.config import SamplingConfig
from outrider.errors import InputError
from outrider.measure.evaluation import Evaluation, summarise
from outrider.models import budgets
from outrider.models.hardware import choose_hardware
from outrider.models.policy import Policy
from outrider.models.source import inspect_model
from outrider.problems.problem_set import ProblemSet, load_problems
from outrider.rollouts.engine import FastSampler
from outrider.rollouts.plain import PlainSampler
from outrider.rollouts.sampler import Sampler, SamplingSettings
from outrider.rollouts.stage import Rollouts
from outrider.runs.display import Display
from outrider.runs.folder import RunFolder
from outrider.types import Ints, Request
from outrider.verifiers.rewards import Rewards

TRAINING, EVALUATION = 0, 1
"""They draw on separate random numbers, so that evaluating does not change a run."""


class Workbench:
    sampler: Sampler

    def __init__(
        self,
        config: SamplingConfig,
        train: Sequence[Any],
        held_out: Sequence[Any],
        limit: int | None,
    ) -> None:
        transformers.logging.disable_progress_bar()
        self.config, self.display = config, Display(config.quiet)
        self.hardware = choose_hardware(config.device, config.precision)
        self.source = inspect_model(config.model)
        self.train_sets = [load_problems(s, "train", config, self.source) for s in train]
        self.eval_sets = [load_problems(s, "test", config, self.source, limit) for s in held_out]
        _name_apart(self.eval_sets)
        problems = [p for each in self.train_sets + self.eval_sets for p in each.problems]
        self.rewards = Rewards(config.reward, problems)
        self.longest = max(len(problem.tokens) for problem in problems) + config.max_new_tokens
        if config.cache_tokens and config.cache_tokens < self.longest:
            raise InputError(
                f"--cache-tokens {config.cache_tokens} cannot hold one rollout of the longest "
                f"prompt, which takes {self.longest} tokens."
            )
        for problem_set in self.train_sets + self.eval_sets:
            for omission in problem_set.omissions():
                self.display.warn(omission)

    def load_policy(self, **training: Any) -> Policy:
        """Also settles, in the config, what was left to the hardware."""
        config = self.config
        obstacle = self.source.fast_path_obstacle if config.fast_path else "--no-fast-path"
        policy = Policy.load(self.source, self.hardware, fast=not obstacle, **training)
        config.precision = self.hardware.precision
        config.cache_tokens = config.cache_tokens or max(
            self.longest,
            min(budgets.cache_tokens(policy), self.longest * config.concurrent_rollouts),
        )
        settings = SamplingSettings(
            config.max_new_tokens,
            config.temperature,
            self.source.end_tokens,
            config.cache_tokens,
            config.concurrent_rollouts,
        )
        self.sampler = (FastSampler if policy.fast else PlainSampler)(policy, settings)
        path = f"plain path ({obstacle})" if obstacle else "fast path"
        self.display.say(f"{config.model}: {path}, {self.hardware.device}, {config.precision}")
        return policy

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.display:
                yield
        finally:
            self.rewards.close()

    def rollouts(self, *key: int) -> Rollouts:
        key = (self.config.seed, *key)
        return Rollouts(self.sampler, self.rewards, self._decode, key, self.display.add_rollouts)

    def evaluate(
        self, number: int, samples: int, step: int, folder: RunFolder | None
    ) -> Evaluation:
        problem_set = self.eval_sets[number]
        requests = [Request(problem, samples) for problem in problem_set.problems]
        with self.display.activity(f"evaluating {problem_set.name}", len(requests) * samples):
            groups = self.rollouts(EVALUATION, step, number).sample(requests)
        self.sampler.sleep()
        evaluation = summarise(problem_set.name, step, groups)
        if folder:
            folder.record_evaluation(evaluation, number, groups)
        return evaluation

    def _decode(self, responses: list[Ints]) -> list[str]:
        # Special tokens stay, since some models' think tags are among them.
        ids = [tokens.tolist() for tokens in responses]
        return self.source.tokenizer.batch_decode(ids, clean_up_tokenization_spaces=False)


def _name_apart(sets: list[ProblemSet]) -> None:
    """Short names where they tell the sets apart."""
    short = [s.name if s.name.startswith("task:") else Path(s.name).stem for s in sets]
    for number, (problem_set, name) in enumerate(zip(sets, short, strict=True), 1):
        problem_set.name = name if short.count(name) == 1 else f"{name}-{number}"
