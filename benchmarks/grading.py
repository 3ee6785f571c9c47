"""Time grading beside a plain math-verify loop and the human-eval harness, with equal workers.

Every side is warmed up first, so that neither imports nor the start of workers are timed. Each
repeat has new processes on both sides, since the LaTeX parser gets faster on what it has seen.
"""

import argparse
import gzip
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from outrider.config.commands import GradeConfig
from outrider.data.dataset import read_tables
from outrider.data.responses import ResponseTable, text_attempt, unread_problem
from outrider.rewards.combined import Rewards

REPEATS = 3
WARM_UP = {"answer": "\\sqrt{8}", "response": "\\boxed{2\\sqrt{2}}"}
CODE_WARM_UP = {"prompt": "f", "test": "assert f()"}


def attempts_of(rows: list[dict], config: GradeConfig) -> list:
    (table,) = read_tables([rows], "test", config)
    read = ResponseTable(table, config, None)
    return [text_attempt(unread_problem(each.example), each.texts[0], True) for each in read]


def ours(rows: list[dict], warm_up: list[dict], workers: int) -> tuple[float, list[bool]]:
    config = GradeConfig(responses=["-"], grading_workers=workers)
    attempts = attempts_of(rows, config)
    with closing(Rewards.for_examples(config, [a.problem for a in attempts])) as rewards:
        rewards.grade(attempts_of(warm_up, config))
        began = time.perf_counter()
        grades = rewards.grade(attempts)
        return time.perf_counter() - began, [grade.verdict.correct for grade in grades]


def math_verify_loop(rows: list[dict], *_) -> tuple[float, list[bool]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(plain_loop, rows).result()


def plain_loop(rows: list[dict]) -> tuple[float, list[bool]]:
    import math_verify

    def check(row: dict) -> bool:
        reference = math_verify.parse(f"${row['answer']}$")
        return math_verify.verify(reference, math_verify.parse(row["response"]))

    check(WARM_UP)
    began = time.perf_counter()
    verdicts = list(map(check, rows))
    return time.perf_counter() - began, verdicts


def harness(rows: list[dict], _, workers: int) -> tuple[float, list[bool]]:
    from human_eval.execution import check_correctness

    began = time.perf_counter()
    with ThreadPoolExecutor(workers) as threads:
        results = list(threads.map(lambda row: check_correctness(row, row["response"], 10), rows))
    return time.perf_counter() - began, [result["passed"] for result in results]


def show(name: str, rival, rows: list[dict], warm_up: list[dict], workers: int) -> None:
    cells, means = [], []
    for side in ours, rival:
        runs = [side(rows, warm_up, workers) for _ in range(REPEATS)]
        each = [1000 * seconds / len(rows) for seconds, _ in runs]
        means.append(statistics.fmean(each))
        cells.append(f"{means[-1]:.3g} ± {statistics.stdev(each):.1g} | {sum(runs[0][1])}")
    print(
        f"| {name} | {len(rows)} | {workers} | {' | '.join(cells)} | {means[1] / means[0]:.1f}× |"
    )


def lines(path: Path) -> list[dict]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(map(json.loads, file))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="example_model_solutions.jsonl")
    parser.add_argument("--math", type=Path, help="MATH-500, for its worked solutions")
    parser.add_argument("--samples", type=Path, help="a file of samples from outrider eval")
    parser.add_argument("--human-eval", type=Path, help="HumanEval.jsonl.gz")
    given = parser.parse_args()
    print("| Responses | Count | Workers | ms each | Correct | Rival's ms | Correct | Lead |")
    # First, while this process is small: the harness forks it twice for each task.
    if given.human_eval:
        tasks = [row | {"response": row["canonical_solution"]} for row in lines(given.human_eval)]
        warm_up = [CODE_WARM_UP | {"response": f"def f(): return {n + 1}"} for n in range(8)]
        for count in 1, 2:
            show("HumanEval's solutions", harness, tasks, warm_up, count)
    math = {}
    if given.gsm8k:
        math["GSM8K outputs"] = [
            {"answer": row["ground_truth"].rpartition("A: ")[2], "response": output["solution"]}
            for row in lines(given.gsm8k)
            for output in row.values()
            if isinstance(output, dict)
        ]
    if given.math:
        math["MATH's solutions"] = [
            {"answer": row["answer"], "response": row["solution"]} for row in lines(given.math)
        ]
    if given.samples:
        math["Sampled outputs"] = [
            {"answer": row["answer"], "response": rollout["text"]}
            for row in lines(given.samples)
            for rollout in row["rollouts"]
        ]
    for title, responses in math.items():
        show(title, math_verify_loop, responses, [WARM_UP], 1)
