"""A few steps of one method, or a search for strategies, on SmolLM2-1.7B and public problems.

To suit a CPU it takes the shortest problems, and worked examples keep the responses short. A run's
folder also gets `groups.jsonl`, with every sampled group. Run again, it continues.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import outrider
from outrider.data.column_mapping import text_of
from outrider.storage import read_toml

SAMPLING = {
    "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "instruction": "",
    "cache_tokens": 8192,
    "compile": False,
}
TRAINING = {"token_budget": 2048, "checkpoint_every": 1}
LAST_LAYERS = r".*\.2[0-3]\..*_proj"
DISCOVERY = {
    "problems": 32,
    "samples": 4,
    "components": 4,
    "candidates": 2,
    "trial_problems": 16,
    "trials": 2,
}
DEMO = read_toml(Path(__file__).parents[1] / "examples" / "demo.toml")


class Task(NamedTuple):
    fields: tuple[str, str]
    """The problem's text and its reference solution, whose lengths rank the rows."""
    problems: int
    prompts_per_step: int
    settings: dict


GSM8K_EXAMPLES = [
    "A van carries 6 boxes with 12 plates in each. 9 plates break. How many plates are whole?",
    "The van carries 6 * 12 = 72 plates.\nSo 72 - 9 = 63 plates are whole.\nThe answer is 63.",
    "Mia has 40 dollars. She spends half of it on a book, and then earns 7 dollars. "
    "How much does she have now?",
    "The book costs 40 / 2 = 20 dollars.\nShe has 40 - 20 = 20 dollars left.\n"
    "Then she has 20 + 7 = 27 dollars.\nThe answer is 27.",
]
MBPP_EXAMPLES = [
    "Write a function to count the vowels in a word.\nassert vowels('tea') == 2",
    "```python\ndef vowels(word):\n    return sum(letter in 'aeiou' for letter in word)\n```",
]
ALGEBRA_EXAMPLES = [
    "If $h(t) = t^2 - 4t$, what is $h(7)$?",
    "$h(7) = 49 - 28 = 21$.\nThe answer is $21$.",
    "A number is 6 less than its triple. What is it?",
    "Let $n$ be the number. Then $n = 3n - 6$, so $2n = 6$.\nThe answer is $3$.",
    "Compute $51^2 - 49^2$.",
    "Use $a^2 - b^2 = (a + b)(a - b)$. This gives $100 \\cdot 2$.\nThe answer is $200$.",
]
ONE_EQUATION = {name: DEMO[name] for name in ("system_prompt", "few_shot")}
TASKS = {
    "gsm8k": Task(
        ("question", "answer"), 256, 4, {"few_shot": GSM8K_EXAMPLES, "max_new_tokens": 128}
    ),
    "mbpp": Task(("prompt", "code"), 256, 6, {"few_shot": MBPP_EXAMPLES, "max_new_tokens": 96}),
    "algebra": Task(
        ("problem", "solution"), 48, 4, {"few_shot": ALGEBRA_EXAMPLES, "max_new_tokens": 96}
    ),
    "svamp": Task(("Body", "Equation"), 256, 8, ONE_EQUATION | {"max_new_tokens": 24}),
}


class Recorder(outrider.Callback):
    def __init__(self, file: Path) -> None:
        self.file = file

    def on_step(self, metrics, groups):
        with self.file.open("a") as file:
            for group in groups:
                row = {"step": metrics["step"], "kind": group.kind, "answer": group.problem.answer}
                row |= {"prompt": text_of(group.problem.prompt), "correct": group.successes}
                row["rollouts"] = [[r.text, r.verdict.error_class] for r in group.rollouts]
                print(json.dumps(row), file=file)


def shortest(path: Path, task: Task, count: int) -> list[dict]:
    """Return the shortest problems of a file, and of MATH only those on algebra."""
    text = path.read_text()
    rows = json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines())
    rows = [row for row in rows if row.get("subject", "Algebra") == "Algebra"]
    return sorted(rows, key=lambda row: sum(len(row[field]) for field in task.fields))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", type=Path, help="the data set's file, as its authors publish it")
    parser.add_argument("method", help="a method to train with, or `strategies`")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--problems", type=int, help="how many of the shortest to use")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as JSON")
    parser.add_argument("--last-layers", action="store_true", help="adapt only 4, which is faster")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    task = TASKS[given.task]
    data = shortest(given.data, task, given.problems or task.problems)
    settings = SAMPLING | task.settings | given.settings | {"data": data, "out": given.out}
    if given.method == "strategies":
        discovery = DISCOVERY | settings.pop("discovery", {})
        outrider.find_strategies(**settings, discovery=discovery)
        return
    outrider.train(
        **settings | TRAINING,
        lora={"rank": 16, "targets": [LAST_LAYERS] if given.last_layers else []},
        method=given.method,
        steps=given.steps,
        prompts_per_step=task.prompts_per_step,
        callbacks=[Recorder(given.out / "groups.jsonl")],
        resume=True,
    )


if __name__ == "__main__":
    main()
