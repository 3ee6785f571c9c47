"""One run of a study: the commands that it still needs, and what it showed."""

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
from outrider.runs.migrations import NOW_BY_TOKEN, old_rules
from outrider.runs.settings import plain_values
from outrider.storage import read_json, write_rows, write_whole
from outrider.study.inputs import StudyInputs
from outrider.study.results import Outcome, Point, at_level, read_course


class Command(NamedTuple):
    name: str
    file: str | None
    settings: Values


@dataclass(eq=False)
class Job:
    path: Path
    settings: Values
    probes: Values | None = None
    """What differs along the way. The run's own evaluation is then made only at `moments`."""
    moments: tuple[str, ...] = ()
    """Among start, level and end."""
    level: float | None = None
    held_out: list[Any] = field(default_factory=list)
    """The study's validation and test problems, whichever of them this run evaluates."""
    in_format_1: bool = False
    """The study was begun by a release of that format, and all its runs keep to its rules."""

    def beside(self, suffix: str) -> Path:
        return Path(f"{self.path}.{suffix}")

    def write_settings(self, inputs: StudyInputs) -> None:
        # A comment, so that the file stays one that `outrider train` reads.
        judging = {key: self.settings.get(key) for key in self.probes or ()} | {"level": self.level}
        text = f"# judged with {judging}\n" * bool(self.moments)
        settings = self.settings | (self.probes or {})
        file, text = self.beside("toml"), text + tomli_w.dumps(split_secrets(settings)[0])
        begun = self.path.exists() and RunFolder(self.path).has_trained()
        if begun and file.exists() and file.read_text() != text:
            raise InputError(
                f"{self.path} was run with other settings, those in {file.name}. "
                f"Remove it, or choose another --out."
            )
        record, now = self.beside("inputs.json"), inputs.of(self.settings, self.held_out)
        earlier = read_json(record) if begun and record.exists() else {}
        if changed := [
            name for name in now if now[name] not in (None, earlier.get(name) or now[name])
        ]:
            raise InputError(
                f"{changed[0]} has changed since {self.path} was run. Restore it, or choose "
                f"another --out."
            )
        write_whole(file, text)
        write_rows(record, [earlier | {name: value for name, value in now.items() if value}])

    def commands(self) -> Iterator[Command]:
        """Each must have succeeded before the next is asked for."""
        model = RunFolder(self.path).model
        if not model.exists():
            yield self._train({"stop_at": self.level} if self.moments else {})
        if self._lacks("start"):
            yield self._evaluate("start", self.settings["model"])
        if self._lacks("level") and self._reached_level():
            yield self._evaluate("level", str(model))
        if self._lacks("end"):
            if self._reached_level():
                yield self._train({"stop_at": None})
            yield self._evaluate("end", str(model))

    def outcome(self, level: float) -> Outcome:
        course = read_course(self.path)
        reached = at_level(course, level)
        start, end = self._judged("start", course[0]), self._judged("end", course[-1])
        return Outcome(course, start, reached and self._judged("level", reached), end)

    def folder(self, moment: str) -> Path:
        return self.path / "judged" / moment

    def _lacks(self, moment: str) -> bool:
        return moment in self.moments and not (self.folder(moment) / EVALS).exists()

    def _reached_level(self) -> bool:
        return self.level is not None and at_level(read_course(self.path), self.level) is not None

    def _judged(self, moment: str, point: Point) -> Point:
        if moment not in self.moments:
            return point
        (measured,) = RunFolder(self.folder(moment)).history().at(None)
        return point._replace(measured=measured)

    def _train(self, changes: Values) -> Command:
        settings = {"out": str(self.path), "resume": True, "require_verdicts": True} | changes
        unwritten = self._unwritten(self.settings | (self.probes or {}))
        return Command("train", str(self.beside("toml")), merge(unwritten, settings))

    def _unwritten(self, settings: Values) -> Values:
        """The settings of the run that are not in its file."""
        secrets = split_secrets(settings)[1]
        if not self.in_format_1:
            return secrets | {"exclude_data": self.held_out}
        config = train_config(None, settings | {"out": "-"})
        sources = {"data": config.data, "eval_data": config.eval_data}
        parts = find_parts(config.method).items()
        others = flatten(
            merge(*(p.defaults for name, p in parts if name not in NOW_BY_TOKEN), settings)
        )
        average = {"loss.average": others.get("loss.average", "sequence")}
        return merge(secrets, old_rules(plain_values(config) | sources), average)

    def _evaluate(self, moment: str, model: str) -> Command:
        """As the run itself would, without probes."""
        given = merge(self.settings, self._unwritten(self.settings), {"out": self.folder(moment)})
        stored = RunFolder(self.path).settings()
        run = merge(plain_values(train_config(None, given)), split_secrets(self.settings)[1])
        run |= {key: stored[key] for key in stored.keys() & {"template_date", "revision"}}
        settings = {key: value for key, value in run.items() if key in RunConfig.model_fields}
        for name in SamplingParams.model_fields:
            settings[name] = run.get(f"eval_{name}", run.get(name))
        return Command("eval", None, settings | {"model": model, "data": given["eval_data"]})
