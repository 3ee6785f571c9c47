"""Writing problems out as rows with the standard column names."""

from outrider.data import columns
from outrider.data.column_mapping import RawExample
from outrider.data.files import Row
from outrider.types import Problem

REPLACED = {
    name
    for tiers in (columns.PROMPT, columns.CONTEXT, columns.ANSWER[:-1], columns.OPTIONS)
    for tier in tiers
    for name in tier
}


def clean_row(problem: RawExample | Problem) -> Row:
    """Return the problem as one row that reads back as the same problem."""
    row = {"prompt": problem.prompt, "answer": problem.answer}
    if problem.domain == "choice":
        row["options"] = list(problem.checks)
    elif problem.domain in ("math", "text") and problem.checks:
        row["answer"] = list(problem.checks)
    dropped = REPLACED
    if problem.domain in ("math", "text", "choice"):
        dropped = REPLACED | {"reward_model"}
    kept = {k: v for k, v in problem.columns.items() if str(k).strip().lower() not in dropped}
    if problem.domain == "code":
        prompt = str(problem.prompt).replace("\\n", "\n")
        if problem.checks.stub not in prompt:
            kept["test_setup_code"] = problem.checks.stub  # the tests may need its helpers
    return row | kept
