"""A temporary folder that lasts as long as the results that are stored in it."""

import shutil
import tempfile
import weakref


class Scratch:
    """A path-like temporary folder, deleted with the last reference to it or when Python exits."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="evaluation-")
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __fspath__(self) -> str:
        return self.path

    def __deepcopy__(self, _: object) -> "Scratch":
        return self  # a copy of a result must keep the folder too
