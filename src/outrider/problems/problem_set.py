"""A source, read and tokenised, with an account of every row that was left out."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outrider.config import SamplingConfig
from outrider.errors import InputError
from outrider.models.source import ModelSource
from outrider.problems import layout
from outrider.problems.prompts import PromptBuilder
from outrider.problems.sources import read_source
from outrider.types import Problem
from outrider.verifiers.notation import canonical

ROWS_NAMED = 8


@dataclass
class ProblemSet:
    name: str
    problems: list[Problem]
    left_out: dict[str, list[int]]
    """Row numbers, by reason."""

    def omissions(self) -> list[str]:
        return [
            f"{self.name}: left out {len(rows)} {'row' if len(rows) == 1 else 'rows'} {reason} "
            f"({', '.join(map(str, rows[:ROWS_NAMED]))}{', ...' * (len(rows) > ROWS_NAMED)})."
            for reason, rows in self.left_out.items()
        ]


def load_problems(
    source: Any, split: str, config: SamplingConfig, model: ModelSource, limit: int | None = None
) -> ProblemSet:
    longest = _longest_prompt(config, model)
    table = read_source(source, split)
    math = "math" in config.reward
    prompt_column = layout.find_prompt_column(table, config.prompt_column)
    answer_column = layout.find_answer_column(table, config.answer_column, required=math)
    instruction = config.instruction if math else config.instruction or ""
    builder = PromptBuilder(
        model.tokenizer, config.chat_template, config.system_prompt, config.few_shot, instruction
    )

    left_out: dict[str, list[int]] = defaultdict(list)
    copies = defaultdict(list)
    for number, row in table.rows.items():
        prompt = layout.prompt_of(row, prompt_column)
        answer = layout.answer_of(row, answer_column) if answer_column else None
        if prompt is None:
            left_out[f"with no text or chat in {prompt_column}"].append(number)
        elif math and answer is None:
            left_out[f"with no readable answer in {answer_column}"].append(number)
        else:
            # A user's reward may read any column, so there only whole rows are duplicates.
            identity = repr(prompt if config.reward == ["math"] else row)
            copies[identity].append((number, prompt, answer))

    distinct = []
    for first, *others in copies.values():
        if any(canonical(answer or "") != canonical(first[2] or "") for *_, answer in others):
            left_out["with one prompt and different answers"] += [c[0] for c in (first, *others)]
            continue
        distinct.append(first)
        for number, *_ in others:
            left_out["repeating an earlier one"].append(number)

    distinct = distinct[:limit]
    texts = [builder.render(prompt) for _, prompt, _ in distinct]
    encoded = builder.encode(texts) if texts else []
    problems = []
    for (number, prompt, answer), text, tokens in zip(distinct, texts, encoded, strict=True):
        if not len(tokens):
            left_out["of which the tokenizer makes no token"].append(number)
        elif longest is not None and len(tokens) > longest:
            reason = (
                f"over {longest} tokens, the most that --max-prompt-tokens and the context allow"
            )
            left_out[reason].append(number)
        else:
            thinking = text.rstrip().endswith("<think>")
            problems.append(Problem(prompt, answer, tokens, dict(table.rows[number]), thinking))
    loaded = ProblemSet(table.name, problems, dict(left_out))
    if not problems:
        raise InputError(" ".join(["No problem is left.", *loaded.omissions()]))
    return loaded


def fingerprint(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(problem.tokens.tobytes() + repr(problem.answer).encode())
    return digest.hexdigest()


def _longest_prompt(config: SamplingConfig, model: ModelSource) -> int | None:
    if model.context_length is None:
        return config.max_prompt_tokens
    room = model.context_length - config.max_new_tokens
    if room < 1:
        raise InputError(
            f"--max-new-tokens {config.max_new_tokens} leaves no room for a prompt: "
            f"the context of {model.name} holds {model.context_length} tokens."
        )
    return min(room, config.max_prompt_tokens or room)
