"""Draws docs/results.png from the lab study's summary.json."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

K = "128"
SHOWN = [
    *("outrider", "grpo", "dapo", "maxrl", "dars-et", "dars-hw", "dars-breadth"),
    *("bbg", "edas", "svs", "psra", "tuned-rival"),
]
COLOURS = dict(zip(SHOWN, ["black", *(f"C{n}" for n in range(10)), "teal"], strict=True))


def place(summary: dict) -> tuple[float, float]:
    return 100 * summary["pass_at"]["1"], 100 * summary["pass_at"][K]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("summary", type=Path)
    rows = json.loads(parser.parse_args().summary.read_text())
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4), layout="constrained")
    legend = {}
    for axes, task in zip(panels, ["countdown", "sums"], strict=True):
        by_method = {row["method"]: row for row in rows if row["task"] == task}
        base = place(by_method["base"])
        axes.axhline(base[1], color="0.8", linewidth=1)
        axes.axvline(100 * by_method["grpo"]["level"], color="0.6", linestyle=":", linewidth=1)
        axes.plot(*base, "*", color="0.4", markersize=13, zorder=4)
        for method in filter(by_method.get, SHOWN):
            row, ours = by_method[method], method == "outrider"
            points = [base, *map(place, filter(None, [row["at_level"], row]))]
            style = {"color": COLOURS[method], "zorder": 3 if ours else 2}
            axes.plot(*zip(*points, strict=True), linewidth=2 if ours else 0.7, **style)
            (legend[method],) = axes.plot(*points[-1], "o", **style)
            if row["at_level"]:
                axes.plot(*points[1], "o", markerfacecolor="white", **style)
        axes.set(title=task.capitalize(), xlabel="pass@1, %", ylabel=f"pass@{K}, %")
    figure.suptitle(
        "★ base model     ○ first at the level (dotted)     ● end of the budget", size=10
    )
    names = [name for name in SHOWN if name in legend]
    figure.legend(map(legend.get, names), names, loc="outside right center", frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "results.png", dpi=110)


if __name__ == "__main__":
    main()
