"""Choosing a run's budgets so that it fits its device, or naming the changes with which it would.

Budgets that are given, or stored by an earlier run, are kept if they fit and lowered if not.
"""

import math
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import psutil
import torch

from outrider import distributed
from outrider.config.episodes import EpisodeConfig
from outrider.config.values import flag
from outrider.errors import InputError
from outrider.models.hardware import Hardware
from outrider.models.memory import RUNTIME_BYTES, Budgets, Machine, MemoryModel

USABLE = 0.92
"""The usable fraction of a device's memory. The allocator wastes the rest."""
FILLED = 0.9
"""The fraction that new budgets fill, so that they still fit when the run is resumed."""
CPU_CACHE_BYTES = 4 << 30
CPU_MICRO_BATCH_BYTES = 1.3e9
"""The cap on a CPU's activations, unless the fp32 weights are larger, which then are the cap.

A CPU gains little from larger batches, so it gets less memory than is free.
"""
LEAST_TOKENS, BUSY_GPU_TOKENS, AMPLE_TOKENS, MOST_TOKENS = 512, 4096, 8192, 32768
"""Sizes of a micro-batch. A GPU idles below the second, and gains little above the third."""
MOST_CPU_TOKENS = 4096
"""Larger micro-batches leave a CPU's cache, and the range of sizes that compiled code covers."""
LEAST_ROLLOUTS = 8
SHORT, USUAL_LENGTH_SHARE = 64, 0.25
"""A batch slot is worth its memory if the cache has SHORT tokens for it. A hybrid's slot, with its
recurrent state, needs this share of the longest sequence."""


def this_machine(hardware: Hardware) -> Machine:
    """Describe the smallest device of this run, before anything is loaded. Every rank must call."""
    host = psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    size = torch.cuda.mem_get_info(hardware.device)[1] if hardware.cuda else host
    # The runtime is loaded already, and the memory model counts it again.
    free = min(size, hardware.free_bytes() + RUNTIME_BYTES[hardware.cuda] / 2)
    size, free, host = map(min, zip(*distributed.gather((size, free, host)), strict=True))
    ranks, width = distributed.world_size(), hardware.dtype.itemsize
    return Machine(ranks, size, hardware.cuda, width, free, host)


def choose_budgets(memory: MemoryModel) -> Budgets:
    """Return the budgets of a run, or raise an InputError that names what would make it fit."""
    if budgets := fitting_budgets(memory):
        return budgets
    fixes: dict[str, str] = {}
    for kind, text, changed in _changes(memory):
        if kind not in fixes and fitting_budgets(changed):
            fixes[kind] = text
    machine, least = memory.machine, least_budgets(memory)
    if _can_offload(memory):
        least = least._replace(offload=True)
    needs = f"It needs {memory.peak(least) / USABLE / 1e9:.1f} GB on a device"
    has = f"{_room(machine) / 1e9:.1f} GB{' free' * (machine.gpu and machine.free < machine.bytes)}"
    text = f"This run will not fit. {needs} that has {has}."
    if machine.gpu and memory.training and memory.offloaded() > USABLE * machine.host_bytes:
        text += f" Offloading needs {memory.offloaded() / USABLE / 1e9:.0f} GB of the host's."
    advice = f"It would fit with {'; or '.join(fixes.values())}."
    raise InputError(f"{text} {advice if fixes else 'Use a smaller --model.'}")


def fitting_budgets(memory: MemoryModel) -> Budgets | None:
    """Return the fastest budgets that fit, if any do."""
    asked = bool(memory.training and memory.training.offload)
    for offload in [False, True] if _can_offload(memory) and not asked else [asked]:
        budgets: Budgets | None = least_budgets(memory)._replace(offload=offload)
        for stage in _size_sampler, _size_learner:
            budgets = budgets and stage(memory, budgets)
        if budgets:
            return budgets
    return None


def least_budgets(memory: MemoryModel) -> Budgets:
    """Return the smallest budgets with which a run is still accepted."""
    config, training = memory.config, memory.training
    least = Budgets(memory.longest, min(config.concurrent_rollouts, LEAST_ROLLOUTS))
    if not training:
        return least
    tokens = min(training.token_budget or LEAST_TOKENS, LEAST_TOKENS)
    return least._replace(token_budget=tokens, recompute=True, offload=training.offload)


def savings(memory: MemoryModel, budgets: Budgets) -> list[str]:
    """Return the flags that were switched on or lowered to save memory."""
    flags = []
    for name, value in budgets._asdict().items():
        given = getattr(memory.config, name, None)
        if value is True and name != "resident" and not given:
            flags.append(flag(name))
        elif not isinstance(value, bool) and given and value < given:
            flags.append(f"{flag(name)} {value}")
    return flags


def _can_offload(memory: MemoryModel) -> bool:
    """Return whether offloading is possible, saves memory, and has room on the host."""
    possible = bool(memory.training) and memory.machine.gpu and not memory.four_bit
    return possible and memory.offloaded() <= USABLE * memory.machine.host_bytes


def _room(machine: Machine) -> float:
    """Return the memory that a run may count on. A CPU's other processes may end, or swap."""
    return machine.free if machine.gpu else machine.bytes


def _size_sampler(memory: MemoryModel, least: Budgets) -> Budgets | None:
    config, machine = memory.config, memory.machine

    def fits(room: float, cache: int, rollouts: int) -> bool:
        budgets = least._replace(cache_tokens=cache, concurrent_rollouts=rollouts)
        items = memory.sampling(budgets)
        # vLLM's share of the memory must hold its weights and its cache.
        return sum(items.values()) <= room and items.get("vLLM's further cache") != 0

    if not fits(USABLE * _room(machine), least.cache_tokens, least.concurrent_rollouts):
        return None
    cache, rollouts = config.cache_tokens, config.concurrent_rollouts
    if cache and fits(USABLE * _room(machine), cache, rollouts):
        return least._replace(cache_tokens=cache, concurrent_rollouts=rollouts)
    room = FILLED * machine.free

    def has_room_for(count: int) -> bool:
        budgets = least._replace(concurrent_rollouts=count)
        states = memory.sampler_needs(budgets)["recurrent states"]
        tokens = memory.longest * USUAL_LENGTH_SHARE if states else min(memory.longest, SHORT)
        capped = not machine.gpu and states > CPU_CACHE_BYTES
        return not capped and fits(room, max(int(count * tokens), memory.longest), count)

    if config.sampler != "vllm":
        rollouts = _largest(least.concurrent_rollouts, rollouts, has_room_for)
    most = cache or memory.longest * rollouts
    if not machine.gpu:
        most = min(most, CPU_CACHE_BYTES // max(1, memory.shape.cache_numbers * machine.width))
    cache = _largest(memory.longest, most, lambda tokens: fits(room, tokens, rollouts))
    return least._replace(cache_tokens=cache, concurrent_rollouts=rollouts)


def _size_learner(memory: MemoryModel, least: Budgets) -> Budgets | None:
    config, machine = memory.training, memory.machine
    if not config:
        return least._replace(resident=_may_stay(memory))

    def fits(room: float, budgets: Budgets) -> bool:
        return sum(memory.learning(budgets).values()) <= room

    def sized(**settings: Any) -> Budgets:
        """Return budgets with the largest micro-batch that fits, which may have no tokens."""
        budgets, most = least._replace(**settings), config.token_budget or MOST_TOKENS
        given = budgets._replace(token_budget=most)
        if config.token_budget and fits(USABLE * _room(machine), given):
            return given
        if not machine.gpu:
            cap = max(CPU_MICRO_BATCH_BYTES, 4 * memory.shape.parameters)
            capped = int(cap / memory.kept_per_token(given))
            most = min(most, max(LEAST_TOKENS, capped), MOST_CPU_TOKENS)
        room = FILLED * machine.free
        tokens = _largest(
            0, min(most, 1 << 24), lambda n: fits(room, given._replace(token_budget=n))
        )
        smallest = budgets.token_budget * fits(USABLE * _room(machine), budgets)
        return budgets._replace(token_budget=max(tokens, smallest) if smallest else 0)

    budgets = sized(recompute=bool(config.recompute))
    enough = least.token_budget
    if machine.gpu and (config.recompute is None or budgets.token_budget != config.token_budget):
        enough = min(BUSY_GPU_TOKENS, config.token_budget or BUSY_GPU_TOKENS)
    if config.recompute is False and not config.token_budget:
        enough = least.token_budget  # a run stores both, so this is the user's own choice
    if budgets.token_budget < enough:
        budgets = sized(recompute=True)
    if not budgets.token_budget:
        return None
    if _may_stay(memory):
        beside = sized(recompute=budgets.recompute, resident=True)
        ample = math.inf if config.token_budget else AMPLE_TOKENS
        if beside.token_budget >= min(budgets.token_budget, ample):
            return beside
    return budgets


def _may_stay(memory: MemoryModel) -> bool:
    """Return whether the sampler has CUDA graphs that it could keep."""
    return memory.machine.gpu and memory.fast and memory.config.sampler != "vllm"


def _largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """Return the largest number up to `most` that fits, or else `least`."""
    return least + bisect_left(range(least + 1, most + 1), True, key=lambda n: not fits(n))


def _changes(memory: MemoryModel) -> Iterator[tuple[str, str, MemoryModel]]:
    """Yield changes that may make the run fit, as (kind, flags, run), smallest of a kind first."""
    config, machine = memory.config, memory.machine

    def changed(table: str, **values: Any) -> MemoryModel:
        inner = {table: getattr(config, table).model_copy(update=values)}
        return replace(memory, config=config.model_copy(update=inner))

    frozen = memory
    if memory.training:
        yield "kl", "--loss.kl 0", changed("loss", kl=0)
        frozen = memory if memory.training.lora.rank else changed("lora", rank=16)
        yield "lora", "--lora.rank 16", changed("lora", rank=16)
    if machine.gpu and machine.ranks == 1 and not getattr(config, "offload", False):
        flags = f"{'--lora.rank 16 ' * (frozen is not memory)}--load-in-4bit"
        yield "lora", flags, replace(frozen, four_bit=True)
    tokens = config.max_new_tokens
    observed = 0
    if isinstance(config, EpisodeConfig) and config.has_episodes:
        observed = config.max_observation_tokens
    while (tokens := tokens // 2) >= LEAST_TOKENS:
        shorter = min(memory.longest, memory.longest_prompt + observed + tokens)
        yield "length", f"--max-new-tokens {tokens}", replace(memory, longest=shorter)
    if not machine.gpu:
        return
    for size in (size for size in (1, 2, 4, 8) if machine.ranks % size == 0):
        for share in 0.5, 0.6, 0.7, 0.4, 0.3, 0.2:
            vllm = changed("vllm", tensor_parallel=size, memory_share=share).config
            text = f"--sampler vllm --vllm.tensor-parallel {size} --vllm.memory-share {share}"
            yield "vllm", text, replace(memory, config=vllm.model_copy(update={"sampler": "vllm"}))
    for count in (n * machine.ranks for n in (2, 4, 8, 16, 32) if not memory.four_bit):
        yield "ranks", f"{count} ranks", replace(memory, machine=machine._replace(ranks=count))
    for size in 16, 24, 40, 48, 80, 141:
        larger = machine._replace(bytes=size * 1e9, free=size * 1e9)
        yield "card", f"{size} GB free on a GPU", replace(memory, machine=larger)
