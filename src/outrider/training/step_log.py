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

    def show(self, m: Metrics) -> None:
        """Print the line for a step with these metrics."""
        self.seconds.append(m["seconds"])
        steps = self.config.steps
        if budget := self.config.total_tokens:
            by_tokens = math.ceil((budget - m["total_tokens"]) / m["generated_tokens"])
            steps = min(steps, m["step"] + max(by_tokens, 0))
        console.advance(1, total=steps)
        left = timedelta(seconds=round(fmean(self.seconds) * (steps - m["step"])))
        reward = "none" if m["reward"] is None else f"{m['reward']:.3f}"
        logger.info(
            f"step {m['step']}/{steps}  reward {reward}  entropy {m['entropy']:.2f}  "
            f"trained {m['trained_rollouts']}/{m['rollouts']}  {m['seconds']:.1f} s  ETA {left}"
        )
