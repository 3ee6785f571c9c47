"""Reading each row's reference answer from a table's answer columns."""

from itertools import islice
from typing import Any

from outrider.data import accounting, list_answers, references
from outrider.data.columns import cell, is_blank
from outrider.data.files import Row
from outrider.data.messages import final_reply, prompt_of
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.rewards.ordered_lists import OrderedList

ROWS_TO_DETECT_DOMAIN = 500


class RowAnswers:
    """A table's reference answers. They are in `column`, or in `spare` where that is blank.

    With `in_chat`, the column holds conversations, whose last replies are the answers.
    """

    def __init__(self, table: Table, column: str | None, spare: str | None, in_chat: bool) -> None:
        self.table, self.column, self.spare, self.in_chat = table, column, spare, in_chat
        self.first_cells = list(map(self.cell, islice(table.rows.values(), ROWS_TO_DETECT_DOMAIN)))
        self.symbols = references.mostly_symbols(self.first_cells)

    def cell(self, row: Row) -> Any:
        """Return the cell that holds the row's answer."""
        value = cell(row, self.column or "")
        return cell(row, self.spare) if self.spare and is_blank(value) else value

    def of(self, row: Row) -> str | None:
        """Return the row's reference as text, or None if it has none or a list of several."""
        if not self.column:
            return None
        if self.symbols and isinstance(value := self.cell(row), str):
            return value.strip() or None  # here `-` and `?` are answers, and no placeholders
        return references.reference_of(self._solution(row))

    def checked(
        self,
        number: int,
        row: Row,
        question: str,
        answer: str | None,
        domain: str,
        form: str | None,
    ) -> tuple[str, str, Any] | str:
        """Return the answer, domain and checks of a row without options, or why it is left out.

        `answer` is what `of` gave for the row, and `form` is the user's --answer-form.
        """
        value, checks = self.cell(row), None
        if answer is None and (members := list_answers.members_of(value)):
            form = list_answers.form_of(value, row, question, form) if members[1:] else "any"
            if form is None:
                raise InputError(
                    f"{self.table.name}, row {number}: the answer is a list. Is any one of its "
                    f"members right, or are all needed, perhaps in their order? Say which with "
                    f"--answer-form any, all or ordered."
                )
            if form != "any" and isinstance(value, list) and len(members) < len(value):
                return f"with a list in {self.column} of which a member cannot be read"
            checks = tuple(dict.fromkeys(members)) if form == "any" else None
            answer = checks[0] if checks else ", ".join(members)
            if form == "ordered" and domain == "math":
                answer = f"[{answer}]"
                checks = OrderedList([answer])
        elif answer is None:
            return f"with no readable answer in {self.column}"
        elif domain == "math" and (results := references.boxed_results(self._solution(row)))[1:]:
            # The math verifier takes a list with semicolons only in its order.
            is_set = form != "ordered" and list_answers.asks_for_a_set(question)
            answer = answer if is_set else "; ".join(results)
        elif answer[0] == "[" and domain == "math" and list_answers.is_typed_as_list(row):
            checks = OrderedList([answer])
        elif self.symbols:
            checks = references.spellings(answer)
        if domain == "math":
            if (answer := accounting.signed(answer, question, self.table.from_sheet)) is None:
                return accounting.AMBIGUOUS
            if reason := references.unreadable_as_math(answer, self.table.from_sheet):
                return reason
        return answer, domain, checks

    def _solution(self, row: Row) -> Any:
        return final_reply(prompt_of(self.cell(row))) if self.in_chat else self.cell(row)
