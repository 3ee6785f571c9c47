"""The sampler's work on the device: the forward passes, the KV cache, and drawing tokens."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.config.sampling import SamplingParams
from outrider.inference.cuda_graphs import CudaGraphRunner, padded_size
from outrider.inference.kv_cache import SCRATCH, DecodeRows
from outrider.inference.mixers import (
    Decode,
    DecodeAttention,
    Extend,
    ModelMemory,
    Prefill,
    run_model,
)
from outrider.inference.sampling import draw, on_host
from outrider.inference.stock_attention import stock_attention
from outrider.inference.weights import SamplerModel
from outrider.models.hardware import Hardware
from outrider.models.policy import Policy
from outrider.models.prefix_tree import PrefixTree
from outrider.models.tree_mixer import TreeMixer
from outrider.types import Floats, Ints

logger = logging.getLogger(__name__)

WARM_UP_ROWS = 131
LEAST_COMPILED_ROWS = 128
"""On fewer rows, a CPU loses more in calling a compiled layer than it gains in the layer."""


class DecodeStep(NamedTuple):
    """The inputs of one decoding step, with an entry for each running sequence.

    Sequences with the same tokens share a row of the forward pass, which their leader runs.
    """

    tokens: Ints
    positions: Ints
    batch_slots: Ints
    cache_slots: Ints
    rows: Ints
    random_bits: Ints
    """The bits of the float64 in [0, 1) with which each sequence draws its token."""
    leaders: Ints
    """For each row, the index of a sequence that has it."""


class ModelRunner:
    """Runs prefill and decoding passes, and owns the memory that they read and write.

    One more batch slot and one more cache slot than asked for take the padding of CUDA graphs.
    """

    def __init__(self, policy: Policy, cache_slots: int, batch_slots: int) -> None:
        assert policy.fast_path
        self.policy, self.hardware, self.device = policy, policy.hardware, policy.hardware.device
        self.head, self.recurrent = policy.fast_path.head, bool(policy.fast_path.state_numbers)
        self.weights, self.attention = SamplerModel(policy), _decode_attention(self.hardware)
        self.resize(cache_slots, batch_slots)

    def resize(self, cache_slots: int, batch_slots: int) -> None:
        """Forget every sequence and graph, and take this many slots from now on."""
        self.memory, self.spare_slot = ModelMemory(cache_slots + 1, batch_slots + 1), batch_slots
        self.graphs = CudaGraphRunner(self.device) if self.policy.hardware.cuda_graphs else None
        self.table = torch.zeros(batch_slots + 1, 1, dtype=torch.int32, device=self.device)

    def grow_table(self, length: int) -> None:
        """Make sure that the table has room for sequences of `length` tokens."""
        if length > self.table.shape[1]:
            missing = 2 * length - self.table.shape[1]
            self.table = torch.nn.functional.pad(self.table, (0, missing))
            if self.graphs:
                self.graphs.reset()

    def write_prefix(self, batch_slots: Ints, cache_slots: Ints) -> None:
        """Record the same cache slots as the first tokens of each sequence."""
        entries = torch.as_tensor(cache_slots, dtype=torch.int32, device=self.device)
        self.table[torch.as_tensor(batch_slots, device=self.device), : len(cache_slots)] = entries

    def read_table(self, batch_slots: Ints, length: int) -> Ints:
        """Return the cache slots of the first `length` positions, as (sequences, length)."""
        return self.table[torch.as_tensor(batch_slots, device=self.device), :length].cpu().numpy()

    @torch.no_grad()
    def prefill(self, tree: PrefixTree, cache_slots: Ints, batch_slots: list[Ints]) -> None:
        """Run the model over `tree`, and store each node's keys and values in its cache slot.

        `batch_slots` has, for each member, the sequences that continue it.
        """
        members = np.repeat(np.arange(len(batch_slots)), list(map(len, batch_slots)))
        owners_2N = torch.as_tensor(
            np.stack([np.concatenate(batch_slots), members]), device=self.device
        )
        if not tree.size:
            return self.memory.forget(owners_2N[0])
        inputs = np.stack([tree.tokens, tree.positions, cache_slots])
        tokens_T, positions_T, cache_slots_T = torch.as_tensor(inputs, device=self.device)
        mixer = Prefill(self.memory, TreeMixer(tree, self.hardware), cache_slots_T, *owners_2N)
        with self.hardware.autocast():
            run_model(self.weights.model, tokens_T, positions_T, mixer)

    @torch.no_grad()
    def extend(self, rows_4T: Ints, most_rows: int) -> None:
        """Run and cache tokens that follow cached ones, such as a tool's result.

        A row has a token, its position, its batch slot and its cache slot, which the table already
        holds. The rows of one sequence are in order.
        """
        for start in range(0, rows_4T.shape[1], most_rows):
            part_4B = np.ascontiguousarray(rows_4T[:, start : start + most_rows], np.int64)
            tokens_B, positions_B, *slots = torch.as_tensor(part_4B, device=self.device)
            rows = DecodeRows(self.table, slots[0], positions_B, slots[1])
            with self.hardware.autocast():
                mixer = Extend(self.memory, rows, self.attention)
                run_model(self.weights.model, tokens_B, positions_B, mixer)

    @torch.no_grad()
    def step(self, step: DecodeStep, params: SamplingParams) -> tuple[Ints, Floats, Floats]:
        """Run and cache each sequence's newest token, and draw its next one.

        Returns the tokens with their log-probs and entropies.
        """
        count = len(step.tokens)
        size = padded_size(count) if self.graphs else count
        inputs_7N = self._padding(size)
        for padded, values in zip(inputs_7N, step, strict=True):
            padded[: len(values)] = values
        if self.graphs:
            forward = partial(self._forward, params, size)
            drawn_3N = self.graphs.run(forward, torch.from_numpy(inputs_7N), _kind(params))
            if self.graphs.fault:
                logger.warning(f"This model decodes without CUDA graphs: {self.graphs.fault}")
                self.policy.hardware = replace(self.hardware, cuda_graphs=False)
                self.graphs = None
        else:
            inputs = torch.as_tensor(inputs_7N, device=self.device)
            drawn_3N = self._forward(params, len(step.leaders), inputs)
        return on_host(drawn_3N[:, :count])

    @torch.no_grad()
    def compile(self, params: SamplingParams) -> None:
        """Compile the layers, and the drawing of tokens, if the policy's compiler is enabled."""

        def work() -> None:
            inputs = torch.as_tensor(self._padding(WARM_UP_ROWS), device=self.device)
            self._forward(params, WARM_UP_ROWS, inputs)

        self.policy.compiler.warm_up(_kind(params), work)

    def _padding(self, size: int) -> Ints:
        """Return a step of sequences in the spare slots, with rows that all repeat the last one."""
        return np.tile([[0], [0], [self.spare_slot], [SCRATCH], [0], [0], [size - 1]], size)

    def _forward(self, params: SamplingParams, row_count: int, inputs_7N: Tensor) -> Tensor:
        _, positions_N, batch_slots_N, cache_slots_N, rows_N, bits_N, leaders_N = inputs_7N
        self.table[batch_slots_N, positions_N] = cache_slots_N.int()
        of_rows_4B = inputs_7N[:4].index_select(1, leaders_N[:row_count])
        tokens_B, positions_B, batch_slots_B, cache_slots_B = of_rows_4B
        rows = DecodeRows(self.table, batch_slots_B, positions_B, cache_slots_B)
        model, mixer = self.weights.model, Decode(self.memory, rows, self.attention)
        worth_compiling = self.hardware.cuda or row_count >= LEAST_COMPILED_ROWS
        with self.hardware.autocast(), self.policy.compiler.only_if(worth_compiling):
            raw_BV = model.get_output_embeddings()(run_model(model, tokens_B, positions_B, mixer))
        uniforms_N = bits_N.view(torch.float64)
        return draw(raw_BV, rows_N, uniforms_N, params, self.head, self.policy.compiler)


def _kind(params: SamplingParams) -> tuple[float, ...]:
    """Return the settings that shape a decoding step's code."""
    return params.temperature, params.top_p, params.top_k


def _decode_attention(hardware: Hardware) -> DecodeAttention:
    # Both kernels' libraries are slow to import, and Triton exists on Linux only.
    if hardware.triton:
        from outrider.inference.triton_attention import triton_attention

        return triton_attention
    if hardware.cuda:
        return stock_attention
    from outrider.inference.numba_attention import numba_attention

    return numba_attention
