"""Three checks, on the validation problems, that `lab:dial` is a fair test of the methods.

The fourth, that GRPO gains from fresh problems, is a row of studies/svs.toml.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import outrider
from outrider.evaluation.pass_at_k import pass_at_k
from outrider.lab import dial, dial_lessons, pretrain
from outrider.storage import read_rows
from outrider.user_code.process import without_progress_bars

SAMPLING = {"instruction": "", "max_new_tokens": 40, "temperature": 1.0, "top_p": 1.0}
SAMPLING |= {"concurrent_rollouts": 2048, "precision": "fp32", "quiet": True}
K, LARGEST_GAP, LEAST_VALID, LEAST_TAUGHT = 128, 5, 70, 90


def levels() -> dict[str, list[dict]]:
    """Return the validation problems by level, from the easiest to the hardest."""
    found = defaultdict(list)
    for row in dial.problems("validation"):
        found[row["level"]].append(row)
    return found


def sample(model: str, rows: list[dict], count: int) -> list[list[dict]]:
    """Return the model's graded rollouts of each problem."""
    with TemporaryDirectory() as out:
        (evaluation,) = outrider.evaluate(
            model=model, data=rows, samples=count, out=out, **SAMPLING
        )
        stored = {r["prompt"]: r["rollouts"] for r in read_rows(Path(out, evaluation.samples_file))}
    return [stored[row["question"]] for row in rows]


@cache
def base_rollouts(level: str) -> list[list[dict]]:
    # On the hard levels, pass@128 from 128 samples would be uncertain by more than LARGEST_GAP.
    rows = levels()[level]
    is_hard = dial.parse(rows[0]["question"]).solve()[1] > 1
    return sample("lab:dial", rows, 4 * K if is_hard else K)


def successes(groups: list[list[dict]]) -> list[int]:
    return [sum(rollout["verdict"] == "correct" for rollout in group) for group in groups]


def scores(correct: list[int], samples: int) -> np.ndarray:
    """Return pass@1 and pass@K in percent."""
    return 100 * pass_at_k(np.array(correct), samples)[:, [0, K - 1]].mean(0)


def follows_its_lessons() -> bool:
    """The base model is within 5 points of the lesson generator on each level."""
    rng, gaps, draws = random.Random(0), [], 16 * K

    def by_generator(row: dict) -> int:
        puzzle = dial.parse(row["question"])
        texts = (dial_lessons.work(puzzle, dial_lessons.by_habit(rng), rng) for _ in range(draws))
        return sum(text.endswith(f"= {row['answer']}") for text in texts)

    for level, rows in levels().items():
        groups = base_rollouts(level)
        ours = scores(successes(groups), len(groups[0]))
        theirs = scores(list(map(by_generator, rows)), draws)
        gaps.append(abs(ours - theirs))
        tokens = fmean(len(r["text"].split()) + 1 for group in groups for r in group)
        print(
            f"  {level}: pass@1 {ours[0]:.2f} against {theirs[0]:.2f}, "
            f"pass@{K} {ours[1]:.1f} against {theirs[1]:.1f}, {tokens:.1f} tokens"
        )
    print("  largest gaps: {:.1f} in pass@1, {:.1f} in pass@{}".format(*np.max(gaps, 0), K))
    return np.max(gaps) <= LARGEST_GAP


def poses_valid_variants() -> bool:
    """At least 70% of the new problems that it writes from its correct solutions are valid."""
    sources = {}
    for level, rows in levels().items():
        for row, group in zip(rows, base_rollouts(level), strict=True):
            if text := next((r["text"] for r in group if r["verdict"] == "correct"), None):
                sources[f"pose {text.strip()}"] = row
    requests = [{"question": text, "answer": row["answer"]} for text, row in sources.items()]
    written = [
        (rollout["text"].strip(), row)
        for row, group in zip(sources.values(), sample("lab:dial", requests, 8), strict=True)
        for rollout in group
    ]
    valid = [dial.true_answer(t) == row["answer"] for t, row in written if t != row["question"]]
    print(f"  {len(valid)} of {len(written)} are new, and {fmean(valid):.1%} of those are valid")
    return 100 * fmean(valid) >= LEAST_VALID


@without_progress_bars()
def can_learn_the_hardest_level() -> bool:
    """Training on true solutions of the training problems reaches 90% on the hardest level."""
    rng, rows = random.Random(0), dial.problems("train")

    def true_solutions() -> Iterator[tuple[str, str]]:
        while True:
            question = rng.choice(rows)["question"]
            yield question, dial_lessons.work(dial.parse(question), "walk")

    folder = pretrain.lab_model("dial")
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pretrain.teach(model, true_solutions(), tokenizer.get_vocab(), 200, 1e-3, packed=True)
    level, hardest = list(levels().items())[-1]
    with TemporaryDirectory() as taught:
        model.save_pretrained(taught)
        tokenizer.save_pretrained(taught)
        accuracy = fmean(successes(sample(taught, hardest, 32))) / 32
    print(f"  {level}: pass@1 {accuracy:.1%}")
    return 100 * accuracy >= LEAST_TAUGHT


GATES = {
    1: follows_its_lessons,
    2: poses_valid_variants,
    3: can_learn_the_hardest_level,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gates", nargs="+", type=int, choices=GATES, default=list(GATES))
    given = parser.parse_args()
    passed = []
    for number in given.gates:
        print(f"Gate {number}. {GATES[number].__doc__}", flush=True)
        passed.append(GATES[number]())
        print("  passed" if passed[-1] else "  MISSED", flush=True)
    raise SystemExit(not all(passed))
