"""`make demo`: GRPO and Outrider's recipe train the same small model, for the same time.

Run again, it continues where it stopped.
"""

import argparse
import tomllib
from pathlib import Path

import outrider

SETTINGS = Path(__file__).with_name("demo.toml")
EVALUATION = {"data": "task:word-problems:test", "limit": 195, "samples": 16}
# The rates were chosen on validation problems, and the steps make the two runs take equally long.
METHODS = {
    "grpo": {"lr": 1e-5, "steps": 22},
    "outrider": {"lr": 2e-5, "steps": 14, "minibatches": 1, "rehearsal": {"count": 1}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of both training runs")
    parser.add_argument("--out", type=Path, default=Path("runs/demo-comparison"))
    given = parser.parse_args()
    shared = tomllib.loads(SETTINGS.read_text())
    prompting = ("system_prompt", "instruction", "few_shot", "max_new_tokens")
    evaluation = EVALUATION | {name: shared[name] for name in prompting}

    outrider.evaluate(model=shared["model"], out=given.out / "base", **evaluation)
    seconds = {}
    for method, settings in METHODS.items():
        run = outrider.train(
            SETTINGS,
            method=method,
            seed=given.seed,
            eval_data=[],
            out=given.out / "training" / method,
            resume=True,
            **settings,
        )
        seconds[method] = sum(step["seconds"] for step in run.metrics)
        outrider.evaluate(model=run.model, out=given.out / method, **evaluation)

    base, grpo, ours = (given.out / name for name in ("base", *METHODS))
    outrider.write_report(base, grpo, ours, out=given.out / "report.html")
    (gap,) = outrider.compare(grpo, ours, quiet=True).values()
    print("\nTraining took", " and ".join(f"{s:.0f} s for {m}" for m, s in seconds.items()))
    for k in 1, EVALUATION["samples"]:
        print(
            f"pass@{k} is {gap.before[k]:.1%} with GRPO and {gap.after[k]:.1%} with the recipe "
            f"({100 * gap.change(k):+.1f} ± {100 * gap.margin[k]:.1f} points)."
        )
    print(
        "These intervals leave out the variation between seeds. In so short a run a tuned GRPO "
        "keeps its pass@k.\nTo see it collapse, and the methods that prevent that: make demo-lab"
    )


if __name__ == "__main__":
    main()
