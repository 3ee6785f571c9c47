"""Split MAWPS files into train.jsonl and test.jsonl that share no problem.

MAWPS repeats problems with other spacing, wording and names, so two problems count as one here
if they have the same numbers and the same answer.
"""

import argparse
import json
import random
import re
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSONL with `input` and `target`")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--held-out", type=int, default=150)
    arguments = parser.parse_args()
    held_out = arguments.held_out
    lines = [line for file in arguments.files for line in file.read_text().splitlines()]
    distinct = {}
    for row in map(json.loads, lines):
        numbers = sorted(map(float, re.findall(r"\d+(?:\.\d+)?", row["input"])))
        distinct.setdefault((*numbers, round(float(row["target"]), 2)), row)
    rows = list(distinct.values())
    random.Random(0).shuffle(rows)
    arguments.out.mkdir(parents=True)
    for name, part in {"test": rows[:held_out], "train": rows[held_out:]}.items():
        (arguments.out / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in part))
    print(f"{len(lines)} rows, {len(rows)} distinct, {held_out} held out")


if __name__ == "__main__":
    main()
