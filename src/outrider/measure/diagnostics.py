"""Signs that a run is learning nothing, or the wrong thing, each said once."""

from collections.abc import Iterator

from outrider.config import TrainConfig
from outrider.types import Metrics

MOST = 0.5
LITTLE_SIGNAL = 0.25
LARGE_GAP = 0.1
"""In nats per token; rounding in bf16 accounts for a few hundredths."""


class Diagnostics:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.said: set[str] = set()

    def new_warnings(self, metrics: Metrics) -> list[str]:
        new = {kind: text for kind, text in self._findings(metrics) if kind not in self.said}
        self.said |= new.keys()
        return [f"Step {metrics['step']}: {text}" for text in new.values()]

    def _findings(self, m: Metrics) -> Iterator[tuple[str, str]]:
        if m["cut_off"] > MOST:
            limit = self.config.max_new_tokens
            finding = f"{m['cut_off']:.0%} of rollouts were cut off at {limit} tokens."
            yield "cut off", f"{finding} Raise --max-new-tokens."
        if m["no_answer"] > MOST:
            finding = f"{m['no_answer']:.0%} of rollouts hold no final answer."
            advice = "Read rollouts.jsonl, and ask for a format with --instruction."
            yield "no answer", f"{finding} {advice}"
        if m["unscored_rollouts"]:
            finding = f"{m['unscored_rollouts']} rollouts had a reward of None, NaN or infinity"
            yield "unscored", f"{finding} and were left out. Check --reward."
        if m["trained_rollouts"] < LITTLE_SIGNAL * m["rollouts"] and m["reward"] is not None:
            finding = f"{1 - m['trained_rollouts'] / m['rollouts']:.0%} of rollouts gave no signal"
            yield "no signal", f"{finding}, as their group's rewards were equal. {self._cure(m)}"
        if m["discarded_updates"]:
            yield "discarded", "a gradient was not finite and was discarded. Lower --lr."
        if (m["logprob_gap"] or 0) > LARGE_GAP:
            finding = f"sampler and learner differ by {m['logprob_gap']:.2f} nats per token."
            yield "gap", f"{finding} Try --precision fp32 or --no-fast-path."

    def _cure(self, m: Metrics) -> str:
        if self.config.group_size == 1:
            return "Raise --group-size."
        if m["all_correct"] > m["all_wrong"]:
            return "Most problems are solved every time: use harder --data."
        other_method = "" if "dars" in self.config.method else " or try --method dars"
        return f"Most problems are never solved: raise --group-size{other_method}, or ease --data."
