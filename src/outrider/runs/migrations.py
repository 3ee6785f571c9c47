"""Migrating what earlier versions stored to the current format, without changing its meaning."""

import os
import re
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from outrider.config.fields import BUILT_IN_REWARDS
from outrider.config.values import Values
from outrider.data.prompt_columns import PROMPT_COLUMNS
from outrider.data.sources import SAVED_DATASET, data_files
from outrider.data.splits import SPLIT_COLUMNS, files_of_split
from outrider.errors import InputError
from outrider.rewards.verdicts import reward_names
from outrider.runs.paths import relocated
from outrider.storage import read_versioned_toml

OLD_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev)(?:id|idation|ing)?(?![a-z])")
OLD_RULE = "Correct means a value of 1 or more from the first reward function that applied."
NOW_BY_TOKEN = {"maxrl", "graded-maxrl", "bbg", "w-reinforce"}
"""The parts that averaged the loss per sequence in version 1, and now average it per token."""
EARLIER_BEHAVIOUR: dict[str, Values] = {
    "svs": {"more_updates": False, "wording": "invent"},
    "psra": {"transfer_failures": True},
    "rehearsal": {"luck_guard": False},
}
"""By part, settings whose default differs from what the part did before they existed. A stored run
that lacks one gets the value here."""


def read_settings(path: Path) -> Values:
    """Read a user's settings file as it is, or a run's config.toml migrated and relocated."""
    values, version = read_versioned_toml(path)
    if version is None:
        return values
    values = relocated(values, path.parent)
    for table in EARLIER_BEHAVIOUR.keys() & values.keys():
        values[table] = EARLIER_BEHAVIOUR[table] | values[table]
    if version == 1:
        # Version 1 gave chat templates the current date. A run whose prompts showed the date
        # could be resumed only on the same day, so the file's date is the one that it used.
        day = date.fromtimestamp(path.stat().st_mtime)
        values |= old_rules(values) | {"template_date": str(day)}
        if "responses" in values:  # version 1 stored --samples, and did not apply it to these
            values.pop("samples", None)
        if values.get("api_key_env", "") not in os.environ:  # it may be the key itself
            values.pop("api_key_env", None)
    return values


def old_rules(values: Values) -> Values:
    """Return the settings under which a run samples, grades and picks problems as version 1 did."""
    rewards = values.get("reward", ["auto"])
    rules: Values = {"ignore_columns": [*SPLIT_COLUMNS, *PROMPT_COLUMNS]}
    if rewards[0] not in BUILT_IN_REWARDS:
        rules |= {"verdict_from": reward_names(rewards), "verdict_threshold": 1.0}
    elif len(rewards) > 1:
        rules["verdict_from"] = rewards[:1]
    trains = "method" in values or "discovery" in values
    if "discovery" not in values:
        rules["end_at_turn"] = False
    if "method" in values:
        rules["keep_overlap"] = True
    for key in values.keys() & {"data", "eval_data"}:
        split = "train" if trains and key == "data" else "test"
        rules[key] = [each for source in values[key] for each in _old_files(source, split)]
    return rules


def upgraded_evaluation(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row of evals.jsonl in the current format, which has `caveats`."""
    if "caveats" in row:
        return row
    protocol = row["protocol"]
    if any(reward in BUILT_IN_REWARDS for reward in protocol.get("reward", [])):
        protocol = protocol | {"verifier_revision": 1}
    guessed = protocol.get("reward", ["auto"])[0] not in BUILT_IN_REWARDS
    return row | {"protocol": protocol, "caveats": [OLD_RULE] if guessed else []}


def _old_files(source: str, split: str) -> list[str]:
    """Return the files that version 1 read from a folder, or the folder if they are read today."""
    folder = Path(source).expanduser()
    if not folder.is_dir() or any((folder / name).exists() for name in SAVED_DATASET):
        return [source]
    found = {}
    for file in data_files(folder):
        word = OLD_SPLIT_WORD.search(str(file.relative_to(folder)))
        found[file] = word and word[1].replace("dev", "val")
    named = set(filter(None, found.values()))
    chosen = split
    if split not in named:
        chosen = named.pop() if len(named) == 1 else "val"
    files = [file for file, word in found.items() if word in (None, chosen)]
    with suppress(InputError):
        if files == files_of_split(folder, list(found), split):
            return [source]
    return list(map(str, files))
