"""The problems that the page lets one read, within a budget of bytes."""

import json
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

from outrider.evaluation.comparison import pair
from outrider.evaluation.history import StoredEvaluation
from outrider.report.methods import shortened
from outrider.report.run_data import RunData
from outrider.runs.folder import ROLLOUTS
from outrider.storage import read_rows

MOST_PROBLEMS, MOST_ROLLOUTS, LONGEST_TEXT = 400, 6, 1600
Entry = dict[str, Any]


def browsable(subject: RunData, budget: int) -> list[Entry]:
    """Taken in turn from each set and each kind of outcome, so that rare ones show."""
    queues = []
    for name, series in subject.history.by_set.items():
        trend = subject.trends.get(name)
        queues += _by_outcome(name, trend.first if trend else None, series[-1])
    if not queues:
        logged = read_rows(subject.path / ROLLOUTS, "step", "rollouts")[::-1]
        queues = [(_entry("training", "trained on", {f"step {r['step']}": r}) for r in logged)]
    entries: list[Entry] = []
    for entry in filter(None, chain.from_iterable(zip_longest(*queues))):
        budget -= size_in_page(entry)
        if budget < 0 or len(entries) == MOST_PROBLEMS:
            break
        entries.append(entry)
    return entries


def size_in_page(value: Any) -> int:
    text = json.dumps(value)
    return len(text) + 5 * sum(map(text.count, "<>&'"))  # each becomes \u00xx


def _by_outcome(
    name: str, first: StoredEvaluation | None, last: StoredEvaluation
) -> list[Iterator[Entry]]:
    now, then = last.tally(), first.tally() if first else None
    earlier = {then.keys[place]: int(place) for place in pair(then, now)[0]} if then else {}
    outcomes: dict[str, list[tuple[int | None, int]]] = {}
    for place, key in enumerate(now.keys):
        before, solved = earlier.get(key), now.correct[place] > 0
        if then and before is not None and solved != (then.correct[before] > 0):
            outcome = "entered the boundary" if solved else "left the boundary"
        else:
            outcome = "solved" if solved else "never solved"
        outcomes.setdefault(outcome, []).append((before, place))

    def entries(outcome: str) -> Iterator[Entry]:
        for before, place in outcomes[outcome]:
            sides = {}
            if first and then and before is not None:
                sides["before"] = first.file.row_at(then.offsets[before])
            sides["after" if sides else "samples"] = last.file.row_at(now.offsets[place])
            yield _entry(name, outcome, sides)

    # Samples are large, and a user may have kept only their counts.
    readable = all(each.file.path.exists() for each in (first, last) if each)
    order = sorted(outcomes, key=lambda outcome: ("boundary" not in outcome, outcome[0] != "l"))
    return [entries(outcome) for outcome in order if readable]


def _entry(dataset: str, outcome: str, rows: dict[str, dict[str, Any]]) -> Entry:
    row = next(iter(rows.values()))
    return {
        "dataset": dataset,
        "outcome": outcome,
        "prompt": shortened(row["prompt"]),
        "answer": row["answer"] and shortened(row["answer"], 200),
        "sides": [_side(name, each["rollouts"]) for name, each in rows.items()],
    }


def _side(name: str, rollouts: list[dict[str, Any]]) -> Entry:
    """One rollout of each of the commonest classes, the correct one first."""
    judged = all(rollout["verdict"] for rollout in rollouts)
    classes: dict[tuple[str, Any], list[dict[str, Any]]] = {}
    for rollout in rollouts:
        classes.setdefault((_label(rollout), rollout["error_class"]), []).append(rollout)
    ranked = sorted(
        classes.values(), key=lambda each: (each[0]["verdict"] != "correct", -len(each))
    )
    return {
        "name": name,
        "correct": sum(r["verdict"] == "correct" for r in rollouts) if judged else "?",
        "samples": len(rollouts),
        "rollouts": [
            {
                "verdict": _label(first),
                "errorClass": first["error_class"] and shortened(first["error_class"], 80),
                "cutOff": not first["finished"],
                "count": 1 + len(others),
                "text": shortened(first["text"]),
            }
            for first, *others in ranked[:MOST_ROLLOUTS]
        ],
    }


def _label(rollout: dict[str, Any]) -> str:
    return (rollout["verdict"] or f"reward {rollout['reward']:.3g}").replace("_", " ")
