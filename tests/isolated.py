"""Running a script in a Python that has only some of the installed packages."""

import subprocess
import sys

ONLY = """
import sys

class Only:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {{*sys.stdlib_module_names, "outrider", *{packages!r}}}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Only())
"""


def output_with_only(packages, script):
    """Return what the script prints when every import of another package fails."""
    command = [sys.executable, "-c", ONLY.format(packages=packages) + script]
    return subprocess.check_output(command, text=True).strip()
