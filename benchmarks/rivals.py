"""Our method against its rivals and controls, as a file of contests/ describes them.

Each entrant keeps the learning rate with its best pass@1 on the validation problems, and then runs
with every seed on the test problems. `outrider study` would evaluate the base model in every run,
and choose by pass@k. Run again, it continues.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from real_problems import measured

import outrider
from outrider import console
from outrider.evaluation.comparison import compare
from outrider.runs.folder import EVALS, RunFolder
from outrider.storage import read_toml
from outrider.study.jobs import Job
from outrider.study.results import Point, change_in_reach, over_seeds, summary
from outrider.study.runner import JobRunner
from outrider.training.interrupts import Interrupts

ENGINE = {"precision": "fp32", "concurrent_rollouts": 2048, "compile": False}
TRAINING = ENGINE | {"steps": 10**6, "checkpoint_every": 10**6, "split_by": ""}
SEARCH_SEED, BASE_SAMPLES, INTERPOLATION = 11, 128, 0.7

Jobs = dict[str, list[Job]]


@dataclass
class Contest:
    """A file of contests/, and the folder that its runs go into."""

    out: Path
    validation: str
    test: str
    ours: str
    """The entrant that every other is compared with."""
    shared: dict
    entrants: dict[str, dict]
    """Each entrant's settings over the shared ones. `rates` lists the learning rates to try."""
    equal_seconds: dict[str, int] = field(default_factory=dict)
    """The entrants that also train on, each with the tokens that take it as long as ours takes."""

    def rates(self, entrant: str) -> list[float]:
        return (self.shared | self.entrants[entrant])["rates"]

    def job(self, entrant: str, lr: float, seed: int) -> Job:
        settings = TRAINING | self.shared | self.entrants[entrant] | {"lr": lr, "seed": seed}
        settings["eval_data"] = self.validation if seed == SEARCH_SEED else self.test
        del settings["rates"]
        path = self.out / entrant / f"lr-{lr}-seed-{seed}"
        return Job(path, settings, {"eval_data": []}, ("end",))

    def evaluated(self, model: str | Path, samples: int, out: Path, seed: int = 0) -> Path:
        if not (out / EVALS).exists():
            outrider.evaluate(
                model=model, data=self.test, samples=samples, seed=seed, out=out, **ENGINE
            )
        return out

    def base(self) -> Point:
        return measured(self.evaluated(self.shared["model"], BASE_SAMPLES, self.out / "base"))

    def interpolated(self, job: Job) -> Point:
        model, out = job.path / "interpolated", job.folder("interpolated")
        if not model.exists():
            outrider.export(job.path, interpolate=INTERPOLATION, precision="fp32", out=model)
        samples, seed = job.settings["eval_samples"], job.settings["seed"]
        return measured(self.evaluated(model, samples, out, seed), job.path)

    def continued(self, job: Job, tokens: int) -> Job:
        """Return a job that goes on from a copy of `job`, up to this many tokens."""
        path = self.out / f"{job.path.parent.name}-equal-seconds" / job.path.name
        if not path.exists():
            results = shutil.ignore_patterns("model", "judged", "interpolated")
            shutil.copytree(job.path, path, ignore=results)
        return replace(job, path=path, settings=job.settings | {"total_tokens": tokens})


def at_end(job: Job) -> Point:
    return measured(job.folder("end"), job.path)


def newly_solved(base: Point, point: Point) -> int:
    """Count the problems that no sample of the base model solved, and some sample now does."""
    return len(compare(base.stored.counts(), point.stored.counts(), every_k=False).entered)


def row(points: list[Point], base: Point, ours: list[Point]) -> dict:
    return summary(points) | {
        "against_base": change_in_reach([base], points),
        "our_lead": change_in_reach(points, ours),
        "our_lead_at_1": change_in_reach(points, ours, 1),
        "seconds_by_seed": [point.seconds for point in points],
        "newly_solved": over_seeds([newly_solved(base, point) for point in points]),
    }


def compete(contest: Contest, names: list[str], seeds: range, run: Callable[[Jobs], Jobs]) -> dict:
    """Search the rates, run the seeds, and return a row of results for each entrant."""
    searched = [name for name in names if len(contest.rates(name)) > 1]
    trials = run({n: [contest.job(n, r, SEARCH_SEED) for r in contest.rates(n)] for n in searched})
    scores = {name: [at_end(job).first_try for job in jobs] for name, jobs in trials.items()}
    chosen = {name: contest.rates(name)[np.argmax(scores.get(name, [0]))] for name in names}
    finals = run({n: [contest.job(n, lr, seed) for seed in seeds] for n, lr in chosen.items()})
    finals |= run(
        {
            f"{name}-equal-seconds": [contest.continued(job, tokens) for job in finals[name]]
            for name, tokens in contest.equal_seconds.items()
            if name in finals
        }
    )

    base = contest.base()
    ends = {name: [*map(at_end, jobs)] for name, jobs in finals.items()}
    ends["grpo-interpolated"] = [*map(contest.interpolated, finals["grpo"])]
    rows = {"base": summary([base])}
    rows |= {name: row(points, base, ends[contest.ours]) for name, points in ends.items()}
    for name, jobs in finals.items():
        steps = np.mean([len(RunFolder(job.path).read().metrics) for job in jobs])
        rows[name] |= {"lr": jobs[0].settings["lr"], "search": scores.get(name), "steps": steps}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contest", type=Path, help="a file of contests/")
    parser.add_argument("--rivals", nargs="*", help="beside ours and GRPO; by default all")
    parser.add_argument("--seeds", type=int, default=5, choices=range(1, SEARCH_SEED + 1))
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    contest = Contest(given.out, **read_toml(given.contest))
    names = [contest.ours, "grpo", *(contest.entrants if given.rivals is None else given.rivals)]
    if unknown := set(names) - contest.entrants.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(contest.entrants)}")

    with (
        console.showing(quiet=False),
        Interrupts(),
        closing(JobRunner(given.out, given.workers)) as workers,
    ):

        def run(jobs: Jobs) -> Jobs:
            # The entrants take turns, so that a change in the machine's speed affects them all.
            turns = sorted((n, name) for name, each in jobs.items() for n in range(len(each)))
            if failures := workers.run([jobs[name][n] for n, name in turns]):
                raise SystemExit(next(iter(failures.values())))
            return jobs

        rows = compete(contest, names, range(given.seeds), run)
    (given.out / "summary.json").write_text(json.dumps(rows, indent=1))
    print(f"The results are in {given.out / 'summary.json'}")


if __name__ == "__main__":
    main()
