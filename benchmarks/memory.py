"""Compare --dry-run's estimate with a simulated GPU's peak, and print the table of what fits."""

import argparse
from itertools import product

from simulated_memory import MODES, PROMPTS, SHAPES, extrapolated_peak, memory_model, whole_peak

from outrider.models.budgets import fitting_budgets

TOLERANCE = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES)[:4])
    parser.add_argument("--gb", nargs="+", type=int, default=[16, 24, 40, 80])
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--whole", action="store_true", help="simulate every layer")
    parser.add_argument("--offloaded", action="store_true", help="only runs that need --offload")
    options = parser.parse_args()
    simulate, errors, over = whole_peak if options.whole else extrapolated_peak, [], 0
    for name, mode, gb, kind in product(options.models, options.modes, options.gb, options.prompts):
        label = f"{name:13}{mode:5}{gb:3} GB {kind:7}"
        memory = memory_model(name, gb, PROMPTS[kind], MODES[mode])
        budgets = fitting_budgets(memory)
        if not budgets:
            print(label, "refused", flush=True)
        if not budgets or (options.offloaded and not budgets.offload):
            continue
        peak = simulate(name, memory.config, budgets, PROMPTS[kind])
        estimate = memory.peak(budgets) - memory.runtime(budgets)
        errors.append(estimate / peak - 1)
        over += peak + memory.runtime(budgets) > gb * 1e9
        print(
            f"{label} simulated {peak / 1e9:6.3f} estimated {estimate / 1e9:5.2f} "
            f"{errors[-1]:+6.1%}  micro-batch {budgets.token_budget:5} cache "
            f"{budgets.cache_tokens:7}{' recompute' * budgets.recompute}"
            f"{' resident' * budgets.resident}{' offload' * budgets.offload}",
            flush=True,
        )
    if errors:
        print(f"{len(errors)} simulated, {over} over; {min(errors):+.1%} to {max(errors):+.1%}")
    raise SystemExit(bool(over or any(abs(error) > TOLERANCE for error in errors)))


if __name__ == "__main__":
    main()
