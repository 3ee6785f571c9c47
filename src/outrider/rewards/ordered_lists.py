"""References that are known to be ordered lists, so that a response's brackets do not matter."""

import re

from outrider.rewards.final_answer import final_answer
from outrider.rewards.notation import tidy
from outrider.rewards.verifier import Attempt


class OrderedList(tuple[str, ...]):
    """A problem's `checks` that mark its one reference, such as `[1, 2]`, as no interval."""


def with_square_brackets(attempt: Attempt) -> Attempt:
    """Return the attempt with a final answer such as `1, 2` or `(1, 2)` restated as `[1, 2]`."""
    answer = tidy(final_answer(attempt.text, attempt.completion.finished) or "")
    if "," not in answer or answer.startswith("["):
        return attempt
    members = re.sub(r"^\(([^()]*)\)$", r"\1", answer)
    return attempt._replace(text=f"\\boxed{{[{members}]}}")
