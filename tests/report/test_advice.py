import pytest

from outrider.algorithms.reporting import suggestions
from outrider.report.methods import COVERAGE, UNSOLVED_PROBLEMS


@pytest.mark.parametrize(
    ("method", "for_unsolved", "for_coverage"),
    [
        ("grpo", "dars", "dars"),
        ("dars", None, "svs"),
        ("dapo", None, "svs"),
        ("svs", "dars", "dars"),
        ("psra", None, None),
        ("rehearsal+second-chance", None, "svs"),
        ("missing.py:Mine", "dars", "dars"),
    ],
)
def test_only_parts_that_are_new_and_combine_are_advised(method, for_unsolved, for_coverage):
    found = suggestions(method.split("+"))
    assert (found.get(UNSOLVED_PROBLEMS), found.get(COVERAGE)) == (for_unsolved, for_coverage)
