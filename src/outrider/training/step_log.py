"""The line that each training step prints."""

import logging
import math
from collections import deque
from datetime import timedelta
from statistics import fmean

from outrider import console
from outrider.config.training import TrainConfig
from outrider.types import Metrics

logger = logging.getLogger(__name__)

STEPS_FOR_ETA = 20


class StepLog:
    """Prints a step's main metrics and the time left, and moves the progress bar on."""

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.seconds = config, deque[float](maxlen=STEPS_FOR_ETA)

    def show(self, metrics: Metrics) -> None:
        """Print the line for a step with these metrics."""
        self.seconds.append(metrics["seconds"])
        steps = self.config.steps
        if budget := self.config.total_tokens:
            by_tokens = math.ceil((budget - metrics["total_tokens"]) / metrics["generated_tokens"])
            steps = min(steps, metrics["step"] + max(by_tokens, 0))
        console.advance(1, total=steps)
        left = timedelta(seconds=round(fmean(self.seconds) * (steps - metrics["step"])))
        reward = "none" if metrics["reward"] is None else f"{metrics['reward']:.3f}"
        kl = f"kl {metrics['kl']:.2g}  " if "kl" in metrics else ""
        turns = f"turns {metrics['turns']:.1f}  " if "turns" in metrics else ""
        logger.info(
            f"step {metrics['step']}/{steps}  reward {reward}  "
            f"entropy {metrics['entropy']:.2f}  {kl}{turns}"
            f"trained {metrics['trained_rollouts']}/{metrics['rollouts']}  "
            f"{metrics['seconds']:.1f} s  ETA {left}"
        )
