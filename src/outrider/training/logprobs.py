"""Log-probs and their gradient, for one chunk of logits at a time.

The loss of a chunk is differentiated as soon as it is known, so logits are neither kept for the
backward pass nor computed twice. Shapes: R rows, N tokens (rows may repeat), V vocabulary.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from outrider.models.attention import logit_cap, soft_cap
from outrider.models.policy import Policy
from outrider.training.micro_batches import MicroBatch
from outrider.types import Floats

CPU_VOCAB_CHUNK = 2048
TokenLoss = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes tokens' indices in the micro-batch, log-probs and entropies, and returns their loss."""


class OutputLayer:
    """Computes log-probs from a forward pass's output, and backpropagates through them.

    It holds the LM head in the compute dtype, so make a new one for each micro-batch.
    """

    def __init__(self, policy: Policy, temperature: float, chunk_rows: int) -> None:
        self.temperature, self.chunk_rows = temperature, chunk_rows
        self.dtype = policy.hardware.master
        # On the plain path the model has already applied its own LM head and any logit scaling.
        self.master = policy.model.lm_head.weight if policy.fast else None
        self.weight = (
            None if self.master is None else self.master.detach().to(policy.hardware.dtype)
        )
        self.cap = logit_cap(policy.model) if policy.fast else None

    @torch.no_grad()
    def logprobs(self, states: Tensor, batch: MicroBatch) -> Floats:
        """Return the log-prob of each response token in the micro-batch, without gradient."""
        result = torch.empty(len(batch.rows), dtype=self.dtype, device=states.device)
        for rows_R, indices_N, cells in self._chunks(batch, states.device):
            result[indices_N] = self._tempered(self._logits(states[rows_R])).log_softmax(-1)[cells]
        return result.cpu().numpy()

    def backward(
        self, states: Tensor, batch: MicroBatch, loss: TokenLoss, with_entropy: bool
    ) -> Floats:
        """Add the gradient of `loss` to the model's, and return the log-probs."""
        result = torch.empty(len(batch.rows), dtype=self.dtype, device=states.device)
        states_grad = torch.zeros_like(states)
        for rows_R, indices_N, cells in self._chunks(batch, states.device):
            inputs = states.detach()[rows_R]
            logits_RV = self._logits(inputs)
            logprobs_RV = self._tempered(logits_RV).log_softmax(-1)
            result[indices_N] = logprobs_N = logprobs_RV[cells]
            entropy_R = entropy_N = None
            if with_entropy:
                entropy_R = (-logprobs_RV.exp() * logprobs_RV).nansum(-1).requires_grad_()
                entropy_N = entropy_R[cells[0]]
            loss(indices_N, logprobs_N.requires_grad_(), entropy_N).backward()
            grad_RV = self._logits_grad(logprobs_RV, cells, logprobs_N, entropy_R)
            if self.cap:
                grad_RV *= 1 - (logits_RV / self.cap) ** 2
            states_grad[rows_R] = self._inputs_grad(grad_RV, inputs).to(states.dtype)
        states.backward(states_grad)
        return result.cpu().numpy()

    def _chunks(
        self, batch: MicroBatch, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, Tensor]]]:
        """Yield each chunk's rows, the tokens that they predict, and those tokens' logit cells."""
        targets = np.concatenate([sample.completion.tokens for sample in batch.samples])
        distinct, row_of = np.unique(batch.rows, return_inverse=True)
        chunks = -(-len(distinct) // self.chunk_rows)
        for chunk in np.array_split(np.arange(len(distinct)), chunks):
            indices = np.flatnonzero((row_of >= chunk[0]) & (row_of <= chunk[-1]))
            arrays = distinct[chunk], indices, row_of[indices] - chunk[0], targets[indices]
            rows_R, indices_N, *cells = (torch.as_tensor(a, device=device).long() for a in arrays)
            yield rows_R, indices_N, (cells[0], cells[1])

    def _logits(self, inputs: Tensor) -> Tensor:
        if self.weight is not None:
            inputs = inputs.to(self.weight.dtype) @ self.weight.T
        return soft_cap(inputs.to(self.dtype), self.cap)

    def _tempered(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits / self.temperature

    @torch.no_grad()
    def _logits_grad(
        self,
        logprobs_RV: Tensor,
        cells: tuple[Tensor, Tensor],
        logprobs_N: Tensor,
        entropy_R: Tensor | None,
    ) -> Tensor:
        """Return the gradient of the loss with respect to the logits. It overwrites `logprobs_RV`.

        With z = logits / temperature: ∂log p(t)/∂z = onehot(t) − p, and ∂H/∂z = −p·(log p + H).
        """
        assert logprobs_N.grad is not None
        target_grad_N = logprobs_N.grad / self.temperature
        row_grad = target_grad_N.new_zeros(len(logprobs_RV))
        row_grad = row_grad.index_put_(cells[:1], target_grad_N, accumulate=True)[:, None]
        if entropy_R is not None and entropy_R.grad is not None:
            surprise_RV = (logprobs_RV + entropy_R[:, None]).nan_to_num(neginf=0)
            row_grad = row_grad + entropy_R.grad[:, None] / self.temperature * surprise_RV
        return logprobs_RV.exp_().mul_(-row_grad).index_put_(cells, target_grad_N, accumulate=True)

    def _inputs_grad(self, grad_RV: Tensor, inputs: Tensor) -> Tensor:
        """Return the gradient of the LM head's inputs, and accumulate that of its weight.

        The weight is the model's largest tensor, so its gradient is accumulated in place.
        """
        if self.master is None or self.weight is None:
            return grad_RV
        grad_RV, inputs = grad_RV.to(self.weight.dtype), inputs.to(self.weight.dtype)
        if self.master.requires_grad:
            if self.master.grad is None:
                self.master.grad = torch.zeros_like(self.master)
            if self.weight.dtype == self.master.dtype:
                self.master.grad.addmm_(grad_RV.T, inputs)
            else:
                # A CPU works in chunks, so that each is upcast and added while it is in cache.
                size = CPU_VOCAB_CHUNK if inputs.is_cpu else len(self.weight)
                for total, grad in zip(
                    self.master.grad.split(size), grad_RV.split(size, 1), strict=True
                ):
                    total += grad.T @ inputs
        return grad_RV @ self.weight
