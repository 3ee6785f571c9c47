"""What `outrider.train` returns."""

from dataclasses import dataclass
from pathlib import Path

from outrider.evaluation import notebook
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.history import History
from outrider.evaluation.tables import history_as_html
from outrider.types import Metrics

SHOWN = ("step", "reward", "reward_std", "accuracy", "kl", "entropy", "response_tokens")
"""The metrics of the first and the last step that a notebook shows."""


@dataclass(frozen=True)
class Run:
    """The results of a training run: its folder, final model, step metrics and evaluations."""

    path: Path
    model: Path
    """The folder of the final model, which loads with `from_pretrained`."""
    metrics: list[Metrics]
    evaluations: list[Evaluation]

    def _repr_html_(self) -> str:
        ends = [*self.metrics[:1], *self.metrics[1:][-1:]]
        keys = [key for key in SHOWN if any(step.get(key) is not None for step in ends)]
        rows = [[_cell(step.get(key)) for key in keys] for step in ends]
        table = notebook.table(
            f"The run in {self.path}, with its model in {self.model}", keys, rows
        )
        return table + history_as_html(History(self.evaluations, self.path))


def _cell(value: float | None) -> str:
    return "" if value is None else f"{round(value, 4):g}"
