"""The methods as functions of plain arrays, for use in any trainer. They need only NumPy."""

from outrider.evaluation.pass_at_k import pass_at_k
from outrider.functional.allocation import boundary_utility, extra_rollouts, gate_weights
from outrider.functional.estimators import (
    binary_maxrl_advantages,
    dr_grpo_advantages,
    graded_maxrl_advantages,
    grpo_advantages,
    maxrl_advantages,
    pass_at_k_advantages,
    reinforce_advantages,
    reinforce_baseline,
    rloo_advantages,
    w_reinforce_advantages,
)
from outrider.functional.shaping import answer_class, edas_branch, length_penalty, shape_advantages
from outrider.rewards.final_answer import final_answer
from outrider.rewards.notation import canonical

__all__ = [
    "answer_class",
    "binary_maxrl_advantages",
    "boundary_utility",
    "canonical",
    "dr_grpo_advantages",
    "edas_branch",
    "extra_rollouts",
    "final_answer",
    "gate_weights",
    "graded_maxrl_advantages",
    "grpo_advantages",
    "length_penalty",
    "maxrl_advantages",
    "pass_at_k",
    "pass_at_k_advantages",
    "reinforce_advantages",
    "reinforce_baseline",
    "rloo_advantages",
    "shape_advantages",
    "w_reinforce_advantages",
]
