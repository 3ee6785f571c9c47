"""What the lab models that know the prompts of SvS and PSRA have in common."""

from typing import Any

OBEDIENCE = 0.7
"""How often a lesson takes the strategy that its prompt names, and not one by habit.

Real models also follow instructions only in part, and a group in which every rollout obeys has no
advantage to learn from.
"""
PLACEBOS = ("care", "speed", "sense")
"""Instructions, such as `use care`, that the model knows and that change nothing."""


def method_settings(problems: int, trial_problems: int) -> dict[str, Any]:
    """Return the methods' settings, with prompts in the vocabulary of a model that has no English.

    The arguments are the numbers of problems on which strategies are found and certified.
    """
    discovery = {"wording_prompt": "name {solution}", "placebo": f"use {PLACEBOS[0]}"}
    sizes = {"exemplars": 1, "problems": problems, "samples": 16, "trial_problems": trial_problems}
    return {
        "svs": {"prompt": "pose {solution}", "examples": [], "fenced": False},
        "psra": {"discovery": discovery | sizes},
        "discovery": discovery | sizes,
    }
