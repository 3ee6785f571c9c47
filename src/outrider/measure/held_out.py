"""Keeping evaluation problems out of training, and marking the results where they are not."""

from collections.abc import Sequence

from outrider import fingerprints
from outrider.config import TrainConfig
from outrider.errors import InputError
from outrider.measure.eval_sets import EvalSet
from outrider.problems.layout import Item
from outrider.problems.overlap import overlap
from outrider.problems.reading import Reading, read_problems, read_split
from outrider.problems.sources import Table


def hold_out(training: Reading, eval_sets: Sequence[EvalSet], config: TrainConfig) -> list[str]:
    """Take the held-out problems out of `training`, and return warnings about those that stay.

    They stay with --keep-overlap, and where one source is given for both.
    """
    tables = [layout.table for layout in training.layouts]
    kept_out: dict[str, list[Item]] = {}
    for each in eval_sets:
        if not (config.keep_overlap or _among(each.sources, tables)):
            kept_out[f"in the evaluation set {each.name}"] = each.all_items
    for table in read_split(config.exclude_data, "test", config):
        if not _among([table], tables):
            items = read_problems(table.name, [table], config).items
            kept_out.setdefault("in --exclude-data", []).extend(items)

    for where, items in kept_out.items():
        shared = overlap(items, training.items).trained
        if shared and len(shared) == len(training.items):
            raise InputError(
                f"Every training problem is also {where}. Split them, or add --keep-overlap to "
                f"train on them all the same."
            )
        for item in shared:
            training.leave_out(item, f"found also {where}")
        gone = set(map(id, shared))
        training.items = [item for item in training.items if id(item) not in gone]

    warnings = []
    for each in eval_sets:
        items, is_clean = each.reading.items, f"in the evaluation set {each.name}" in kept_out
        if not is_clean and (seen := overlap(items, training.items).held_out):
            each.caveats.append(
                f"{len(seen):,} of the {len(items):,} problems of {each.name} are also trained "
                f"on, so its results are on training problems, and not held out."
            )
            warnings.append(each.caveats[-1])
    return warnings


def _among(sources: Sequence[Table], tables: Sequence[Table]) -> bool:
    def same(a: Table, b: Table) -> bool:
        if len(a.rows) != len(b.rows):
            return False
        ours, theirs = (map(fingerprints.of_row, each.rows.values()) for each in (a, b))
        return all(x == y for x, y in zip(ours, theirs, strict=True))

    return all(any(same(source, table) for table in tables) for source in sources)
