"""Start-up checks of the three fast pieces of CUDA, each against stock PyTorch on a small input.

A piece may be unable to run on a machine: Triton, for one, needs a C compiler and Python's headers.
A piece that fails its check stays off, and stock PyTorch does its work.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from outrider import distributed
from outrider.errors import first_line
from outrider.inference.cuda_graphs import CudaGraphRunner
from outrider.inference.kv_cache import DecodeRows
from outrider.inference.mixers import DecodeAttention
from outrider.inference.stock_attention import stock_attention
from outrider.models.fast_path import AttentionShape
from outrider.models.hardware import Hardware
from outrider.models.prefix_tree import pack
from outrider.models.tree_attention import TiledAttention
from outrider.models.varlen_attention import VarlenAttention, suits_flash

logger = logging.getLogger(__name__)

TOLERANCE = {torch.bfloat16: 0.03, torch.float32: 0.003}
"""The largest error, as a share of the result's norm."""
WINDOW = 40
"""Replaces a model's sliding window, so that the small inputs reach past it."""


def with_working_kernels(
    hardware: Hardware, shapes: list[AttentionShape], experts: bool = False
) -> Hardware:
    """Return the hardware with those fast pieces switched on that work for these layers."""
    if not hardware.cuda:
        return hardware

    def works(name: str, check: Callable[[Hardware, AttentionShape], None]) -> bool:
        fault = None
        try:
            for shape in shapes:
                window = WINDOW if shape.layer.window else None
                check(hardware, shape._replace(layer=shape.layer._replace(window=window)))
        except Exception as error:
            fault = first_line(error)
        if fault := next(filter(None, distributed.gather(fault)), None):
            logger.warning(f"{name} failed its check, so slower stock PyTorch is used: {fault}")
        return not fault

    has_flash = torch.cuda.get_device_capability(hardware.device) >= (8, 0)
    flash = has_flash and works("Variable-length FlashAttention", _check_flash)
    triton = works("The Triton decoding kernel", _check_triton)
    # Stock attention reads the batch's longest length on the host, which a graph cannot do.
    graphs = triton and (not experts or _can_capture_experts(hardware))
    graphs = graphs and works("CUDA graph capture", _check_graphs)
    return replace(hardware, flash_attention=flash, triton=triton, cuda_graphs=graphs)


def _can_capture_experts(hardware: Hardware) -> bool:
    """Return whether PyTorch has a grouped product that does not wait for the device.

    Without one, a capture makes transformers copy an expert's weights for each token that uses it,
    which takes tens of gigabytes in a full batch.
    """
    major, _ = torch.cuda.get_device_capability(hardware.device)
    if not (native := major in (9, 10) and hardware.dtype == torch.bfloat16):
        logger.info("Experts decode without CUDA graphs, which need bf16 on an H100 or a B200.")
    return native


def _check_flash(hardware: Hardware, shape: AttentionShape) -> None:
    sequences = [np.append(np.zeros(50, int), np.full(n, n)) for n in (1, 9, 70)]
    (tree,) = pack(sequences, 1000)
    query, key, value = _inputs(hardware, shape, tree.size)
    if not suits_flash(shape.layer, query):
        return
    results = []
    for attend in VarlenAttention(tree, hardware.device), TiledAttention(tree, hardware):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in (query, key, value)]
            output = attend(shape.layer, *leaves)
            output.backward(query)
        results.append([output.detach(), *(leaf.grad for leaf in leaves)])
    for actual, expected in zip(*results, strict=True):
        assert actual is not None and expected is not None
        _compare(actual, expected)


def _check_triton(hardware: Hardware, shape: AttentionShape) -> None:
    from outrider.inference.triton_attention import triton_attention

    positions = torch.tensor([0, 33, 99], device=hardware.device)
    actual, expected = (_decoder(hardware, shape, a) for a in (triton_attention, stock_attention))
    _compare(actual(positions), expected(positions))


def _check_graphs(hardware: Hardware, shape: AttentionShape) -> None:
    from outrider.inference.triton_attention import triton_attention

    graphs, captured = CudaGraphRunner(hardware.device), _decoder(hardware, shape, triton_attention)
    stock = _decoder(hardware, shape, stock_attention)
    for positions in torch.tensor([[0, 33, 98], [1, 34, 99], [50, 2, 7]]):
        _compare(graphs.run(captured, positions, None), stock(positions.to(hardware.device)))
        if graphs.fault:
            raise RuntimeError(graphs.fault)


def _decoder(
    hardware: Hardware, shape: AttentionShape, attention: DecodeAttention
) -> Callable[[Tensor], Tensor]:
    """Return a decoding step's attention for three rows, as a function of their positions."""
    cache_2SGD = torch.stack(_inputs(hardware, shape, 300)[1:])
    batch_slots = torch.arange(3, device=hardware.device)
    table = torch.arange(300, dtype=torch.int32, device=hardware.device).view(100, 3).T.contiguous()
    inputs = _inputs(hardware, shape, 3)

    def attend(positions: Tensor) -> Tensor:
        rows = DecodeRows(table, batch_slots, positions, table[batch_slots, positions].long())
        return attention(shape.layer, rows, *inputs, cache_2SGD)

    return attend


def _inputs(hardware: Hardware, shape: AttentionShape, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return random queries, keys and values whose scores have a standard deviation of 1."""
    generator = torch.Generator().manual_seed(count)
    query, key, value = (
        torch.randn(count, heads, shape.size, generator=generator).to(
            hardware.device, hardware.dtype
        )
        for heads in (shape.heads, shape.groups, shape.groups)
    )
    return query / (shape.layer.scale * shape.size**0.5), key, value


def _compare(actual: Tensor, expected: Tensor) -> None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= TOLERANCE[expected.dtype]:
        raise ArithmeticError(f"its result is off by {error:.0%}.")
