"""The prompts that ask the policy to write a problem for a solution."""

from typing import NamedTuple


class Wording(NamedTuple):
    """A synthesis prompt, with `{solution}` where the solution goes, and its few-shot examples."""

    prompt: str
    examples: list[str]
    """A solution, a problem for it, a solution, and so on."""


RECONSTRUCT_MATH = Wording(
    "Here is the solution to a problem.\n\n{solution}\n\n"
    "Write the problem that this solution solves. Give the numbers and facts that the solution "
    "starts from, and none that it computes. End with the question, and do not solve it. Put the "
    "problem in a fenced block.",
    [
        "The 6 crates hold 6 * 7 = 42 melons. After 5 are sold, 42 - 5 = 37 remain. \\boxed{37}",
        "A grocer has 6 crates with 7 melons in each, and sells 5 melons. How many are left?",
        "From 3x + 4 = 19 we get 3x = 15, so x = 5. \\boxed{5}",
        "Three times a number, plus 4, is 19. What is the number?",
    ],
)
RECONSTRUCT_CODE = Wording(
    "Here is the solution to a programming task.\n\n{solution}\n\n"
    "Write the task that this solution solves. Say what the code is given and what it must return "
    "or print, and keep the name and the parameters of any function to be written. Do not say how "
    "to do it, and show no code. Put the task in a fenced block.",
    [
        "```python\ndef longest(words):\n    return max(words, key=len)\n```",
        "Write a function longest(words) that is given a list of words and returns the one with "
        "the most letters. If there is a tie, it returns the first of them.",
    ],
)
INVENT_MATH = Wording(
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
INVENT_CODE = Wording(
    "Here is the solution to a programming task.\n\n{solution}\n\n"
    "Write the task anew, in your own words. Keep the same inputs and outputs, say exactly what "
    "must be computed, and show no code. Put the task in a fenced block.",
    [
        "```python\ndef longest(words):\n    return max(words, key=len)\n```",
        "A sign painter wants to know which of several words needs the most room. Given a list of "
        "words, return the one with the most letters, and the first of them if there is a tie.",
    ],
)
WORDINGS = {
    "reconstruct": {"math": RECONSTRUCT_MATH, "code": RECONSTRUCT_CODE},
    "invent": {"math": INVENT_MATH, "code": INVENT_CODE},
}
"""The built-in prompts, by --svs.wording and by whether the problem is a code task."""
