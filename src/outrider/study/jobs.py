"""One run of a study: the commands that it still needs, and its results."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from outrider.algorithms.registry import find_parts
from outrider.algorithms.settings import train_config
from outrider.config.engine import RunConfig
from outrider.config.sampling import SamplingParams
from outrider.config.secrets import split_secrets
from outrider.config.values import Values, flatten, merge
from outrider.errors import InputError
from outrider.runs.folder import EVALS, RunFolder
from outrider.runs.migrations import EARLIER_BEHAVIOUR, NOW_BY_TOKEN, old_rules, read_settings
from outrider.runs.settings import plain_values
from outrider.storage import CONFIG_FILE, read_json, write_atomically, write_rows
from outrider.study.inputs import StudyInputs
from outrider.study.results import Outcome, Point, at_level, read_learning_curve


class Command(NamedTuple):
    """A CLI command for a worker: its name, its settings file, and overrides of that file."""

    name: str
    file: str | None
    settings: Values


@dataclass(eq=False)
class Job:
    """One training run of a study, together with its test evaluations."""

    path: Path
    settings: Values
    validation_settings: Values | None = None
    """Overrides for the cheap validation evaluations during training. With them, the full test
    evaluation that `settings` describes is made only at `eval_points`."""
    eval_points: tuple[str, ...] = ()
    """When the test evaluation is made: any of "start", "level" (at the target) and "end"."""
    target: float | None = None
    """The target pass@1, which a study's file and results call the level."""
    held_out: list[Any] = field(default_factory=list)
    """The study's validation and test problems, whichever of them this run evaluates."""
    in_format_1: bool = False
    """Whether the study was begun in format version 1, whose rules all its runs then keep."""

    def beside(self, suffix: str) -> Path:
        """Return the path of the file with this suffix next to the run folder."""
        return Path(f"{self.path}.{suffix}")

    def write_settings(self, inputs: StudyInputs) -> None:
        """Write the run's settings file and the fingerprints of its inputs.

        If the run has already trained and either has changed, it raises an InputError instead.
        """
        overrides = self.validation_settings or {}
        file = self.beside("toml")
        text = tomli_w.dumps(split_secrets(self.settings | overrides)[0])
        if self.eval_points:
            # The test settings go in a comment, so that `outrider train` can still read the file.
            test = {key: self.settings.get(key) for key in overrides} | {"level": self.target}
            text = f"# judged with {test}\n{text}"
        begun = self.path.exists() and RunFolder(self.path).has_trained()
        if begun and file.exists() and file.read_text() != text:
            raise InputError(
                f"{self.path} was run with other settings, those in {file.name}. "
                f"Remove it, or choose another --out."
            )
        record, now = self.beside("inputs.json"), inputs.of(self.settings, self.held_out)
        earlier = read_json(record) if begun and record.exists() else {}
        for name, fingerprint in now.items():
            if fingerprint is not None and earlier.get(name) and earlier[name] != fingerprint:
                raise InputError(
                    f"{name} has changed since {self.path} was run. Restore it, or choose "
                    f"another --out."
                )
        write_atomically(file, text)
        write_rows(record, [earlier | {name: value for name, value in now.items() if value}])

    def commands(self) -> Iterator[Command]:
        """Yield the commands that are still to run. Each must succeed before the next is taken."""
        model = RunFolder(self.path).model
        if not model.exists():
            yield self._train({"stop_at": self.target} if self.eval_points else {})
        if self._lacks("start"):
            yield self._evaluate("start", self.settings["model"])
        if self._lacks("level") and self._reached_target():
            yield self._evaluate("level", str(model))
        if self._lacks("end"):
            if self._reached_target():
                yield self._train({"stop_at": None})
            yield self._evaluate("end", str(model))

    def outcome(self, target: float) -> Outcome:
        """Read the finished run's results at its start, at the target pass@1 and at its end."""
        curve = read_learning_curve(self.path)
        reached = at_level(curve, target)
        start, end = self._test_result("start", curve[0]), self._test_result("end", curve[-1])
        return Outcome(curve, start, reached and self._test_result("level", reached), end)

    def folder(self, eval_point: str) -> Path:
        """Return the folder of the test evaluation at this evaluation point."""
        return self.path / "judged" / eval_point

    def _lacks(self, eval_point: str) -> bool:
        return eval_point in self.eval_points and not (self.folder(eval_point) / EVALS).exists()

    def _reached_target(self) -> bool:
        return (
            self.target is not None
            and at_level(read_learning_curve(self.path), self.target) is not None
        )

    def _test_result(self, eval_point: str, point: Point) -> Point:
        """Return `point` with the test evaluation in place of its own, if one was made there."""
        if eval_point not in self.eval_points:
            return point
        (stored,) = RunFolder(self.folder(eval_point)).history().at(None)
        return point._replace(stored=stored)

    def _train(self, changes: Values) -> Command:
        settings = {"out": str(self.path), "resume": True, "require_verdicts": True} | changes
        unwritten = self._unwritten_settings(self.settings | (self.validation_settings or {}))
        return Command("train", str(self.beside("toml")), merge(unwritten, settings))

    def _unwritten_settings(self, settings: Values) -> Values:
        """Return the run's settings that are not in its file, such as its secrets."""
        added = merge(self._like_earlier_runs(), split_secrets(settings)[1])
        if not self.in_format_1:
            return added | {"exclude_data": self.held_out}
        config = train_config(None, settings | {"out": "-"})
        sources = {"data": config.data, "eval_data": config.eval_data}
        parts = find_parts(config.method)
        defaults = [part.defaults for name, part in parts.items() if name not in NOW_BY_TOKEN]
        others = flatten(merge(*defaults, settings))
        average = {"loss.average": others.get("loss.average", "sequence")}
        return merge(added, old_rules(plain_values(config) | sources), average)

    def _like_earlier_runs(self) -> Values:
        """Return the settings that keep this run like those of its method that are already stored.

        They may date from before a default changed.
        """
        folder = self.path.parent
        files = sorted([*folder.glob(f"*/{CONFIG_FILE}"), *folder.glob(f"search/*/{CONFIG_FILE}")])
        stored, own = flatten(read_settings(files[0])) if files else {}, flatten(self.settings)
        changed = flatten(EARLIER_BEHAVIOUR).keys() & stored.keys()
        parts = find_parts(self.settings["method"])  # a search may also try other methods
        return {key: stored[key] for key in changed - own.keys() if key.partition(".")[0] in parts}

    def _evaluate(self, eval_point: str, model: str) -> Command:
        """Return the command that evaluates `model` as the run would without the overrides."""
        given = merge(
            self.settings, self._unwritten_settings(self.settings), {"out": self.folder(eval_point)}
        )
        stored = RunFolder(self.path).settings()
        run = merge(plain_values(train_config(None, given)), split_secrets(self.settings)[1])
        run |= {key: stored[key] for key in stored.keys() & {"template_date", "revision"}}
        settings = {key: value for key, value in run.items() if key in RunConfig.model_fields}
        for name in SamplingParams.model_fields:
            settings[name] = run.get(f"eval_{name}", run.get(name))
        return Command("eval", None, settings | {"model": model, "data": given["eval_data"]})
