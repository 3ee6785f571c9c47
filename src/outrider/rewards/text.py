"""The verifier for answers that are plain text."""

import re
import unicodedata

from outrider.rewards.final_answer import after_thinking, stated_answer
from outrider.rewards.verifier import CORRECT, NO_ANSWER, Attempt, BuiltIn, Grade, wrong

STYLED = re.compile(r"\\(?:text|textbf|textit|mathrm|mathbf)\s*\{([^{}]*)\}")
LONGEST_CLASS = 200


def plain_text(text: str) -> str:
    """Normalise text for comparison: its case, its spacing, and quotes or a full stop around it."""
    text = unicodedata.normalize("NFKC", STYLED.sub(r"\1", text)).replace("\\ ", " ")
    spaced = " ".join(text.casefold().replace("’", "'").split())
    return spaced.rstrip(".").strip("\"'“”*` ").rstrip(".") or spaced


class TextVerifier(BuiltIn):
    """Gives 1 to an answer that equals a reference after `plain_text`, and 0 to any other."""

    def start(self, attempt: Attempt) -> Grade:
        problem, completion, response = attempt
        text = after_thinking(response, problem.opens_thinking)
        answer = stated_answer(text, completion.finished) or (completion.finished and text.strip())
        if not answer:
            return NO_ANSWER
        given = plain_text(answer)
        right = given in map(plain_text, problem.accepted)
        return CORRECT if right else wrong(given[:LONGEST_CLASS])
