"""The learning rate of each step."""

import math

from outrider.config import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """Steps count from 1, and none of them has a rate of 0."""
    assert config.lr
    warm_up = config.optimizer.warmup_steps
    if step <= warm_up:
        return config.lr * step / warm_up
    if config.optimizer.schedule == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - 1 - warm_up) / (config.steps - warm_up))) / 2
