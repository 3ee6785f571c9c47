"""Outrider's advantage estimators for verl. They need only NumPy and torch."""

from outrider.integrations.verl.error_classes import wrong_score
from outrider.integrations.verl.estimator import Estimator

__all__ = ["Estimator", "wrong_score"]
