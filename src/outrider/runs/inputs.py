"""Fingerprints of what a run was started on, beside its settings. A resume must match them."""

from dataclasses import asdict, dataclass
from pathlib import Path

from outrider import storage
from outrider.errors import InputError

INPUTS_FILE = "inputs.json"


@dataclass(frozen=True)
class Inputs:
    """The fingerprints of a run's models, data, user code and grading."""

    model: str
    reference: str | None
    problems: list[str]
    columns: list[str]
    """Like `problems`, this has the training set first, and then each evaluation set."""
    code: dict[str, str]
    """The fingerprint of each of the user's rewards and methods, by name."""
    grading: str

    @classmethod
    def read(cls, run: Path) -> "Inputs | None":
        """Read a run's inputs, or return None if it stored none, as in format version 1."""
        file = run / INPUTS_FILE
        return cls(**storage.read_json(file)) if file.exists() else None

    def write(self, run: Path) -> None:
        """Store the inputs in the run folder."""
        storage.write_rows(run / INPUTS_FILE, [asdict(self)])

    def edits_since(self, earlier: "Inputs") -> list[str]:
        """Describe the changes to code and data columns, which --accept-changes lets pass."""
        edits = [
            f"the code of {name}"
            for name, code in self.code.items()
            if code != earlier.code.get(name, code)
        ]
        pairs = enumerate(zip(self.columns, earlier.columns, strict=True))
        flags = ("--eval-data" if index else "--data" for index, (a, b) in pairs if a != b)
        return edits + [f"a column of {flag}" for flag in dict.fromkeys(flags)]


def check_problems(run: Path, stored: list[str], given: list[str]) -> None:
    """Refuse a resume whose training or evaluation problems have changed."""
    if stored != given:
        flag = "--data" if stored[0] != given[0] else "--eval-data"
        raise InputError(
            f"Cannot resume {run}: its {flag} problems have changed. Restore them, or start a "
            f"run in another --out."
        )


def check_base(run: Path, name: str, fingerprint: str, flag: str) -> None:
    """Refuse a base model other than the one that the run began from."""
    if (inputs := Inputs.read(run)) and inputs.model != fingerprint:
        raise InputError(
            f"{name} does not have the weights that {run} began from. Give that model with {flag}."
        )
