"""The recipe against its rivals and controls on dial, at equal tokens. Run again, it continues.

Each entrant keeps the learning rate with its best pass@1 on the validation problems, and then runs
with every seed on the test problems. `outrider study` would evaluate the base model in every run,
and choose by pass@k.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

import numpy as np
from real_problems import measured

import outrider
from outrider import console
from outrider.evaluation.comparison import on_shared_problems
from outrider.runs.folder import EVALS, RunFolder
from outrider.study.jobs import Job
from outrider.study.results import Point, change_in_reach, over_seeds, summary
from outrider.study.runner import JobRunner
from outrider.training.interrupts import Interrupts

MODEL, VALIDATION, TEST = "lab:dial", "task:dial:validation", "task:dial:test"
ENGINE = {"precision": "fp32", "concurrent_rollouts": 2048, "compile": False}
TRAINING = ENGINE | {"steps": 10**6, "checkpoint_every": 10**6, "split_by": ""}
TRAINING |= {"model": MODEL, "data": "task:dial:fresh", "total_tokens": 200_000}
TRAINING |= {"eval_samples": 32, "minibatches": 2}
RATES = [2.5e-4, 5e-4, 1e-3]
SEARCH_SEED, BASE_SAMPLES, INTERPOLATION = 11, 128, 0.7
# Each entrant's batch gives it about as many steps as the recipe takes.
RECIPE = {"method": "outrider", "prompts_per_step": 32}
GRPO = {"method": "grpo", "prompts_per_step": 20}
ENTRANTS = {
    "outrider": RECIPE | {"minibatches": 4, "rates": [6.25e-5, 1.25e-4, 2.5e-4]},
    "light": RECIPE | {"rehearsal": {"count": 1, "favour_hard": True}},
    "grpo": GRPO,
    "maxrl": GRPO | {"method": "maxrl"},
    "dars": {"method": "dars", "dars": {"schedule": "et"}, "prompts_per_step": 12},
    "bbg": GRPO | {"method": "bbg", "rates": [6.25e-5, 1.25e-4, 2.5e-4]},
    "edas": GRPO | {"method": "grpo+edas"},
    "svs": {"method": "grpo+svs", "prompts_per_step": 14},
    # Discovery alone would take more than the budget, so PSRA is given what it would find.
    "psra": {
        "method": "grpo+psra",
        "psra": {"instructions": ["use walk", "use leap", "use echo", "use check"]},
        "prompts_per_step": 6,
    },
    "grpo-kl": GRPO | {"loss": {"kl": 0.01}},
    "grpo-entropy": GRPO | {"loss": {"entropy": 0.01}},
    "pass-at-k": GRPO | {"method": "pass-at-k"},
}
"""Each entrant's own settings, which may include `rates` to search in place of RATES."""


def job(entrant: str, lr: float, seed: int, out: Path) -> Job:
    settings = TRAINING | ENTRANTS[entrant] | {"lr": lr, "seed": seed}
    settings["eval_data"] = VALIDATION if seed == SEARCH_SEED else TEST
    settings.pop("rates", None)
    return Job(out / entrant / f"lr-{lr}-seed-{seed}", settings, {"eval_data": []}, ("end",))


def at_end(job: Job) -> Point:
    return measured(job.folder("end"), job.path)


def evaluated(model: str | Path, samples: int, out: Path, seed: int = 0) -> Path:
    if not (out / EVALS).exists():
        outrider.evaluate(model=model, data=TEST, samples=samples, seed=seed, out=out, **ENGINE)
    return out


def interpolated(job: Job) -> Point:
    model, out = job.path / "interpolated", job.folder("interpolated")
    if not model.exists():
        outrider.export(job.path, interpolate=INTERPOLATION, precision="fp32", out=model)
    samples, seed = job.settings["eval_samples"], job.settings["seed"]
    return measured(evaluated(model, samples, out, seed), job.path)


def newly_solved(base: Point, point: Point) -> int:
    """Count the problems that no sample of the base model solved, and some sample now does."""
    before, after = on_shared_problems([base.stored.counts(), point.stored.counts()])
    return sum(
        bool(now and not then) for then, now in zip(before.correct, after.correct, strict=True)
    )


def row(points: list[Point], base: Point, recipe: list[Point]) -> dict:
    return summary(points) | {
        "against_base": change_in_reach([base], points),
        "recipe_lead": change_in_reach(points, recipe),
        "recipe_lead_at_1": change_in_reach(points, recipe, 1),
        "newly_solved": over_seeds([newly_solved(base, point) for point in points]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rivals", nargs="*", help="beside the recipe and GRPO; by default all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    out = given.out
    names = ["outrider", "grpo", *(ENTRANTS if given.rivals is None else given.rivals)]
    if unknown := set(names) - ENTRANTS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(ENTRANTS)}")
    rates = {name: ENTRANTS[name].get("rates", RATES) for name in names}

    with (
        console.showing(quiet=False),
        Interrupts(),
        closing(JobRunner(out, given.workers)) as workers,
    ):

        def run(jobs: dict[str, list[Job]]) -> dict[str, list[Job]]:
            # The entrants take turns, so that a change in the machine's speed affects them all.
            in_turns = [job for each in zip(*jobs.values(), strict=True) for job in each]
            if failures := workers.run(in_turns):
                raise SystemExit(next(iter(failures.values())))
            return jobs

        trials = run({n: [job(n, lr, SEARCH_SEED, out) for lr in rates[n]] for n in rates})
        scores = {name: [at_end(job).first_try for job in jobs] for name, jobs in trials.items()}
        chosen = {name: each[np.argmax(scores[name])] for name, each in rates.items()}
        seeds = range(given.seeds)
        finals = run({n: [job(n, lr, s, out) for s in seeds] for n, lr in chosen.items()})

    base = measured(evaluated(MODEL, BASE_SAMPLES, out / "base"))
    ends = {name: list(map(at_end, jobs)) for name, jobs in finals.items()}
    ends["grpo-interpolated"] = [interpolated(job) for job in finals["grpo"]]
    rows = {"base": summary([base])}
    rows |= {name: row(points, base, ends["outrider"]) for name, points in ends.items()}
    for name, jobs in finals.items():
        steps = np.mean([len(RunFolder(job.path).read().metrics) for job in jobs])
        rows[name] |= {"lr": chosen[name], "search": scores[name], "steps": steps}
    (out / "summary.json").write_text(json.dumps(rows, indent=1))
    print(f"The results are in {out / 'summary.json'}")


if __name__ == "__main__":
    main()
