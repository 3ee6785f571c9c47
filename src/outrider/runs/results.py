"""What `train` and `evaluate` returned, as the arguments of `compare` and `write_report`."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from outrider.errors import InputError
from outrider.evaluation.evaluation import Evaluation, Evaluations
from outrider.runs.folder import RunFolder
from outrider.runs.run import Run
from outrider.runs.scratch import Scratch


class Selection(NamedTuple):
    """A folder as the user named it, and which of its evaluations are meant, if not all."""

    folder: Any
    evaluations: list[Evaluation] | None = None

    @property
    def is_temporary(self) -> bool:
        """Whether the evaluations were made without `out`."""
        return any(isinstance(each.folder, Scratch) for each in self.evaluations or ())


def selections(arguments: Any) -> list[Selection]:
    """Return a selection for each path, `Run`, `Evaluation` or list of one folder's evaluations."""
    several = isinstance(arguments, list | tuple) and not isinstance(arguments, Evaluations)
    return [_selection(each) for each in (arguments if several else [arguments])]


def _selection(argument: Any) -> Selection:
    if isinstance(argument, Run):
        return Selection(argument.path)
    given = list(argument) if isinstance(argument, list | tuple) else [argument]
    if not (given and all(isinstance(each, Evaluation) for each in given)):
        return Selection(argument)
    folders = {each.folder and os.fspath(each.folder) for each in given}
    if len(folders) > 1 or not (folder := folders.pop()):
        raise InputError(
            "Each argument must hold evaluations that one call of train or evaluate returned."
        )
    stored = RunFolder.existing(Path(folder)).evaluations()
    if not all(each in stored for each in given):
        raise InputError(
            f"{folder} no longer holds this evaluation: a later one has replaced it. Give each "
            f"its own `out`."
        )
    return Selection(folder, given)
