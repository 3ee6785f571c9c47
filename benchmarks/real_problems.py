"""Methods on SmolLM2-135M and real word problems, untuned, with the demo's settings.

It trains on MAWPS, and tests on held-out MAWPS and on SVAMP. Run again, it continues.
"""

import argparse
import json
import math
import random
from contextlib import closing
from pathlib import Path

from outrider import console
from outrider.runs.folder import RunFolder
from outrider.storage import read_toml, write_rows
from outrider.study.jobs import Job
from outrider.study.results import Point, change_in_reach, summary
from outrider.study.runner import JobRunner
from outrider.training.interrupts import Interrupts

DEMO = Path(__file__).parents[1] / "examples" / "demo.toml"
PROBLEMS, SAMPLES = 200, 32
TOKENS = 40_000
ENTRANTS = {
    "grpo": {"method": "grpo"},
    "maxrl": {"method": "maxrl"},
    "outrider": {"method": "outrider"},
    # The recipe is to reach GRPO's pass@1 in half the tokens.
    "outrider-half": {"method": "outrider", "total_tokens": TOKENS // 2},
    # A control, with as many updates a step as the recipe.
    "maxrl-4": {"method": "maxrl", "minibatches": 4},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mawps", type=Path, help="the folder that split_mawps.py wrote")
    parser.add_argument("svamp", type=Path, help="SVAMP.json")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    rows = random.Random(0).sample(json.loads(arguments.svamp.read_text()), PROBLEMS)
    svamp = (
        {"question": f"{row['Body']} {row['Question']}", "answer": row["Answer"]} for row in rows
    )
    write_rows(arguments.out / "svamp.jsonl", svamp)
    settings = read_toml(DEMO) | {
        "data": str(arguments.mawps / "train.jsonl"),
        "eval_data": [str(arguments.mawps / "test.jsonl"), str(arguments.out / "svamp.jsonl")],
        "eval_limit": PROBLEMS,
        "eval_samples": SAMPLES,
        "max_new_tokens": 28,
        "steps": 10**6,
        "total_tokens": TOKENS,
        "keep_checkpoints": 1,
        "loss": {"average": "sequence"},  # as in the reported runs, and as GRPO has it
    }
    del settings["out"]

    def job(name: str, seed: int) -> Job:
        moments = ("start", "end") if (name, seed) == ("grpo", 0) else ("end",)
        own = settings | ENTRANTS[name] | {"seed": seed}
        return Job(arguments.out / name / f"seed-{seed}", own, {"eval_data": []}, moments)

    jobs = {name: [job(name, seed) for seed in range(arguments.seeds)] for name in ENTRANTS}
    by_seed = [job for each in zip(*jobs.values(), strict=True) for job in each]
    with (
        console.showing(quiet=False),
        Interrupts(),
        closing(JobRunner(arguments.out, arguments.workers)) as workers,
    ):
        if failures := workers.run(by_seed):
            raise SystemExit(next(iter(failures.values())))
    against = (f"against {name}" for name in ["base", *jobs])
    print("set", "method", "pass@1", f"pass@{SAMPLES}", *against, "cost", sep=" | ")
    for number, name in enumerate(["MAWPS", "SVAMP"]):
        base = [measured(jobs["grpo"][0].folder("start"), None, number)]
        ends = {
            m: [measured(job.folder("end"), job.path, number) for job in each]
            for m, each in jobs.items()
        }
        for method, points in ({"base": base} | ends).items():
            print(name, method, *columns(points, base, *ends.values()), sep=" | ")


def measured(evaluation: Path, run: Path | None = None, number: int = 0) -> Point:
    """Return an evaluation's result on the set with this number, with the cost of `run`."""
    steps = RunFolder(run).read().metrics if run else []
    tokens, seconds = (sum(step[key] for step in steps) for key in ("generated_tokens", "seconds"))
    return Point(RunFolder(evaluation).history().at(None)[number], tokens, seconds)


def columns(points: list[Point], *others: list[Point]) -> list[str]:
    """pass@1 and pass@k with their ranges, pass@k against each of the others, and the cost."""
    mean = summary(points)
    shares = {1: [p.first_try for p in points], SAMPLES: [p.reach for p in points]}
    changes = [change_in_reach(other, points) for other in others]
    return [
        *(f"{mean['pass_at'][k]:.1%} ({min(v):.1%}-{max(v):.1%})" for k, v in shares.items()),
        *(
            f"{100 * c['change']:+.1f} ± {100 * (c['change_margin'] or math.nan):.1f}"
            for c in changes
        ),
        f"{mean['tokens']:,} tokens, {mean['seconds']:.0f} s",
    ]


if __name__ == "__main__":
    main()
