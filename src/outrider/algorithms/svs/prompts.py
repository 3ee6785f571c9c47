"""The prompts that ask the policy to write a new problem for a solution."""

from typing import NamedTuple


class Wording(NamedTuple):
    """A synthesis prompt, with `{solution}` where the solution goes, and its few-shot examples."""

    prompt: str
    examples: list[str]
    """A solution, a problem for it, a solution, and so on."""


MATH = Wording(
    "Here is the solution to a problem.\n\n{solution}\n\n"
    "Write a new problem that has the same final answer. Give every fact that it needs, end with "
    "the question, and do not solve it. Put the problem in a fenced block.",
    [
        "Each of the 6 crates holds 7 melons, so there are 6 * 7 = 42 melons. \\boxed{42}",
        "A hall has 7 rows of chairs with 6 chairs in each row. How many chairs are in the hall?",
        "From 3x + 4 = 19 we get 3x = 15, so x = 5. \\boxed{5}",
        "A taxi charges 4 dollars plus 3 dollars a mile. A ride cost 19 dollars. "
        "How many miles long was it?",
    ],
)
CODE = Wording(
    "Here is the solution to a programming task.\n\n{solution}\n\n"
    "Write the task anew, in your own words. Keep the same inputs and outputs, say exactly what "
    "must be computed, and show no code. Put the task in a fenced block.",
    [
        "```python\ndef longest(words):\n    return max(words, key=len)\n```",
        "A sign painter wants to know which of several words needs the most room. Given a list of "
        "words, return the one with the most letters, and the first of them if there is a tie.",
    ],
)
