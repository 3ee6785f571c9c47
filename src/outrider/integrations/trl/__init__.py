"""Outrider's methods and its pass@k evaluation, inside TRL's `GRPOTrainer`."""

from outrider.integrations.trl.callback import PassAtKCallback
from outrider.integrations.trl.trainer import OutriderGRPOTrainer

__all__ = ["OutriderGRPOTrainer", "PassAtKCallback"]
