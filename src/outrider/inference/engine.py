"""The built-in sampler: continuous batching over a cache in which no token is stored twice.

Rollouts that have the same tokens so far are one row of the batch, and fork when they draw
different tokens. Every decision depends on counts alone, never on time, so a run repeats exactly.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
import torch

from outrider.inference.base import Job, SamplerSettings
from outrider.inference.batch import RunningBatch, SequenceState
from outrider.inference.kv_cache import KvCacheAllocator
from outrider.inference.model_runner import ModelRunner
from outrider.inference.sampling import sample_tokens, uniforms
from outrider.models.policy import Policy
from outrider.models.prefix_tree import pack
from outrider.types import Completion, Ints, Metrics

HEADROOM = 256
"""A rollout is admitted if every live one could grow by this many tokens."""
REFILL_SHARE = 8
"""Waiting rollouts join once one lane in so many is idle, so that prefills come in batches."""


class FastSampler:
    """The built-in `Sampler`, for the model families of the fast path."""

    def __init__(self, static_shapes: bool) -> None:
        self.static_shapes = static_shapes
        self.engine: Engine | None = None

    def update_weights(self, policy: Policy, settings: SamplerSettings) -> None:
        """Start an engine on the policy's current weights."""
        self.sleep()
        self.engine = Engine(policy, settings, self.static_shapes)

    def generate(self, queue: deque[Job]) -> Iterator[tuple[Job, list[Completion]]]:
        assert self.engine
        return self.engine.generate(queue)

    def sleep(self) -> Metrics:
        metrics = self.engine.metrics() if self.engine else {}
        self.engine = None
        # Else the learner's lasting tensors would settle in the cache's blocks and pin them.
        torch.cuda.empty_cache()
        return metrics


class Engine:
    """Lives as long as one set of weights."""

    def __init__(self, policy: Policy, settings: SamplerSettings, static_shapes: bool) -> None:
        self.settings = settings
        self.prefill_tokens = 8192 if policy.hardware.cuda else 1024
        self.lanes = RunningBatch(settings.concurrent_rollouts, settings.params.max_new_tokens)
        self.slots = KvCacheAllocator(settings.cache_tokens)
        self.decoder = ModelRunner(
            policy, settings.cache_tokens, settings.concurrent_rollouts, static_shapes
        )
        self.waiting: deque[SequenceState] = deque()
        self.done: defaultdict[Job, dict[int, Completion]] = defaultdict(dict)
        self.prompts: dict[bytes, Ints] = {}
        """The slots of recent prompts, oldest first, kept for a method's next round."""
        self.live_per_step: list[int] = []
        self.forwarded = self.preempted = 0

    def generate(self, queue: deque[Job]) -> Iterator[tuple[Job, list[Completion]]]:
        while queue or self.waiting or self.lanes.tickets:
            if len(self.lanes.idle) * REFILL_SHARE >= self.settings.concurrent_rollouts:
                self._admit(queue)
            self._make_room()
            for ticket in self._step():
                done = self.done[ticket.job]
                done[ticket.number] = ticket.so_far
                if len(done) == len(ticket.job.seeds):
                    del self.done[ticket.job]
                    yield ticket.job, [done[number] for number in range(len(done))]

    def metrics(self) -> Metrics:
        live = np.array(self.live_per_step or [1])
        return {
            "sampler_steps": len(self.live_per_step),
            "sampler_forwarded_tokens": self.forwarded,
            "sampler_idle_share": float(1 - live.mean() / live.max()),
            "sampler_preempted": self.preempted,
        }

    def _admit(self, queue: deque[Job]) -> None:
        headroom = min(HEADROOM, self.settings.params.max_new_tokens)
        needed = headroom * len(self.lanes.tickets)
        admitted, contexts = 0, defaultdict[bytes, list[SequenceState]](list)
        while admitted < len(self.lanes.idle) and (self.waiting or queue):
            if not self.waiting:
                job = queue.popleft()
                self.waiting.extend(SequenceState(job, number) for number in range(len(job.seeds)))
            key = _key(tokens := self.waiting[0].tokens)
            needed += headroom + (0 if key in contexts else len(tokens))
            # With no other rollout live, one always fits: the budget holds a whole sequence.
            if not self._free_up(needed) and (admitted or self.lanes.tickets):
                break
            contexts[key].append(self.waiting.popleft())
            admitted += 1
        self._prefill(contexts)

    def _prefill(self, contexts: dict[bytes, list[SequenceState]]) -> None:
        new = []
        for key, tickets in contexts.items():
            if key in self.prompts:
                self._start(tickets, self.prompts[key])
            else:
                new.append(tickets)
        for tree in pack([tickets[0].tokens[:-1] for tickets in new], self.prefill_tokens):
            slots = self.slots.take(tree.size)
            if tree.size:
                self.decoder.prefill(tree, slots)
                self.forwarded += tree.size
            for member, path in zip(tree.members, tree.paths, strict=True):
                self._start(new[member], slots[path])

    def _start(self, tickets: list[SequenceState], cached: Ints) -> None:
        lanes = self.lanes.enter(tickets, cached)
        self.slots.hold(cached, len(tickets))
        self.decoder.widen(
            max(len(t.job.prompt) for t in tickets) + self.settings.params.max_new_tokens
        )
        self.decoder.begin(lanes, cached)

    def _make_room(self) -> None:
        """If the cache is full, the newest rollouts wait, and are read again when they return."""
        while not self._free_up(len(self.lanes.tickets)):
            self.waiting.extendleft(self._stop(self.lanes.live[-1:], finished=[False]))
            self.preempted += 1

    def _step(self) -> list[SequenceState]:
        """Draw one token in every live lane, and return the rollouts that this ends."""
        lanes, live = self.lanes, self.lanes.live
        identity = lanes.parent[live] << 32 | lanes.token[live]
        _, first, rows = np.unique(identity, return_index=True, return_inverse=True)
        leaders, slots = live[first], self.slots.take(len(first))
        self.slots.hold(slots[rows])
        self.decoder.write(live, lanes.position[live], slots[rows])
        logits = self.decoder.step(lanes.token[leaders], lanes.position[leaders], leaders, slots)
        chances = uniforms(lanes.seed[live], lanes.generated[live])
        tokens, logprobs, entropies = sample_tokens(logits, rows, chances, self.settings.params)
        lanes.advance(live, slots[rows], tokens, logprobs, entropies)
        self.forwarded += len(leaders)
        self.live_per_step.append(len(live))

        finished = np.isin(tokens, list(self.settings.end_tokens))
        if stops := self.settings.stops:
            for place in stops.may_end(tokens):
                finished[place] |= stops.reached(lanes.response(live[place]))
        over = finished | (lanes.generated[live] == self.settings.params.max_new_tokens)
        return self._stop(live[over], finished[over].tolist()) if over.any() else []

    def _stop(self, lanes: Ints, finished: list[bool]) -> list[SequenceState]:
        lengths = self.lanes.position[lanes]
        slots = self.decoder.read(lanes, int(lengths.max()))
        tickets = list(map(self.lanes.leave, lanes.tolist(), finished))
        for job, row in {ticket.job: row for row, ticket in enumerate(tickets)}.items():
            self._remember(job.prompt, slots[row])
        self.slots.release(slots[np.arange(slots.shape[1]) < lengths[:, None]])
        return tickets

    def _remember(self, prompt: Ints, slots: Ints) -> None:
        key = _key(prompt)
        cached = self.prompts.pop(key, None)
        if cached is None:
            cached = slots[: len(prompt) - 1].copy()
            self.slots.hold(cached)
        self.prompts[key] = cached
        if len(self.prompts) > self.settings.concurrent_rollouts // REFILL_SHARE:
            self._forget_oldest()

    def _free_up(self, needed: int) -> bool:
        while self.slots.free < needed and self.prompts:
            self._forget_oldest()
        return self.slots.free >= needed

    def _forget_oldest(self) -> None:
        self.slots.release(self.prompts.pop(next(iter(self.prompts))))


def _key(tokens: Ints) -> bytes:
    return tokens.astype(np.int32).tobytes()
