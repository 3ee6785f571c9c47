"""`outrider data`."""

import logging
import math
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
    """Print how the data is read and what is left out, and return the loaded data set."""
    check_new_file(config.out)
    try:
        tables = read_split(config.data, "train", config)
    except NoTrainingSplit as refusal:
        logger.warning(f"It is read as for an evaluation. {refusal}")
        tables = read_split(config.data, "test", config)
    dataset = read_problems("data", tables, config)
    builder = PromptBuilder(config)
    if config.model:
        from outrider.models.source import inspect_model

        model = inspect_model(config.model)
        builder = PromptBuilder(config, model.tokenizer)
        # Building the problem set removes the prompts that are too long from `dataset`.
        ProblemSet(dataset, builder, model.context_length)

    for mapping in dataset.mappings:
        logger.info(f"{mapping.table.name}: {len(mapping.table.rows):,} rows")
        for role, source in mapping.describe().items():
            logger.info(f"  {role:<11}{source}")
    for note in dataset.notes(ROWS_NAMED):
        logger.warning(note)
    dataset.require_examples()
    first = dataset.items[0]
    logger.info(f"\n{len(dataset.items):,} problems. {_lengths(dataset.items, builder)}")
    logger.info(f"\nThe first, from row {first.number}:\n{builder.render(first)}")
    if first.domain == "code":
        logger.info(f"\nIts tests: {first.checks.count} ({first.checks.kind})")
    else:
        logger.info(f"\nIts answer: {first.answer}")

    for table in read_split(config.eval_data, "test", config):
        held_out = read_problems(table.name, [table], config).items
        seen = [example.number for example in overlap(held_out, dataset.items).held_out]
        rows = f" ({row_list(seen, ROWS_NAMED)})" if seen else ""
        logger.info(
            f"\nOverlap: {len(seen):,} of the {len(held_out):,} problems of {table.name}{rows}."
        )
    if config.out:
        write_rows(config.out, map(clean_row, dataset.items))
        logger.info(f"\nWrote them to {config.out}")
    return dataset


def _lengths(items: Sequence[RawExample], builder: PromptBuilder) -> str:
    measured = items[:: math.ceil(len(items) / MOST_MEASURED)]
    texts = list(map(builder.render, measured))
    lengths = list(map(len, builder.encode(texts) if builder.tokenizer else texts))
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100]).round().astype(int)
    of = f" of {len(measured):,} evenly spaced prompts" if len(measured) < len(items) else ""
    unit = "Tokens" if builder.tokenizer else "Characters"
    advice = "" if builder.tokenizer else " Add --model for tokens and the chat template."
    return (
        f"{unit}{of}: least {least}, median {median}, 95th percentile {high}, most {most}.{advice}"
    )
