"""Tasks from reasoning-gym. They are generated in the sandbox, whose hash seed is fixed.

A fixed hash seed is needed for the same options to give the same problems.
"""

from contextlib import closing
from typing import Any

from outrider.config.grading import CodeConfig
from outrider.data.files import Row
from outrider.errors import InputError
from outrider.rewards.gym import PRELUDE, GymEntry, grade_of, score
from outrider.sandbox.sandbox import Sandbox

SIZES = {"train": 2000, "validation": 200, "test": 200}
SEEDS = {"train": 0, "validation": 10**8, "test": 2 * 10**8}
"""A problem's seed is the task's seed plus its index, so these offsets keep the splits disjoint."""
ROWS_TO_CHECK = 12
GENERATE = """
entries = [task[index] for index in range(len(task))] if task is not None else []
rows = [[e["question"], e["answer"], json.dumps(encode(e, str))] for e in entries]
"""


def gym_rows(name: str, split: str, options: dict[str, Any], config: CodeConfig) -> list[Row]:
    """Generate the rows of one split of a reasoning-gym task, and check the task's scorer."""
    options = {"size": SIZES[split]} | options
    options["seed"] = SEEDS[split] + options.get("seed", 0)
    prelude = PRELUDE.format(name=name, options=options)
    with closing(Sandbox(config, workers=1)) as sandbox:
        sandbox.require("reasoning_gym", f"task:{name} is not built in, and needs the gym extra.")
        limits = {"seconds": 3600, "output": 1 << 31, "memory": 4 << 30}
        error, result = sandbox.value(GENERATE, "problem, rows", prelude=prelude, **limits)
        if error or result[0]:
            raise InputError(f"reasoning-gym cannot make {name}: {result if error else result[0]}.")
        rows = [
            {"question": question, "answer": answer, "gym_prelude": prelude, "gym_entry": entry}
            for question, answer, entry in result[1]
        ]
        _check_scorer(name, rows[:ROWS_TO_CHECK], sandbox)
    return rows


def _check_scorer(name: str, rows: list[Row], sandbox: Sandbox) -> None:
    """Refuse a task whose scorer rejects its own answers or accepts wrong ones."""

    def accepts(row: Row, answer: str) -> bool:
        return grade_of(score(sandbox, GymEntry.of(row), answer).result(), answer).verdict.correct

    answers = [row["answer"] for row in rows if row["answer"]]
    if answers and not any(accepts(row, row["answer"]) for row in rows if row["answer"]):
        raise InputError(f"task:{name} is refused: its scorer rejects the task's own answers.")
    # Another problem's answer can be right by chance, but not for a third of the problems.
    others = [next((a for a in answers if a != row["answer"]), "0") for row in rows]
    guesses = [f"{other} or {row['answer']}" for row, other in zip(rows, others, strict=True)]
    wrong_answers_by_kind = {
        "nonsense": ["qzx"] * len(rows),
        "another problem's answer": others,
        "a list of guesses": guesses,
    }
    for what, wrong_answers in wrong_answers_by_kind.items():
        if sum(map(accepts, rows, wrong_answers)) > len(rows) / 3:
            raise InputError(f"task:{name} is refused: its scorer gives full credit to {what}.")
