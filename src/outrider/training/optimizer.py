"""AdamW over unsharded or sharded weights, and the learning rate schedule."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from outrider import distributed
from outrider.config.training import OptimizerConfig, TrainConfig
from outrider.errors import InputError
from outrider.models.folders import SHARDS
from outrider.models.policy import Policy

OPTIMIZER_FILE = "optimizer.safetensors"


class Optimizer:
    """AdamW with gradient clipping, over the policy's trainable weights."""

    def __init__(self, policy: Policy, config: OptimizerConfig) -> None:
        self.policy, self.config, self.weights = policy, config, policy.trainable()
        if not self.weights:
            raise InputError("The model has no trainable parameter.")
        self.adam = torch.optim.AdamW(
            self.weights.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def step(self, lr: float) -> float:
        """Clip the gradient, update the weights, and return the gradient's norm before clipping.

        If the norm is not finite, the update is skipped.
        """
        gradients = [w.grad for w in self.weights.values() if w.grad is not None]
        shards = self._local(gradients)
        norm = _norm(shards)
        if math.isfinite(norm):
            if norm > self.config.max_grad_norm:
                torch._foreach_mul_(shards, self.config.max_grad_norm / (norm + 1e-6))
            self.adam.param_groups[0]["lr"] = lr
            self.adam.step()
        self.adam.zero_grad()
        return norm

    @torch.no_grad()
    def weight_norm(self) -> float:
        """Return the norm of all the trainable weights."""
        return _norm(self._local(list(self.weights.values())))

    def _local(self, tensors: list[Any]) -> list[Tensor]:
        return [each.to_local() for each in tensors] if self.policy.root else tensors

    def save(self, folder: Path) -> None:
        """Save the trained weights and the optimiser's state.

        An unsharded model's weights are written so that `from_pretrained` can read them.
        """
        moments = {
            f"{name}/{key}": value
            for name, weight in self.weights.items()
            for key, value in self.adam.state.get(weight, {}).items()
        }
        if self.policy.root:
            from outrider.models.sharding import save_tensors

            save_tensors({**self.weights, **moments}, folder / SHARDS)
        else:
            self.policy.save_trained(folder)
            save_file(moments, folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        """Restore the optimiser's state from a checkpoint. `Policy.load` restores the weights."""
        from outrider.models.sharding import load_tensors

        moments: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            moments[f"{name}/step"] = torch.zeros((), device=weight.device)
            moments |= {f"{name}/{k}": torch.zeros_like(weight) for k in ("exp_avg", "exp_avg_sq")}
        source = folder / SHARDS if (folder / SHARDS).is_dir() else folder
        for label in load_tensors(moments, source):
            name, _, key = label.rpartition("/")
            self.adam.state[self.weights[name]][key] = moments[label]


def _norm(shards: list[Tensor]) -> float:
    """Return the norm over the shards of all ranks."""
    return math.hypot(*distributed.gather(float(torch.nn.utils.get_total_norm(shards))))


def learning_rate(config: TrainConfig, step: int) -> float:
    """Return the learning rate of a step. Steps count from 1, and none has a rate of 0."""
    assert config.lr
    warm_up = config.optimizer.warmup_steps
    if step <= warm_up:
        return config.lr * step / warm_up
    if config.optimizer.schedule == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - 1 - warm_up) / (config.steps - warm_up))) / 2
