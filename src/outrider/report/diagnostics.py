"""Signs that a run is learning nothing, or the wrong thing, each said once."""

from collections import deque
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from outrider.report.methods import UNSOLVED_PROBLEMS
from outrider.types import Metrics

WATCHED = (
    *("cut_off", "no_answer", "all_wrong", "all_correct", "unjudged", "logprob_gap"),
    *("rollouts", "unscored_rollouts", "trained_rollouts", "discarded_updates"),
    *("rollouts_with_signal", "tool_failures", "out_of_turns", "out_of_observations"),
)
WINDOW = 10
"""Means over so many steps are judged, so that one odd step raises no alarm."""
MOST = 0.5
LITTLE_SIGNAL = 0.25
LARGE_GAP = 0.1
"""In nats per token; rounding in bf16 accounts for a few hundredths."""


class Diagnostics:
    """A watch on the metrics of the last steps, for signs that training is going wrong."""

    def __init__(self, settings: Mapping[str, Any], suggestions: Mapping[str, str]) -> None:
        self.settings, self.suggestions = settings, suggestions
        self.said: set[str] = set()
        self.recent: deque[Metrics] = deque(maxlen=WINDOW)

    def new_warnings(self, metrics: Metrics) -> list[str]:
        """The warnings that a step's metrics raise, and that no earlier step raised."""
        self.recent.append(metrics)
        new = {kind: text for kind, text in self.findings().items() if kind not in self.said}
        self.said |= new.keys()
        return [f"Step {metrics['step']}: {text}" for text in new.values()]

    def findings(self) -> dict[str, str]:
        """Each warning that holds now, by kind."""
        means = {key: fmean(step.get(key) or 0 for step in self.recent) for key in WATCHED}
        return dict(self._findings(means))

    def _findings(self, m: Metrics) -> Iterator[tuple[str, str]]:
        if m["tool_failures"] > MOST:
            finding = f"{m['tool_failures']:.0%} of tool calls failed."
            yield "tool failures", f"{finding} Read their errors in rollouts.jsonl."
        if m["out_of_observations"] > MOST:
            finding = f"{m['out_of_observations']:.0%} of episodes had no room for a result."
            advice = "Raise --max-observation-tokens, or lower --max-result-chars."
            yield "observations", f"{finding} {advice}"
        elif min(m["out_of_turns"], m["cut_off"]) > MOST:
            finding = f"{m['out_of_turns']:.0%} of episodes ran out of turns."
            yield "turns", f"{finding} Raise --max-turns."
        elif m["cut_off"] > MOST:
            limit = self.settings["max_new_tokens"]
            finding = f"{m['cut_off']:.0%} of rollouts were cut off at {limit} tokens."
            yield "cut off", f"{finding} Raise --max-new-tokens."
        if m["no_answer"] > MOST:
            finding = f"{m['no_answer']:.0%} of rollouts hold no final answer."
            advice = "Read rollouts.jsonl, and ask for a format with --instruction."
            yield "no answer", f"{finding} {advice}"
        if m["unscored_rollouts"]:
            finding = f"{self.recent[-1]['unscored_rollouts']} rollouts had a reward of None or NaN"
            yield "unscored", f"{finding}, or an infinite one, and were left out. Check --reward."
        if m["unjudged"]:
            finding = f"the reward that gives verdicts did not apply to {m['unjudged']:.0%} of"
            advice = "To use another for those, name both in --verdict-from."
            yield "unjudged", f"{finding} rollouts, which count as not correct. {advice}"
        # Format version 1 did not count the rollouts with a signal.
        fresh = m[
            "rollouts_with_signal"
            if "rollouts_with_signal" in self.recent[-1]
            else "trained_rollouts"
        ]
        if fresh < LITTLE_SIGNAL * (m["rollouts"] - m["unscored_rollouts"]):
            finding = f"{1 - fresh / m['rollouts']:.0%} of rollouts gave no signal"
            yield "no signal", f"{finding}. {self._cure(m)}"
        if m["discarded_updates"]:
            yield "discarded", "a gradient was not finite and was discarded. Lower --lr."
        if m["logprob_gap"] > LARGE_GAP:
            finding = f"sampler and learner differ by {m['logprob_gap']:.2f} nats per token."
            yield "gap", f"{finding} Try --precision fp32 or --no-fast-path."

    def _cure(self, m: Metrics) -> str:
        if self.settings["group_size"] == 1:
            return "Raise --group-size."
        if self.recent[-1]["accuracy"] is None:
            return "Most groups get one reward throughout: check --reward, or raise --group-size."
        if m["all_correct"] > m["all_wrong"]:
            return "Most problems are solved every time: use harder --data."
        if m["cut_off"] > MOST:
            return "Most responses are cut off: raise --max-new-tokens."
        part = self.suggestions.get(UNSOLVED_PROBLEMS)
        other_method = f" or try --method {part}" if part else ""
        return f"Most problems are never solved: raise --group-size{other_method}, or ease --data."
