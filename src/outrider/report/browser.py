"""The problems and responses that the page lets one read, within a budget of bytes."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, takewhile, zip_longest
from typing import Any, NamedTuple

from outrider.evaluation.comparison import pair
from outrider.evaluation.history import StoredEvaluation
from outrider.evaluation.samples import transcript
from outrider.report.methods import shortened
from outrider.report.run_data import RunData
from outrider.runs.folder import ROLLOUTS
from outrider.storage import read_rows

MOST_PROBLEMS, MOST_CLASSES, LONGEST_TEXT, LONGEST_TITLE = 400, 6, 1600, 200
SHORT, FULL_TEXT, EVERY_RESPONSE = range(3)
"""The levels of detail. The first two have one response for each of the commonest answers."""
OUTCOMES = ("left the boundary", "entered the boundary", "never solved", "solved")
Entry = dict[str, Any]


class Side(NamedTuple):
    """A problem's responses at one time: where they are stored, and how to read them."""

    name: str
    source: str
    read: Callable[[], dict[str, Any]]


class Listed(NamedTuple):
    """A problem that the page may list. It has no sides if its samples were deleted."""

    dataset: str
    outcome: str
    sides: list[Side]


def browsable(run: RunData, budget: int) -> dict[str, Any]:
    """The problems that fit in `budget` bytes, and how many of each outcome there are in all.

    They are taken in turn from each set and outcome, so that rare outcomes show. The bytes that
    are left over go to long texts, and then to the remaining responses.
    """
    queues = [queue for name in run.history.by_set for queue in _by_outcome(run, name)]
    queues = queues or [list(_trained_on(run))[::-1]]
    problems = [each for each in chain.from_iterable(zip_longest(*queues)) if each]
    readable = [each for each in problems if each.sides][:MOST_PROBLEMS]
    entries: list[Entry] = []
    spent = 0
    for problem in readable:
        entry = _entry(problem, SHORT)
        if spent + (size := _size_in_page(entry)) > budget * 2 // 3:
            break
        entries.append(entry)
        spent += size
    for detail in FULL_TEXT, EVERY_RESPONSE:
        for place, old in enumerate(entries):
            entry = _entry(readable[place], detail)
            if spent + (growth := _size_in_page(entry) - _size_in_page(old)) > budget:
                break
            entries[place] = entry
            spent += growth
    _shorten_titles(entries)
    totals = Counter(each.outcome for each in problems)
    return {"problems": entries, "totals": list(totals.items())}


def _size_in_page(value: Any) -> int:
    text = json.dumps(value)
    return len(text) + 5 * sum(map(text.count, "<>&'"))  # each becomes \u00xx


def _by_outcome(run: RunData, name: str) -> list[list[Listed]]:
    trend, last = run.trends.get(name), run.history.by_set[name][-1]
    first = trend.first if trend else last
    then, now = first.counts(), last.counts()
    earlier = {int(b): int(a) for a, b in zip(*pair(then, now), strict=True)} if trend else {}
    # Samples are large, and a user may have kept only their counts.
    readable = first.file.path.exists() and last.file.path.exists()
    found: dict[str, list[Listed]] = {outcome: [] for outcome in OUTCOMES}
    for place, correct in enumerate(now.correct):
        outcome, sides = "solved" if correct else "never solved", [_side("samples", last, place)]
        if (before := earlier.get(place)) is not None:
            sides = [_side("before", first, before), _side("after", last, place)]
            if bool(correct) != bool(then.correct[before]):
                outcome = "entered the boundary" if correct else "left the boundary"
        found[outcome].append(Listed(name, outcome, sides if readable else []))
    return list(found.values())


def _side(name: str, stored: StoredEvaluation, place: int) -> Side:
    read = partial(stored.file.row_at, stored.counts().offsets[place])
    return Side(name, f"line {place + 1} of {stored.file.path}", read)


def _trained_on(run: RunData) -> Iterator[Listed]:
    log = run.path / ROLLOUTS
    for line, row in enumerate(read_rows(log, "step", "rollouts"), 1):
        side = Side(f"step {row['step']}", f"line {line} of {log}", row.copy)
        yield Listed("training", "trained on", [side])


def _entry(problem: Listed, detail: int) -> Entry:
    rows, most = [side.read() for side in problem.sides], LONGEST_TEXT if detail == SHORT else None
    title = prompt = rows[0]["prompt"]
    if isinstance(prompt, list):
        title = next((m["content"] for m in prompt[::-1] if m["role"] == "user"), prompt)
    title = title or rows[0]["rollouts"][0].get("episode", {}).get("opening", "")
    return {
        "dataset": problem.dataset,
        "outcome": problem.outcome,
        "title": shortened(title, most),
        "prompt": shortened(prompt, most),
        "answer": rows[0]["answer"] and shortened(rows[0]["answer"], most),
        "sides": [
            {"name": side.name, "source": side.source, **_responses(row["rollouts"], detail)}
            for side, row in zip(problem.sides, rows, strict=True)
        ],
    }


def _responses(rollouts: list[dict[str, Any]], detail: int) -> Entry:
    """In classes of one verdict, answer and ending: the correct first, then the commonest."""
    classes: dict[tuple[str, Any, bool], list[tuple[int, str]]] = {}
    for number, r in enumerate(rollouts, 1):
        label = (r["verdict"] or f"reward {r['reward']:.3g}").replace("_", " ")
        text = transcript(r["episode"]) if "episode" in r else r["text"]
        classes.setdefault((label, r["error_class"], r["finished"]), []).append((number, text))
    ranked = sorted(classes.items(), key=lambda each: (each[0][0] != "correct", -len(each[1])))
    every, most = detail == EVERY_RESPONSE, LONGEST_TEXT if detail == SHORT else None
    verdicts = [r["verdict"] for r in rollouts]
    return {
        "correct": verdicts.count("correct") if all(verdicts) else "?",
        "samples": len(rollouts),
        "classes": [
            {
                "verdict": label,
                "errorClass": error_class and shortened(error_class, 80),
                "truncated": not finished,
                "count": len(texts),
                "texts": [(n, shortened(text, most)) for n, text in texts[: None if every else 1]],
            }
            for (label, error_class, finished), texts in ranked[: None if every else MOST_CLASSES]
        ],
    }


def _shorten_titles(entries: list[Entry]) -> None:
    """A long opening that all of a set's prompts share, such as worked examples, is left out."""
    for dataset in {entry["dataset"] for entry in entries}:
        members = [entry for entry in entries if entry["dataset"] == dataset]
        titles = {entry["title"] for entry in members}
        columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*titles, strict=False))
        opening = "".join(letters[0] for letters in columns) if len(titles) > 1 else ""
        start = opening.rfind(" ") + 1
        for entry in members:
            title = f"… {entry['title'][start:]}" if start > 30 else entry["title"]
            entry["title"] = title if len(title) <= LONGEST_TITLE else f"{title[:LONGEST_TITLE]}…"
