"""A fingerprint follows what the user's code does, in each way that such code is written."""

import importlib.util
import sys

import pytest

from outrider.user_code.fingerprint import CodeFingerprint

HEADER = "import dataclasses, functools, typing, outrider\n"
CALL = "    def __call__(self, completions: list) -> list:\n        return [self.scale]\n"
SOURCES = {
    "function": 'def code(completions: list) -> list:\n    "About."\n    return [0.5]\n',
    "no docstring": "def code(completions):\n    return [0.5]\n",
    "wrapper": """
def inner(completions):
    "About."
@functools.wraps(inner)
def code(completions):
    return 0.5 * inner(completions)
""",
    "class": f'class Reward:\n    "About."\n    scale: float = 0.5\n{CALL}code = Reward()\n',
    "dataclass": f"@dataclasses.dataclass\nclass R:\n    scale: float = 0.5\n{CALL}code = R()\n",
    "named tuple": f"class R(typing.NamedTuple):\n    scale: float = 0.5\n{CALL}code = R()\n",
    "part": """
class code(outrider.Part):
    power: int = 1
    def shape(self, group: outrider.Group, advantages):
        return 0.5 * super().shape(group, advantages)
""",
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_constant_counts_and_the_layout_does_not(source, tmp_path, monkeypatch):
    def fingerprint(folder, text):
        (file := tmp_path / folder / "mine.py").parent.mkdir()
        file.write_text(HEADER + text)
        spec = importlib.util.spec_from_file_location("mine", file)
        monkeypatch.setitem(sys.modules, "mine", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return CodeFingerprint(module.code).value

    first = fingerprint("first", source)
    assert fingerprint("moved", "# A remark.\n\n" + source.replace("About", "Other")) == first
    assert fingerprint("edited", source.replace("0.5", "0.25")) != first
