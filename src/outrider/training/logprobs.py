"""Log-probs and their gradient, for one chunk of logits at a time.

The loss of a chunk is differentiated as soon as it is known, so logits are neither kept for the
backward pass nor computed twice. Their gradient overwrites them.

Shapes: R rows, V vocabulary, U distinct (row, token) cells, N tokens, of which several may share a
cell. `raw` is the output of the LM head, and `z` is that with the model's scale and cap and the
temperature applied.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.config.sampling import SamplingParams
from outrider.models.logits import Head, kept_tokens, row_blocks
from outrider.models.policy import Policy
from outrider.models.working_weights import gradient_of
from outrider.training.micro_batches import MicroBatch
from outrider.types import Floats

CPU_VOCAB_CHUNK = 2048
TokenLoss = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes tokens' indices in the micro-batch, log-probs and entropies, and returns their loss."""


class _Chunk(NamedTuple):
    """Rows of a forward pass's output, and the tokens that they predict."""

    rows_R: Tensor
    indices_N: Tensor
    cell_N: Tensor
    row_U: Tensor
    token_U: Tensor


class _Softmax(NamedTuple):
    """What the loss needs of a chunk's distributions. Autograd goes back as far as these."""

    z_U: Tensor
    log_sum_R: Tensor
    entropy_R: Tensor | None
    kept_RV: Tensor | None

    def logprobs(self, chunk: _Chunk) -> Tensor:
        """Return the log-prob of each of the chunk's tokens."""
        log_sum_U = self.log_sum_R[chunk.row_U]
        if self.kept_RV is not None:
            # Rounding or an update can move a sampled token out of the nucleus. It then joins it.
            inside_U = self.kept_RV[chunk.row_U, chunk.token_U]
            log_sum_U = log_sum_U.where(inside_U, log_sum_U.logaddexp(self.z_U))
        return (self.z_U - log_sum_U)[chunk.cell_N]


class OutputLayer:
    """Computes log-probs from a forward pass's output, and backpropagates through them.

    They are those of the distribution that was sampled: after temperature, top-k and top-p.
    """

    def __init__(self, policy: Policy, params: SamplingParams, chunk_rows: int) -> None:
        self.policy, self.params, self.chunk_rows = policy, params, chunk_rows
        self.dtype = policy.hardware.master
        # On the plain path the model has already applied its own LM head, scale and cap.
        self.linear = policy.model.get_output_embeddings() if policy.fast else None
        self.head = policy.fast_path.head if policy.fast_path else Head()
        self.buffer = torch.empty(0)

    @torch.no_grad()
    def logprobs(self, states: Tensor, batch: MicroBatch) -> Floats:
        """Return the log-prob of each response token in the micro-batch, without gradient."""
        result = torch.empty(len(batch.rows), dtype=self.dtype, device=states.device)
        for chunk in self._chunks(batch, states.device):
            softmax = self._softmax(self._raw(states[chunk.rows_R]), chunk, with_entropy=False)
            result[chunk.indices_N] = softmax.logprobs(chunk)
        return result.cpu().numpy()

    def backward(
        self, states: Tensor, batch: MicroBatch, loss: TokenLoss, with_entropy: bool
    ) -> Floats:
        """Add the gradient of `loss` to the model's, and return the log-probs."""
        result = torch.empty(len(batch.rows), dtype=self.dtype, device=states.device)
        states_grad = torch.zeros_like(states)
        for chunk in self._chunks(batch, states.device):
            inputs = states.detach()[chunk.rows_R]
            raw_RV = self._raw(inputs)
            softmax = self._softmax(raw_RV, chunk, with_entropy)
            softmax.z_U.requires_grad_(), softmax.log_sum_R.requires_grad_()
            entropy_N = None
            if softmax.entropy_R is not None:
                entropy_N = softmax.entropy_R.requires_grad_()[chunk.row_U[chunk.cell_N]]
            logprobs_N = softmax.logprobs(chunk)
            result[chunk.indices_N] = logprobs_N.detach()
            loss(chunk.indices_N, logprobs_N, entropy_N).backward()
            self._overwrite_with_gradient(raw_RV, chunk, softmax)
            states_grad[chunk.rows_R] = self._inputs_grad(raw_RV, inputs).to(states.dtype)
        states.backward(states_grad)
        return result.cpu().numpy()

    def _chunks(self, batch: MicroBatch, device: torch.device) -> Iterator[_Chunk]:
        targets = np.concatenate([sample.completion.tokens for sample in batch.samples])
        distinct, row_of = np.unique(batch.rows, return_inverse=True)
        count = -(-len(distinct) // self.chunk_rows)
        for rows in np.array_split(np.arange(len(distinct)), count):
            indices = np.flatnonzero((row_of >= rows[0]) & (row_of <= rows[-1]))
            pairs = (row_of[indices] - rows[0]) << 32 | targets[indices]
            cells, cell_of = np.unique(pairs, return_inverse=True)
            arrays = distinct[rows], indices, cell_of, cells >> 32, cells & 0xFFFFFFFF
            yield _Chunk(*(torch.as_tensor(array, device=device) for array in arrays))

    @torch.no_grad()
    def _raw(self, inputs: Tensor) -> Tensor:
        if self.linear is None:
            return inputs
        weight = self.linear.weight
        if len(self.buffer) < len(inputs):  # reused, since fresh memory is slow to touch
            self.buffer = weight.new_empty(len(inputs), len(weight))
        raw_RV = torch.mm(inputs.to(weight.dtype), weight.T, out=self.buffer[: len(inputs)])
        return raw_RV if self.linear.bias is None else raw_RV.add_(self.linear.bias)

    @torch.no_grad()
    def _softmax(self, raw_RV: Tensor, chunk: _Chunk, with_entropy: bool) -> _Softmax:
        params, scaling = self.params, (self.head, self.params.temperature)
        fused, parts = self.policy.compiler.fused(_normalise), []
        for block in row_blocks(raw_RV):
            kept = None
            if params.top_p < 1 or params.top_k:
                kept = kept_tokens(_z(raw_RV[block], *scaling), params.top_p, params.top_k)
            parts.append((*fused(raw_RV[block], kept, *scaling, with_entropy), kept))
        log_sum_R, entropy_R, kept_RV = (
            None if column[0] is None else torch.cat(column) for column in zip(*parts, strict=True)
        )
        assert log_sum_R is not None
        z_U = _z(raw_RV[chunk.row_U, chunk.token_U], *scaling).clone()
        return _Softmax(z_U, log_sum_R, entropy_R, kept_RV)

    @torch.no_grad()
    def _overwrite_with_gradient(self, raw_RV: Tensor, chunk: _Chunk, softmax: _Softmax) -> None:
        scaling, kept_RV = (self.head, self.params.temperature), softmax.kept_RV
        leaves = [x for x in (softmax.log_sum_R, softmax.entropy_R) if x is not None]
        rows_RX = torch.stack([each for x in leaves for each in (x, x.grad)], dim=1)  # type: ignore[misc]
        # In a token's own cell two terms nearly cancel, so they are added before any rounding.
        cells = chunk.row_U[:, None], chunk.token_U[:, None]
        own_U1 = raw_RV[cells].to(self.dtype)
        assert softmax.z_U.grad is not None
        direct_U1 = softmax.z_U.grad[:, None] * _slope(own_U1, *scaling)
        _to_gradient(
            own_U1, None if kept_RV is None else kept_RV[cells], rows_RX[chunk.row_U], *scaling
        )
        fused = self.policy.compiler.fused(_to_gradient)
        for block in row_blocks(raw_RV):
            kept = None if kept_RV is None else kept_RV[block]
            fused(raw_RV[block], kept, rows_RX[block], *scaling)
        raw_RV[cells] = (own_U1 + direct_U1).to(raw_RV.dtype)

    @torch.no_grad()
    def _inputs_grad(self, grad_RV: Tensor, inputs: Tensor) -> Tensor:
        """Return the gradient of the LM head's inputs, and accumulate that of its parameters.

        The weight is the model's largest tensor, so its gradient is accumulated in place.
        """
        if self.linear is None:
            return grad_RV
        weight, bias, inputs = self.linear.weight, self.linear.bias, inputs.to(grad_RV.dtype)
        if bias is not None and bias.requires_grad:
            gradient_of(bias).add_(grad_RV.sum(0, dtype=self.dtype))
        if weight.requires_grad:
            total = gradient_of(self.policy.working.master_of(weight))
            if total.dtype == weight.dtype:
                total.addmm_(grad_RV.T, inputs)
            else:
                # A CPU works in parts, so that each is upcast and added while it is in cache.
                size = CPU_VOCAB_CHUNK if inputs.is_cpu else len(weight)
                for part, grad in zip(total.split(size), grad_RV.split(size, 1), strict=True):
                    part += grad.T @ inputs
        return grad_RV @ weight


def _z(raw: Tensor, head: Head, temperature: float, kept: Tensor | None = None) -> Tensor:
    z = head.tempered(raw, temperature)
    return z if kept is None else z.where(kept, -torch.inf)


def _slope(raw: Tensor, head: Head, temperature: float) -> Tensor | float:
    """Return the derivative of z with respect to the raw logits."""
    slope = head.scale / temperature
    return slope * (1 - (head.tempered(raw, 1) / head.cap) ** 2) if head.cap else slope


def _normalise(
    raw_RV: Tensor, kept_RV: Tensor | None, head: Head, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Return each row's log-sum-exp, and its entropy if that is asked for."""
    z_RV = _z(raw_RV, head, temperature, kept_RV)
    log_sum_R = z_RV.logsumexp(-1)
    if not with_entropy:
        return log_sum_R, None
    logprobs_RV = z_RV - log_sum_R[:, None]
    return log_sum_R, -(logprobs_RV.exp() * logprobs_RV).nansum(-1)


def _to_gradient(
    raw_RV: Tensor, kept_RV: Tensor | None, rows_RX: Tensor, head: Head, temperature: float
) -> None:
    """Replace the raw logits by the gradient that reaches them through their row's statistics.

    The columns of `rows_RX` are the log-sum-exp L and its gradient, and then any entropy H and its
    gradient. ∂L/∂z = p, and ∂H/∂z = −p · (log p + H).
    """
    log_sum, factor, *of_entropy = rows_RX.split(1, dim=1)
    logprobs_RV = _z(raw_RV, head, temperature, kept_RV) - log_sum
    if of_entropy:
        entropy, entropy_grad = of_entropy
        factor = factor - entropy_grad * (logprobs_RV + entropy).nan_to_num(neginf=0)
    raw_RV.copy_(logprobs_RV.exp_().mul_(factor * _slope(raw_RV, head, temperature)))
