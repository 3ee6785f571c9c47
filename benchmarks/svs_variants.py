"""How many of the variants that SvS trains on are valid, on the lab task that can check them."""

import argparse
import statistics
from collections import Counter
from tempfile import TemporaryDirectory

import outrider
from outrider.lab.sums import true_answer

SETTINGS = {
    "no filter": {"screen": False, "least_successes": 1},
    "screen": {"least_successes": 1},
    "screen, two successes": {"least_successes": 2},
    "as published": {"screen": False, "least_successes": 1, "budget": 0, "merge_identical": False},
}
THIRDS = 3


def valid(group: outrider.Group) -> bool:
    return str(true_answer(group.problem.prompt)) == group.problem.answer


class Audit(outrider.Part):
    """Counts the variants that reach the update, and changes nothing."""

    def finish_step(self, groups):
        variants = [group for group in groups if group.kind == "variant"]
        lone = sum(group.successes == 1 and not valid(group) for group in variants)
        return {"trained": len(variants), "valid": sum(map(valid, variants)), "lone": lone}


class Luck(outrider.Callback):
    def __init__(self) -> None:
        self.counts = Counter()

    def on_step(self, metrics, groups):
        variants = [group for group in groups if group.kind == "variant"]
        self.counts["solved"] += len(variants)
        self.counts["invalid"] += sum(not valid(group) for group in variants)
        self.counts["hit"] += sum(not valid(g) and g.successes > 0 for g in variants)
        self.counts["once"] += sum(not valid(g) and g.successes == 1 for g in variants)


def run(svs: dict, seed: int, steps: int) -> dict[str, float]:
    luck = Luck()
    with TemporaryDirectory() as out:
        run = outrider.train(
            "examples/lab-sums.toml",
            callbacks=[luck],
            method=["grpo", "svs", Audit],
            out=out,
            svs=svs | {"more_updates": False},  # so that every setting makes as many updates
            seed=seed,
            lr=5e-5,  # at the example's rate, no group is mixed after 30 steps
            steps=steps,
            precision="fp32",
            quiet=True,
        )
    row = {}
    for third in range(THIRDS):
        stretch = run.metrics[third * steps // THIRDS : (third + 1) * steps // THIRDS]
        trained, good = (sum(m[f"audit/{key}"] for m in stretch) for key in ("trained", "valid"))
        row[f"valid %, third {third + 1}"] = 100 * good / trained
    row["invalid % of solved"] = 100 * luck.counts["invalid"] / luck.counts["solved"]
    row["hit % of invalid"] = 100 * luck.counts["hit"] / luck.counts["invalid"]
    row["hit once % of invalid"] = 100 * luck.counts["once"] / luck.counts["invalid"]
    row["of those, trained in all"] = sum(m["audit/lone"] for m in run.metrics)
    row["variants trained a step"] = statistics.fmean(m["audit/trained"] for m in run.metrics)
    row["rollouts a step"] = statistics.fmean(m["rollouts"] for m in run.metrics)
    return row | {f"pass@{k}": 100 * run.evaluations[-1].pass_at[k] for k in (1, 128)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=SETTINGS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=45)
    given = parser.parse_args()
    for name in given.settings:
        rows = [run(SETTINGS[name], seed, given.steps) for seed in range(given.seeds)]
        print(name)
        for key in rows[0]:
            values = [row[key] for row in rows]
            spread = f"({min(values):.1f}–{max(values):.1f})"
            print(f"  {key:26}{statistics.fmean(values):8.1f} {spread}", flush=True)
