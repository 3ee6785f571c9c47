"""Draws docs/dial.png from the summary.json that rivals.py writes for contests/dial.toml."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

OURS = {"outrider": "the recipe", "light": "the recipe, lighter form"}
LABELS = OURS | {
    "maxrl": "MaxRL (the default)",
    "maxrl-equal-seconds": "MaxRL at equal seconds",
    "grpo": "GRPO",
    "grpo-equal-seconds": "GRPO at equal seconds",
    "grpo-kl": "GRPO with KL",
    "grpo-entropy": "GRPO with an entropy bonus",
    "grpo-interpolated": "GRPO, interpolated",
    "dars": "DARS",
    "bbg": "BBG",
    "edas": "EDAS",
    "svs": "SvS",
    "psra": "PSRA, given its strategies",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("summary", type=Path)
    rows = json.loads(parser.parse_args().summary.read_text())
    base = rows.pop("base")
    names = sorted(rows, key=lambda name: rows[name]["pass_at"]["1"])
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.2), sharey=True, layout="constrained")
    for axes, k in zip(panels, ["1", "32"], strict=True):
        axes.axvline(100 * base["pass_at"][k], color="0.5", linestyle=":")
        for name in names:
            value, margin = (100 * rows[name][key][k] for key in ("pass_at", "margin"))
            colour = "black" if name in OURS else "C0"
            face = "white" if name.endswith("equal-seconds") else colour
            style = {"fmt": "o", "color": colour, "markerfacecolor": face}
            axes.errorbar(value, LABELS.get(name, name), xerr=margin, **style)
        axes.set(xlabel=f"pass@{k}, %", xlim=(25, 102))
        axes.grid(axis="y", color="0.92")
    figure.suptitle(
        "●  equal tokens      ○  the seconds of the lighter form      ⋮  base model", size=10
    )
    figure.savefig(Path(__file__).parents[1] / "docs" / "dial.png", dpi=110)


if __name__ == "__main__":
    main()
