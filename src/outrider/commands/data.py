"""`outrider data`."""

import logging
from collections.abc import Sequence

import numpy as np

from outrider.config.commands import DataConfig
from outrider.data.clean_rows import clean_row
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset, read_problems, read_split, row_list
from outrider.data.overlap import overlap
from outrider.data.problem_set import ProblemSet
from outrider.data.prompts import PromptBuilder
from outrider.data.splits import NoTrainingSplit
from outrider.storage import check_new_file, write_rows

logger = logging.getLogger(__name__)

MOST_MEASURED = 5000
ROWS_NAMED = 50


def show_data(config: DataConfig) -> LoadedDataset:
    check_new_file(config.out)
    try:
        tables = read_split(config.data, "train", config)
    except NoTrainingSplit as refusal:
        logger.warning(f"It is read as for an evaluation. {refusal}")
        tables = read_split(config.data, "test", config)
    reading = read_problems("data", tables, config)
    builder = PromptBuilder(config)
    if config.model:
        from outrider.models.source import inspect_model

        model = inspect_model(config.model)
        builder = PromptBuilder(config, model.tokenizer)
        ProblemSet(reading, builder, model.context_length)  # which leaves out what is too long

    for layout in reading.layouts:
        logger.info(f"{layout.table.name}: {len(layout.table.rows):,} rows")
        for role, source in layout.describe().items():
            logger.info(f"  {role:<11}{source}")
    for note in reading.notes(ROWS_NAMED):
        logger.warning(note)
    reading.require_items()
    first = reading.items[0]
    logger.info(f"\n{len(reading.items):,} problems. {_lengths(reading.items, builder)}")
    logger.info(f"\nThe first, from row {first.number}:\n{builder.render(first)}")
    expected = (
        f"{first.checks.count} ({first.checks.kind})" if first.domain == "code" else first.answer
    )
    logger.info(f"\nIts {'tests' if first.domain == 'code' else 'answer'}: {expected}")

    for table in read_split(config.eval_data, "test", config):
        held_out = read_problems(table.name, [table], config).items
        seen = [item.number for item in overlap(held_out, reading.items).held_out]
        rows = f" ({row_list(seen, ROWS_NAMED)})" if seen else ""
        logger.info(
            f"\nOverlap: {len(seen):,} of the {len(held_out):,} problems of {table.name}{rows}."
        )
    if config.out:
        write_rows(config.out, map(clean_row, reading.items))
        logger.info(f"\nWrote them to {config.out}")
    return reading


def _lengths(items: Sequence[RawExample], builder: PromptBuilder) -> str:
    measured = items[:: -(-len(items) // MOST_MEASURED)]
    texts = list(map(builder.render, measured))
    lengths = list(map(len, builder.encode(texts) if builder.tokenizer else texts))
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100]).round().astype(int)
    of = f" of {len(measured):,} evenly spaced prompts" if len(measured) < len(items) else ""
    unit = "Tokens" if builder.tokenizer else "Characters"
    advice = "" if builder.tokenizer else " Add --model for tokens and the chat template."
    return (
        f"{unit}{of}: least {least}, median {median}, 95th percentile {high}, most {most}.{advice}"
    )
