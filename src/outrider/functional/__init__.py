"""The methods as plain functions of rewards and answers, for use in any trainer. No torch."""

from outrider.algorithms.bbg import boundary_utility, gate_weights
from outrider.algorithms.dars import extra_rollouts
from outrider.algorithms.edas import shape_advantages
from outrider.evaluation.pass_at_k import pass_at_k
from outrider.rewards.final_answer import final_answer
from outrider.rewards.notation import canonical

__all__ = [
    "boundary_utility",
    "canonical",
    "extra_rollouts",
    "final_answer",
    "gate_weights",
    "pass_at_k",
    "shape_advantages",
]
