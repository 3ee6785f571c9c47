from types import SimpleNamespace

import pytest

from outrider.report.run_data import RunData


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("grpo", ["dars", "svs"]),
        ("dars", ["svs"]),
        ("dapo", ["svs"]),
        ("svs", ["dars"]),
        ("psra", []),
        ("rehearsal+second-chance", ["svs"]),
        ("missing.py:Mine", ["dars", "svs"]),
    ],
)
def test_only_parts_that_are_new_and_combine_are_advised(method, expected):
    run = SimpleNamespace(parts=method.split("+"))
    assert [part for part in ("dars", "svs") if RunData._could_add(run, part)] == expected
