"""The built-in verifier: 1 for a final answer equal to the reference, else 0."""

from collections.abc import Sequence
from concurrent.futures import Future

from outrider.types import Completion, Verdict
from outrider.verifiers.final_answer import final_answer
from outrider.verifiers.notation import canonical, plainly_equal, tidy
from outrider.verifiers.pool import Reply, WorkerPool
from outrider.verifiers.verifier import Attempt, Grade, Verifier

CPU_SECONDS = 3.0
LONGEST_ANSWER = 1000
"""Characters. A longer final answer is wrong without being parsed."""

Comparison = bool | Future[Reply]


class MathVerifier(Verifier):
    grades_groups_alone = True

    def __init__(self, seconds: float = CPU_SECONDS) -> None:
        self.pool = WorkerPool(seconds)
        self.begun: dict[Completion, tuple[str | None, Comparison]] = {}
        self.comparisons: dict[tuple[str, str], Comparison] = {}

    def begin(self, attempts: Sequence[Attempt]) -> None:
        for problem, completion, text in attempts:
            if completion not in self.begun:
                answer = final_answer(text, completion.finished, problem.opens_thinking)
                assert problem.answer is not None
                self.begun[completion] = answer, self._compare(problem.answer, answer)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        self.begin(attempts)
        verdicts = [_verdict(*self.begun.pop(attempt.completion)) for attempt in attempts]
        self.comparisons.clear()
        return [Grade(float(verdict.correct), verdict) for verdict in verdicts]

    def close(self) -> None:
        self.pool.close()

    def _compare(self, reference: str, answer: str | None) -> Comparison:
        if answer is None or len(answer) > LONGEST_ANSWER:
            return False
        if (reference, answer) not in self.comparisons:
            plain = plainly_equal(tidy(reference), tidy(answer))
            self.comparisons[reference, answer] = (
                self.pool.compare(reference, answer) if plain is None else plain
            )
        return self.comparisons[reference, answer]


def _verdict(answer: str | None, comparison: Comparison) -> Verdict:
    if answer is None:
        return Verdict("no_answer", "no answer")
    reply = comparison.result() if isinstance(comparison, Future) else (comparison, None)
    if reply is None:
        return Verdict("timed_out", "timed out")
    equal, error_class = reply
    if equal:
        return Verdict("correct")
    return Verdict("wrong", error_class or canonical(answer[:LONGEST_ANSWER]))
