"""The model of memory against a simulation. `benchmarks/memory.py` runs all the cases."""

import pytest
from simulated_memory import MODES, PROMPTS, extrapolated_peak, memory_model, whole_peak

from outrider.models.budgets import choose_budgets


def planned(name, gb, prompts, mode):
    memory = memory_model(name, gb, PROMPTS[prompts], MODES[mode])
    return memory, choose_budgets(memory)


@pytest.mark.parametrize(
    ("name", "gb", "prompts", "mode", "offload"),
    [
        ("SmolLM2-1.7B", 24, "long", "LoRA", False),
        ("Qwen2.5-1.5B", 80, "shared", "full", False),
        ("Qwen3-0.6B", 24, "short", "KL", False),
        ("Qwen2.5-1.5B", 24, "short", "full", True),
        ("Qwen2.5-7B", 24, "long", "KL", True),
    ],
)
def test_an_accepted_run_fits_and_its_estimate_is_close(name, gb, prompts, mode, offload):
    memory, budgets = planned(name, gb, prompts, mode)
    peak = extrapolated_peak(name, memory.config, budgets, PROMPTS[prompts])
    assert budgets.offload == offload and peak + memory.runtime(budgets) < gb * 1e9
    assert memory.peak(budgets) - memory.runtime(budgets) == pytest.approx(peak, rel=0.15)


def test_extrapolating_from_a_few_layers_equals_simulating_all():
    memory, budgets = planned("Qwen2.5-1.5B", 40, "short", "full")
    case = "Qwen2.5-1.5B", memory.config, budgets, PROMPTS["short"]
    assert extrapolated_peak(*case) == pytest.approx(whole_peak(*case), rel=1e-3)
