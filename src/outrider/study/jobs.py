"""One run of a study: the commands that it still needs, and what it showed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tomli_w

from outrider.config import Protocol, SamplingConfig
from outrider.errors import InputError
from outrider.runs.folder import EVALS, RunFolder
from outrider.runs.storage import write_whole
from outrider.settings import Values, plain_values, train_config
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

    def beside(self, suffix: str) -> Path:
        return Path(f"{self.path}.{suffix}")

    def write_settings(self) -> None:
        # A comment, so that the file stays one that `outrider train` reads.
        judging = {key: self.settings.get(key) for key in self.probes or ()} | {"level": self.level}
        text = f"# judged with {judging}\n" * bool(self.moments)
        file, text = self.beside("toml"), text + tomli_w.dumps(self.settings | (self.probes or {}))
        if self.path.exists() and file.exists() and file.read_text() != text:
            raise InputError(
                f"{self.path} was run with other settings, those in {file.name}. "
                f"Remove it, or choose another --out."
            )
        write_whole(file, text)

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
        settings = {"out": str(self.path), "resume": True} | changes
        return Command("train", str(self.beside("toml")), settings)

    def _evaluate(self, moment: str, model: str) -> Command:
        """As the run itself would, without probes."""
        run = plain_values(train_config(None, self.settings | {"out": self.folder(moment)}))
        settings = {key: value for key, value in run.items() if key in SamplingConfig.model_fields}
        for name in Protocol.model_fields:
            settings[name] = run.get(f"eval_{name}", run.get(name))
        return Command(
            "eval", None, settings | {"model": model, "data": self.settings["eval_data"]}
        )
