"""Compare --dry-run's estimate with a simulated GPU's peak, and print the table of what fits.

Runs that need --offload are listed but not simulated, since the pretend GPU has no FSDP.
"""

import argparse
from itertools import product

from simulated_memory import MODES, PROMPTS, SHAPES, extrapolated_peak, memory_model, whole_peak

from outrider.models.budgets import fitting_budgets
from outrider.models.memory import RUNTIME_BYTES

TOLERANCE = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES)[:4])
    parser.add_argument("--gb", nargs="+", type=int, default=[16, 24, 40, 80])
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--whole", action="store_true", help="simulate every layer")
    options = parser.parse_args()
    simulate, errors, over = whole_peak if options.whole else extrapolated_peak, [], 0
    for name, mode, gb, kind in product(options.models, options.modes, options.gb, options.prompts):
        label = f"{name:13}{mode:5}{gb:3} GB {kind:7}"
        memory = memory_model(name, gb, PROMPTS[kind], MODES[mode])
        budgets = fitting_budgets(memory)
        if not budgets or budgets.offload:
            print(label, "offloads" if budgets else "refused", flush=True)
            continue
        peak = simulate(name, memory.config, budgets, PROMPTS[kind])
        estimate = memory.peak(budgets) - RUNTIME_BYTES[True]
        errors.append(estimate / peak - 1)
        over += peak + RUNTIME_BYTES[True] > gb * 1e9
        print(
            f"{label} simulated {peak / 1e9:6.3f} estimated {estimate / 1e9:5.2f} "
            f"{errors[-1]:+6.1%}  micro-batch {budgets.token_budget:5} cache "
            f"{budgets.cache_tokens:7}{' recompute' * budgets.recompute}"
            f"{' resident' * budgets.resident}",
            flush=True,
        )
    if errors:
        print(f"{len(errors)} simulated, {over} over; {min(errors):+.1%} to {max(errors):+.1%}")
    raise SystemExit(bool(over or any(abs(error) > TOLERANCE for error in errors)))


if __name__ == "__main__":
    main()
