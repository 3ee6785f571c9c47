"""The model of memory against a simulation. `benchmarks/memory.py` runs all the cases."""

import pytest
from simulated_memory import MODES, PROMPTS, extrapolated_peak, memory_model, whole_peak

from outrider.models.budgets import choose_budgets
from outrider.models.memory import RUNTIME_BYTES


def planned(name, gb, prompts, mode):
    memory = memory_model(name, gb, PROMPTS[prompts], MODES[mode])
    return memory, choose_budgets(memory)


@pytest.mark.parametrize(
    ("name", "gb", "prompts", "mode"),
    [
        ("SmolLM2-1.7B", 24, "long", "LoRA"),
        ("Qwen2.5-1.5B", 80, "shared", "full"),
        ("Qwen3-0.6B", 24, "short", "KL"),
    ],
)
def test_an_accepted_run_fits_and_its_estimate_is_close(name, gb, prompts, mode):
    memory, budgets = planned(name, gb, prompts, mode)
    peak = extrapolated_peak(name, memory.config, budgets, PROMPTS[prompts])
    assert not budgets.offload and peak + RUNTIME_BYTES[True] < gb * 1e9
    assert memory.peak(budgets) - RUNTIME_BYTES[True] == pytest.approx(peak, rel=0.15)


def test_extrapolating_from_a_few_layers_equals_simulating_all():
    memory, budgets = planned("Qwen2.5-1.5B", 40, "short", "full")
    case = "Qwen2.5-1.5B", memory.config, budgets, PROMPTS["short"]
    assert extrapolated_peak(*case) == pytest.approx(whole_peak(*case), rel=1e-3)
