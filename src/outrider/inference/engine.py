"""The built-in sampler: continuous batching over a KV cache in which no token is stored twice.

Sequences that have the same tokens so far share one row of the forward pass, and fork when they
sample different tokens. Those of a hybrid share only their prompt, as each has a recurrent state.
An episode's cache is kept between its turns, so that a turn reads only what has been added.
Scheduling depends on counts alone, never on time, so a run repeats exactly.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
import torch

from outrider.inference.base import Decoder, Finished, Job, Sampler, SamplerSettings
from outrider.inference.batch import RunningBatch, SequenceState
from outrider.inference.kv_cache import KvCacheAllocator
from outrider.inference.model_runner import DecodeStep, ModelRunner
from outrider.inference.sampling import uniforms
from outrider.models.memory import PREFILL_TOKENS
from outrider.models.policy import Policy
from outrider.models.prefix_tree import pack
from outrider.types import Completion, Ints, Metrics

logger = logging.getLogger(__name__)

HEADROOM = 256
"""A sequence is admitted only if the cache has room for every running one to grow by this much."""
REFILL_SHARE = 8
"""Admission waits until 1 / REFILL_SHARE of the batch slots are free, so prefills are batched."""


class FastSampler(Sampler):
    """The built-in `Sampler`, for models on the fast path.

    If memory runs out, it halves its batch and its cache, the latter down to `least_cache_tokens`,
    and starts the unfinished jobs again. Their seeds give them the same tokens.
    """

    def __init__(self, resident: bool = False, least_cache_tokens: int | None = None) -> None:
        self.engine: Engine | None = None
        self.resident, self.least_cache_tokens = resident, least_cache_tokens
        """With `resident`, `sleep` keeps the weights, the KV cache and the CUDA graphs."""
        self.lowered_limits: tuple[int, int] | None = None
        """The cache tokens and the concurrent rollouts, if running out of memory has set them."""
        self._runner: ModelRunner | None = None
        self._runner_sizes = 0, 0

    def update_weights(self, policy: Policy, settings: SamplerSettings) -> None:
        """Start an engine on the policy's current weights."""
        self.sleep()
        sizes = self.lowered_limits or (settings.cache_tokens, settings.concurrent_rollouts)
        if self._runner and self._runner.policy is policy and sizes == self._runner_sizes:
            self._runner.weights.reload()
        else:
            self.close()
            self._runner, self._runner_sizes = ModelRunner(policy, *sizes), sizes
        self._runner.compile(settings.params)
        self._start_engine(settings)

    def steps(self, queue: deque[Job]) -> Iterator[Finished]:
        while True:
            assert self.engine and self._runner
            try:
                return (yield from self.engine.steps(queue))
            except torch.OutOfMemoryError:
                cache, rollouts = self._runner_sizes
                least_cache = min(cache, self.least_cache_tokens or cache)
                sizes = max(cache // 2, least_cache), max(rollouts // 2, 1)
                if sizes == self._runner_sizes:
                    raise
            logger.warning(
                f"The sampler ran out of memory. Going on with --cache-tokens {sizes[0]} "
                f"--concurrent-rollouts {sizes[1]}."
            )
            queue.extendleft(reversed(self.engine.unfinished))
            self.lowered_limits = self._runner_sizes = sizes
            # The weights stay, since gathering them again would need the other ranks.
            self._runner.resize(*sizes)
            self._start_engine(self.engine.settings)

    def release(self, job: Job) -> None:
        if self.engine:
            self.engine.release(job)

    def sleep(self) -> Metrics:
        metrics = self.engine.metrics() if self.engine else {}
        self.engine = None
        if not self.resident or (self._runner and self._runner.weights.packed):
            self.close()
        return metrics

    def close(self) -> None:
        """Free all the sampler's memory."""
        if self._runner:
            self._runner.weights.free()
            self.engine = self._runner = None
            # Otherwise the learner's lasting tensors would reuse the cache's blocks and pin them.
            torch.cuda.empty_cache()

    def _start_engine(self, settings: SamplerSettings) -> None:
        assert self._runner
        cache, rollouts = self._runner_sizes
        limited = settings._replace(cache_tokens=cache, concurrent_rollouts=rollouts)
        self.engine = Engine(self._runner, limited)


class Engine(Decoder):
    """The scheduler and decoding loop for one set of weights. A weight sync builds a new engine."""

    def __init__(self, runner: ModelRunner, settings: SamplerSettings) -> None:
        self.runner, self.settings = runner, settings
        self.prefill_tokens = PREFILL_TOKENS[runner.hardware.cuda]
        self.batch = RunningBatch(settings.concurrent_rollouts, settings.params.max_new_tokens)
        self.allocator = KvCacheAllocator(settings.cache_tokens)
        self.waiting: deque[SequenceState] = deque()
        self.unfinished: dict[Job, dict[int, Completion]] = {}
        """The jobs that have left the queue, each with the completions that it has so far."""
        self.prefix_cache: dict[bytes, Ints] = {}
        """The cache slots of recent prompts, oldest first, kept for a method's next round."""
        self.kept: dict[Job | None, Ints] = {}
        """The cache slots of episodes that wait for their next turn, oldest first."""
        self.running_per_step: list[int] = []
        self.forwarded = self.preempted = 0

    def steps(self, queue: deque[Job]) -> Iterator[Finished]:
        while queue or self.waiting or self.batch.sequences:
            if len(self.batch.free_slots) * REFILL_SHARE >= self.settings.concurrent_rollouts:
                self._admit(queue)
            self._make_room()
            finished = []
            for sequence in self._step():
                done = self.unfinished[sequence.job]
                done[sequence.number] = sequence.completion
                if len(done) == len(sequence.job.seeds):
                    del self.unfinished[sequence.job]
                    finished.append((sequence.job, [done[number] for number in range(len(done))]))
            yield finished

    def release(self, job: Job | None) -> None:
        """Free the cache that was kept for a job, if there is any."""
        if job in self.kept:
            self.allocator.release(self.kept.pop(job))

    def metrics(self) -> Metrics:
        """Return the counts of steps, tokens and preemptions, and how idle the batch was."""
        running = np.array(self.running_per_step or [1])
        return {
            "sampler_steps": len(self.running_per_step),
            "sampler_forwarded_tokens": self.forwarded,
            "sampler_idle_share": float(1 - running.mean() / running.max()),
            "sampler_preempted": self.preempted,
        }

    def _admit(self, queue: deque[Job]) -> None:
        """Move waiting sequences into the batch for as long as batch slots and cache last."""
        headroom = min(HEADROOM, self.settings.params.max_new_tokens)
        needed = headroom * len(self.batch.sequences)
        admitted, contexts = 0, defaultdict[bytes, list[SequenceState]](list)
        earlier_turns: dict[bytes, Ints] = {}
        while admitted < len(self.batch.free_slots) and (self.waiting or queue):
            if not self.waiting:
                job = queue.popleft()
                self.unfinished[job] = {}
                self.waiting.extend(SequenceState(job, number) for number in range(len(job.seeds)))
            tokens, earlier = self.waiting[0].tokens, self.waiting[0].job.continues
            key, unread = _key(tokens), len(tokens) - len(self.kept.get(earlier, ()))
            needed += headroom + (0 if key in contexts else unread)
            # A sequence that runs alone always fits, since the cache holds one of full length.
            if not self._free_up(needed) and (admitted or self.batch.sequences):
                break
            if earlier in self.kept and key not in contexts:
                earlier_turns[key] = self.kept.pop(earlier)
            self.release(earlier)
            self._free_up(needed, even_kept=True)
            contexts[key].append(self.waiting.popleft())
            admitted += 1
        self._extend([(contexts.pop(key), cached) for key, cached in earlier_turns.items()])
        self._prefill(contexts)

    def _extend(self, episodes: list[tuple[list[SequenceState], Ints]]) -> None:
        """Start each list of identical sequences, of which the given cache slots hold a prefix."""
        rows_4T = []
        for sequences, cached in episodes:
            tokens = sequences[0].tokens[len(cached) : -1]
            added = self.allocator.allocate(len(tokens))
            batch_slot = self._start(sequences, np.concatenate([cached, added]))[0]
            self.allocator.release(cached)
            positions = len(cached) + np.arange(len(tokens))
            rows_4T.append(np.stack([tokens, positions, np.full(len(tokens), batch_slot), added]))
            self.forwarded += len(tokens)
        if rows_4T:
            self.runner.extend(np.concatenate(rows_4T, axis=1), self.prefill_tokens)

    def _prefill(self, contexts: dict[bytes, list[SequenceState]]) -> None:
        """Start each list of identical sequences, prefilling those not in the prefix cache."""
        new = []
        for key, sequences in contexts.items():
            if key in self.prefix_cache:
                self._start(sequences, self.prefix_cache[key])
            else:
                new.append(sequences)
        for tree in pack([sequences[0].tokens[:-1] for sequences in new], self.prefill_tokens):
            cache_slots = self.allocator.allocate(tree.size)
            members = zip(tree.members, tree.paths, strict=True)
            batch_slots = [self._start(new[member], cache_slots[path]) for member, path in members]
            self.runner.prefill(tree, cache_slots, batch_slots)
            self.forwarded += tree.size

    def _start(self, sequences: list[SequenceState], cached: Ints) -> Ints:
        batch_slots = self.batch.add(sequences, cached)
        self.allocator.retain(cached, len(sequences))
        longest_prompt = max(len(sequence.job.prompt) for sequence in sequences)
        self.runner.grow_table(longest_prompt + self.settings.params.max_new_tokens)
        self.runner.write_prefix(batch_slots, cached)
        return batch_slots

    def _make_room(self) -> None:
        """Preempt the newest sequences while the cache is full. They are prefilled again later."""
        while not self._free_up(len(self.batch.sequences), even_kept=True):
            self.waiting.extendleft(self._stop(self.batch.running[-1:], finished=[False]))
            self.preempted += 1

    def _step(self) -> list[SequenceState]:
        """Sample one token for every running sequence, and return the sequences that this ends."""
        batch, running = self.batch, self.batch.running
        tokens: Ints = batch.token[running]
        positions = batch.position[running]
        identity = running if self.runner.recurrent else batch.parent[running] << 32 | tokens
        _, leaders, rows = np.unique(identity, return_index=True, return_inverse=True)
        cache_slots = self.allocator.allocate(len(leaders))[rows]
        self.allocator.retain(cache_slots)
        random_bits = uniforms(batch.seed[running], batch.generated[running]).view(np.int64)
        step = DecodeStep(tokens, positions, running, cache_slots, rows, random_bits, leaders)
        tokens, logprobs, entropies = self.runner.step(step, self.settings.params)
        batch.advance(running, cache_slots, tokens, logprobs, entropies)
        self.forwarded += len(leaders)
        self.running_per_step.append(len(running))

        finished = np.isin(tokens, list(self.settings.end_tokens))
        if stops := self.settings.stops:
            for index in stops.may_end(tokens):
                finished[index] |= stops.reached(batch.response(running[index]))
        over = finished | (batch.generated[running] == batch.limit[running])
        return self._stop(running[over], finished[over].tolist()) if over.any() else []

    def _stop(self, batch_slots: Ints, finished: list[bool]) -> list[SequenceState]:
        """Take sequences out of the batch, and release the cache slots that nothing will reuse."""
        lengths = self.batch.position[batch_slots]
        cache_slots = self.runner.read_table(batch_slots, int(lengths.max()))
        sequences = list(map(self.batch.remove, batch_slots.tolist(), finished))
        if not self.runner.recurrent:  # a hybrid's state has left with its batch slot
            row_of_job = {sequence.job: row for row, sequence in enumerate(sequences)}
            for job, row in row_of_job.items():
                if not job.continues:
                    self._cache_prompt(job.prompt, cache_slots[row])
                if job.keep and finished[row]:
                    self.kept[job] = cache_slots[row, : lengths[row]].copy()
                    self.allocator.retain(self.kept[job])
        self.allocator.release(cache_slots[np.arange(cache_slots.shape[1]) < lengths[:, None]])
        return sequences

    def _cache_prompt(self, prompt: Ints, cache_slots: Ints) -> None:
        key = _key(prompt)
        cached = self.prefix_cache.pop(key, None)
        if cached is None:
            cached = cache_slots[: len(prompt) - 1].copy()
            self.allocator.retain(cached)
        self.prefix_cache[key] = cached
        if len(self.prefix_cache) > self.settings.concurrent_rollouts // REFILL_SHARE:
            self._evict_oldest()

    def _free_up(self, needed: int, even_kept: bool = False) -> bool:
        """Evict cached prompts until `needed` cache slots are free, and return whether they are.

        With `even_kept`, waiting episodes lose their cache next, and are prefilled again later.
        """
        while self.allocator.free < needed and self.prefix_cache:
            self._evict_oldest()
        while even_kept and self.allocator.free < needed and self.kept:
            self.release(next(reversed(self.kept)))
        return self.allocator.free >= needed

    def _evict_oldest(self) -> None:
        self.allocator.release(self.prefix_cache.pop(next(iter(self.prefix_cache))))


def _key(tokens: Ints) -> bytes:
    return tokens.astype(np.int32).tobytes()
