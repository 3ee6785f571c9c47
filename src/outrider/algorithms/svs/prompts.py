"""The prompts that ask the policy to write a problem for a solution."""

from typing import NamedTuple


class Wording(NamedTuple):
    """A synthesis prompt, with `{solution}` where the solution goes, and its few-shot examples."""

    prompt: str
    examples: list[str]
    """A solution, a problem for it, a solution, and so on."""


RECONSTRUCT_MATH = Wording(
    "Solution:\n{solution}\n\n"
    "Write the problem that this solution solves. State every fact that the solution starts from, "
    "and leave out every result that it computes. End with the question that its last step "
    "answers. Put the problem in a fenced block.",
    [
        "The 6 crates hold 6 * 7 = 42 melons.\nAfter 5 are sold, 42 - 5 = 37 melons remain.\n"
        "The answer is 37.",
        "A grocer has 6 crates with 7 melons in each. She sells 5 melons. How many melons remain?",
        "Let x be the number. From 3x + 4 = 19 we get 3x = 15, so x = 5. \\boxed{5}",
        "Three times a number, plus 4, is 19. What is the number?",
        "Omar reads 14 pages on Monday.\n"
        "On Tuesday he reads twice as many, which is 14 * 2 = 28 pages.\n"
        "That makes 14 + 28 = 42 pages.\nThe book has 90 pages, so 90 - 42 = 48 pages are left.\n"
        "The answer is 48.",
        "Omar's book has 90 pages. He reads 14 pages on Monday, and twice as many on Tuesday. "
        "How many pages are left?",
        "The discount is 25% of $80, which is 0.25 * 80 = $20.\nSo one coat costs 80 - 20 = $60.\n"
        "Lena buys 3 coats, and pays 3 * 60 = $180.\nThe answer is 180.",
        "A coat costs $80, and is sold at a discount of 25%. Lena buys 3 coats. "
        "How much does she pay?",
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
