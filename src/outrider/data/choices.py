"""A multiple-choice problem's options, and which of them the answer means."""

import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from outrider.data import option_lists
from outrider.data.columns import structured
from outrider.errors import InputError

Options = tuple[str, ...]


def options_of(value: Any) -> Options:
    """Return the texts of the options in a cell, without labels such as `A)`.

    The cell holds a list, a dict by letter, ARC's dict with a `text` list, or one labelled string.
    The result is empty unless there are 2 to 26 options.
    """
    value = structured(value)
    if isinstance(value, str):
        return option_lists.in_string(value)[1]
    if isinstance(value, Mapping):
        value = value["text"] if "text" in value else list(value.values())
    if not isinstance(value, list | tuple) or len(value) > len(ascii_uppercase):
        return ()
    texts = [
        str(
            option.get("text", option.get("value")) if isinstance(option, Mapping) else option
        ).strip()
        for option in value
    ]
    while texts and texts[-1] in ("", "None") and value[len(texts) - 1] != "None":
        texts.pop()  # a table pads its shorter rows
    while texts and all(labels := list(map(_label, texts, ascii_uppercase))):
        texts = [text[len(label) :].strip() for text, label in zip(texts, labels, strict=True)]
    if are_numbered(texts):
        texts = [text.split(maxsplit=1)[1] for text in texts]
    return tuple(texts) if len(texts) > 1 else ()


def are_numbered(texts: Sequence[str]) -> bool:
    """Return whether the texts begin with the labels `1.`, `2.` and so on."""
    return all(re.match(rf"\(?{n}[).:] +\S", text) for n, text in enumerate(texts, 1))


def with_options(question: str, options: Options) -> str:
    """Append the lettered options to the question, unless it already lists them."""
    lettered = list(zip(ascii_uppercase, options, strict=False))
    lines = "\n".join(f"{letter}. {text}" for letter, text in lettered)
    listed = all(
        text in question and re.search(rf"\b{letter}[).:]+\s*{re.escape(text)}", question)
        for letter, text in lettered
    )
    return question if listed else f"{question}\n{lines}"


def _label(text: str, letter: str) -> str:
    found = re.match(rf"\(?{letter} ?[).:](?!\w\.)", text, re.I)
    return found[0] if found else ""


def _by_letter(answer: str, options: Options) -> int | None:
    for index, (letter, text) in enumerate(zip(ascii_uppercase, options, strict=False)):
        if answer.endswith(text) and _label(answer, letter) == answer[: -len(text)].strip() != "":
            return index  # such as `B) 6`
    letter = answer.strip("(). ").upper()
    return ascii_uppercase.find(letter) if len(letter) == 1 else None


FORMS: dict[str, Callable[[str, Options], int | None]] = {
    "letter": _by_letter,
    "text": lambda answer, options: options.index(answer) if answer in options else None,
    "index-from-0": lambda answer, _: int(answer) if answer.isdecimal() else None,
    "index-from-1": lambda answer, _: int(answer) - 1 if answer.isdecimal() else None,
}


def letter_of(answer: str, options: Options, form: str, labels: Options = ()) -> str | None:
    """Return the letter of the option that `answer` means in the given form, or None.

    The form `label` looks the answer up in the row's own `labels`, which default to letters.
    """
    if form == "label" and labels:
        label, known = answer.strip("(). ").upper(), [each.upper() for each in labels]
        index = known.index(label) if label in known else None
    else:
        index = FORMS["letter" if form == "label" else form](answer, options)
    return ascii_uppercase[index] if index is not None and 0 <= index < len(options) else None


def answer_form(name: str, rows: Sequence[tuple[str, Options, Options]]) -> str:
    """Detect whether the answers are the rows' own labels, letters, option texts or indices.

    Each row is an answer, its options and their labels. The form that fits the most rows wins, and
    labels win a tie. Any other tie between forms that disagree is an InputError.
    """
    letters_by_form = {
        form: [letter_of(answer, options, form, labels) for answer, options, labels in rows]
        for form in (*FORMS, "label")
    }
    fits = {form: len(letters) - letters.count(None) for form, letters in letters_by_form.items()}
    labels_differ = letters_by_form["label"] != letters_by_form["letter"]
    if (labelled := fits.pop("label")) >= max(fits.values()) and labelled and labels_differ:
        return "label"
    best, *rivals = (form for form in FORMS if fits[form] == max(fits.values()))
    if rivals := [form for form in rivals if letters_by_form[form] != letters_by_form[best]]:
        raise InputError(
            f"{name}: the answers could be read as {' or as '.join([best, *rivals])} of the "
            f"options. Choose one with --answer-form."
        )
    return best
