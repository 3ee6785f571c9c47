"""Writing problems out as rows with the standard column names."""

from outrider.data import columns
from outrider.data.column_mapping import RawExample
from outrider.data.files import Row
from outrider.data.option_columns import LABELS
from outrider.data.references import spellings
from outrider.rewards.ordered_lists import OrderedList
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
    elif problem.domain == "countdown" and problem.checks:
        truth = {"numbers": list(problem.checks), "target": int(problem.answer or 0)}
        return {
            **problem.columns,
            "prompt": problem.prompt,
            "reward_model": {"ground_truth": truth},
        }
    elif isinstance(problem.checks, OrderedList):
        row["answer_type"] = "list"
    elif problem.domain in ("math", "text") and problem.checks:
        is_one_answer = problem.checks == spellings(problem.answer or "")
        row["answer"] = problem.answer if is_one_answer else list(problem.checks)
    dropped = REPLACED
    if problem.domain in ("math", "text", "choice"):
        dropped = REPLACED | {"reward_model"}
    kept = {k: v for k, v in problem.columns.items() if str(k).strip().lower() not in dropped}
    if problem.domain == "choice":  # the answer is now a letter, whatever the labels were
        kept = {k: v for k, v in kept.items() if columns.plain(str(k)) not in LABELS}
    if problem.domain == "code":
        prompt = str(problem.prompt).replace("\\n", "\n")
        if problem.checks.stub not in prompt:
            kept["test_setup_code"] = problem.checks.stub  # the tests may need its helpers
    return row | kept
