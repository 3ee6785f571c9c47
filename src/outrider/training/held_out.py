"""Keeping evaluation problems out of training, and marking the results where they are not."""

from collections import Counter
from collections.abc import Sequence

from outrider import fingerprints
from outrider.config.training import TrainConfig
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset, read_problems, read_split
from outrider.data.overlap import Overlap, overlap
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
    held_out = [example for each in clean for example in each.all_items]
    _leave_out(held_out, "--eval-data", training, config)
    excluded = [
        t for t in read_split(config.exclude_data, "test", config) if not _among([t], tables)
    ]
    _leave_out(read_problems("", excluded, config).items, "--exclude-data", training, config)

    evaluated = [example for each in overlapping for example in each.dataset.items]
    trained_on, warnings = set(map(id, _overlap(evaluated, training.items, config).held_out)), []
    for each in overlapping:
        if seen := sum(id(example) in trained_on for example in each.dataset.items):
            each.caveats.append(
                f"{seen:,} of the {len(each.dataset.items):,} problems of {each.name} are also "
                f"trained on, so its results are on training problems, and not held out."
            )
            warnings.append(each.caveats[-1])
    return warnings


def _overlap(held_out: list[RawExample], trained: list[RawExample], config: TrainConfig) -> Overlap:
    """Find the problems that both sides have.

    With an environment, rows may share a prompt or have none, and hold their task in another
    column. Those are compared by all their columns. A row with nothing else leaves its task to
    `reset`, and matches no other.
    """
    if not config.has_environment:
        return overlap(held_out, trained)
    uses = Counter(example.text for example in trained)

    def is_named_by_prompt(example: RawExample) -> bool:
        return bool(example.text) and uses[example.text] < 2

    def task(example: RawExample) -> str | None:
        has_task = example.columns.keys() - {"prompt", "environment"}
        return fingerprints.of_row(example.columns) if has_task else None

    found = overlap(*(list(filter(is_named_by_prompt, side)) for side in (held_out, trained)))
    shared = set(map(task, held_out)) & set(map(task, trained)) - {None}
    for matches, side in zip(found, (held_out, trained), strict=True):
        matches += [each for each in side if not is_named_by_prompt(each) and task(each) in shared]
    return found


def _leave_out(
    held_out: list[RawExample], flag: str, training: LoadedDataset, config: TrainConfig
) -> None:
    shared = _overlap(held_out, training.items, config).trained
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
