"""Keeping evaluation problems out of training, and marking the results where they are not."""

from collections.abc import Sequence

from outrider import fingerprints
from outrider.config.training import TrainConfig
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset, read_problems, read_split
from outrider.data.overlap import overlap
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.evaluation.eval_sets import EvalSet


def hold_out(
    training: LoadedDataset, eval_sets: Sequence[EvalSet], config: TrainConfig
) -> list[str]:
    """Take the held-out problems out of `training`, and return warnings about those that stay.

    They stay with --keep-overlap, and where one source is given for both.
    """
    tables = [mapping.table for mapping in training.mappings]
    overlapping = [s for s in eval_sets if config.keep_overlap or _among(s.sources, tables)]
    clean = [each for each in eval_sets if all(each is not other for other in overlapping)]
    _leave_out([example for each in clean for example in each.all_items], "--eval-data", training)
    excluded = [
        t for t in read_split(config.exclude_data, "test", config) if not _among([t], tables)
    ]
    _leave_out(read_problems("", excluded, config).items, "--exclude-data", training)

    evaluated = [example for each in overlapping for example in each.dataset.items]
    trained_on, warnings = set(map(id, overlap(evaluated, training.items).held_out)), []
    for each in overlapping:
        if seen := sum(id(example) in trained_on for example in each.dataset.items):
            each.caveats.append(
                f"{seen:,} of the {len(each.dataset.items):,} problems of {each.name} are also "
                f"trained on, so its results are on training problems, and not held out."
            )
            warnings.append(each.caveats[-1])
    return warnings


def _leave_out(held_out: list[RawExample], flag: str, training: LoadedDataset) -> None:
    shared = overlap(held_out, training.items).trained
    if shared and len(shared) == len(training.items):
        raise InputError(
            f"Every training problem is also in {flag}. Split them, or add --keep-overlap to "
            f"train on problems that are evaluated."
        )
    for example in shared:
        training.leave_out(example, f"found also in {flag}")
    gone = set(map(id, shared))
    training.items = [example for example in training.items if id(example) not in gone]


def _among(sources: Sequence[Table], tables: Sequence[Table]) -> bool:
    """Whether every source has the same rows as one of the tables."""

    def same(a: Table, b: Table) -> bool:
        if len(a.rows) != len(b.rows):
            return False
        ours, theirs = (map(fingerprints.of_row, each.rows.values()) for each in (a, b))
        return all(x == y for x, y in zip(ours, theirs, strict=True))

    return all(any(same(source, table) for table in tables) for source in sources)
