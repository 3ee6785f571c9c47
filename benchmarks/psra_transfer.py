"""Unguided success on the lab's sums, by the one route that solves a problem."""

import argparse
import statistics
from tempfile import TemporaryDirectory

import outrider
from outrider.lab import sums

# A step of PSRA has 18 rollouts a problem, and one of GRPO has 8.
METHODS = {"grpo": {"method": "grpo", "steps": 90}}
METHODS |= {
    f"{transfer}, {'with failures' if failures else 'successes only'}": {
        "method": "grpo+psra",
        "steps": 40,
        "psra": {"transfer": transfer, "transfer_failures": failures},
    }
    for failures in (False, True)
    for transfer in ("likelihood", "importance")
}


def run(settings: dict, seed: int, repertoire: str, only: str | None) -> dict[str, float]:
    train, held_out = (
        [row for row in sums.problems(split) if only in (None, row["route"])]
        for split in ("train", "validation")
    )
    if "psra" in settings:
        settings = settings | {"psra.repertoire": repertoire}
    with TemporaryDirectory() as out:
        run = outrider.train(
            "examples/lab-sums.toml",
            **settings,
            out=out,
            seed=seed,
            data=train,
            eval_data=held_out,
            instruction="",
            max_new_tokens=20,
            temperature=0.5 if only else 1,
            split_by="route",
            eval_samples=16,
            precision="fp32",
            quiet=True,
        )
    row = {f"{e.dataset}, step {e.step}": 100 * e.pass_at[1] for e in run.evaluations}
    embedding = sum(m.get("psra/embedding_seconds", 0) for m in run.metrics)
    row["embedding % of a step"] = 100 * embedding / sum(m["seconds"] for m in run.metrics)
    return row | {"thousand tokens": sum(m["generated_tokens"] for m in run.metrics) / 1000}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repertoire", help="from outrider strategies on lab:sums")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", help="keep this route's problems, at a temperature that hides it")
    given = parser.parse_args()
    for name, settings in METHODS.items():
        rows = [run(settings, seed, given.repertoire, given.only) for seed in range(given.seeds)]
        print(name)
        for key in rows[0]:
            values = [row[key] for row in rows]
            spread = f"({min(values):.1f}–{max(values):.1f})"
            print(f"  {key:24}{statistics.fmean(values):8.1f} {spread}", flush=True)
