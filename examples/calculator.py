"""SmolLM2-135M learns to use a calculator on arithmetic that it cannot do alone.

    python examples/calculator.py --seed 1

Its chat template knows no tools, so the calculator is an environment that reads plain replies.
"""

import argparse
import operator
import random
import re

import outrider

CALL = re.compile(r"calc\((\d{1,12}) ?([-+*/]) ?(\d{1,12})\)")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
QUESTIONS = {
    "+": ["What is {a} plus {b}?", "Add {b} to {a}.", "Find the sum of {a} and {b}."],
    "-": ["What is {a} minus {b}?", "Take {b} from {a}.", "Decrease {a} by {b}."],
    "*": ["What is {a} times {b}?", "Multiply {a} by {b}.", "Find the product of {a} and {b}."],
    "/": ["What is {a} over {b}?", "Divide {a} by {b}.", "How often does {b} go into {a}?"],
}
SPLITS = {"train": slice(0, 2000), "validation": slice(2000, 2040), "test": slice(2100, 2200)}


class Calculator:
    def reset(self):
        pass

    def on_reply(self, reply):
        """Answer a reply that holds a call. Any other reply is the model's final one."""
        if call := CALL.search(reply):
            return f"= {OPERATIONS[call[2]](int(call[1]), int(call[3])):.15g}"
        return None


def problems(split):
    rng, rows = random.Random(0), []
    for _ in range(SPLITS["test"].stop):
        sign = rng.choice("+-*/")
        b, a = sorted(rng.sample(range(100, 1000) if sign in "*/" else range(10_000, 100_000), 2))
        a *= b if sign == "/" else 1
        question = rng.choice(QUESTIONS[sign]).format(a=a, b=b)
        rows.append({"question": question, "answer": round(OPERATIONS[sign](a, b))})
    return rows[SPLITS[split]]


SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "system_prompt": "Use calc, then give the answer.",
    "few_shot": ["What is 52 times 17?", "calc(52 * 17)", "= 884", "The answer is 884."],
    "instruction": "",
    "max_new_tokens": 32,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    arguments = parser.parse_args()
    outrider.train(
        **SETTINGS,
        environment_factory=Calculator,
        max_turns=2,
        max_observation_tokens=64,
        data=problems("train"),
        eval_data=problems(arguments.split),
        eval_samples=4,
        steps=8,
        prompts_per_step=8,
        lr=2e-5,
        seed=arguments.seed,
        out=f"runs/calculator-{arguments.seed}",
    )
