"""The result of discovery, stored as an editable TOML file with a file of arrays beside it."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from outrider import distributed, storage
from outrider.algorithms.psra.space import Space
from outrider.config.fields import Record
from outrider.errors import InputError, first_line

TEXT_FILE, SPACE_FILE, PAGE_FILE = "repertoire.toml", "space.safetensors", "report.html"
HEADER = "# To try other wording, edit an `instruction` and run `outrider strategies` again.\n"


class Exemplar(Record):
    """A worked example of a strategy: a problem and the base model's response to it."""

    problem: str
    solution: str


class Certificate(Record):
    """The result of testing whether a strategy's guidance steers the model."""

    instruction: str
    """The wording that was tested."""
    passed: bool
    p_value: float
    """The p-value, Holm-corrected for the number of candidates."""
    occupancy: dict[str, float]
    """The share of rollouts in the strategy's components: unguided, and with the placebo, the
    instruction and the exemplars."""
    accuracy: float
    footprint: list[int]
    footprint_occupancy: float


class Strategy(Record):
    """A way of solving problems: some mixture components, and the guidance that leads to them."""

    name: str
    instruction: str
    components: list[int]
    exemplars: list[Exemplar]
    certificate: Certificate | None = None


@dataclass
class Repertoire:
    """A base model's candidate strategies, and the space in which they were found."""

    model: str
    weights: str
    candidates: list[Strategy]
    findings: dict[str, Any]
    space: Space

    @property
    def strategies(self) -> list[Strategy]:
        """The candidates that passed, with the largest gain in occupancy first."""
        passed = [
            (c, c.certificate) for c in self.candidates if c.certificate and c.certificate.passed
        ]
        passed.sort(
            key=lambda pair: pair[1].occupancy["unguided"] - pair[1].occupancy["instruction"]
        )
        return [strategy for strategy, _ in passed]

    @property
    def untested(self) -> list[Strategy]:
        """The candidates whose current instruction has not been tested."""
        return [
            c
            for c in self.candidates
            if not c.certificate or c.certificate.instruction != c.instruction
        ]

    @distributed.once
    def save(self, folder: Path) -> None:
        """Write the repertoire into the folder."""
        with storage.atomic_file(folder / SPACE_FILE) as file:
            file.write(
                save({name: np.ascontiguousarray(a) for name, a in vars(self.space).items()})
            )
        values = {
            "format_version": storage.FORMAT_VERSION,
            "model": self.model,
            "weights": self.weights,
            "candidates": [each.model_dump(exclude_none=True) for each in self.candidates],
            "findings": self.findings,
        }
        storage.write_atomically(folder / TEXT_FILE, HEADER + tomli_w.dumps(values))

    @classmethod
    @distributed.once
    def load(cls, folder: Path) -> "Repertoire":
        """Read a repertoire, and raise InputError if it is missing or damaged."""
        if not (folder / TEXT_FILE).is_file():
            raise InputError(f"{folder} holds no {TEXT_FILE}. Make one with outrider strategies.")
        values = storage.read_toml(folder / TEXT_FILE)
        try:
            space = Space(**load_file(folder / SPACE_FILE))
            candidates = [Strategy.model_validate(each) for each in values["candidates"]]
            loaded = cls(values["model"], values["weights"], candidates, values["findings"], space)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise InputError(
                f"{folder / TEXT_FILE}: {error['loc'][0]}: {error['msg']}."
            ) from invalid
        except (OSError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(
                f"The repertoire in {folder} is damaged: {first_line(error)}"
            ) from error
        for each in candidates:
            if not each.components or not set(each.components) <= set(range(len(space.means))):
                raise InputError(f"{folder / TEXT_FILE}: {each.name} has unknown components.")
        return loaded

    def check_base(self, weights: str) -> None:
        """Raise InputError unless the repertoire was found in the weights with this fingerprint."""
        if weights != self.weights:
            raise InputError(
                f"The repertoire was found in other weights than these, those of {self.model}. "
                f"Its components mean nothing for another base model."
            )


@distributed.once
def copy_repertoire(source: Path, target: Path) -> None:
    """Copy a repertoire's files atomically, without its stored samples."""
    with storage.atomic_folder(target) as staging:
        for name in TEXT_FILE, SPACE_FILE, PAGE_FILE:
            if (source / name).exists():
                shutil.copyfile(source / name, staging / name)
