"""Fingerprints of a study's inputs. A finished run is reused only while they stay the same."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from outrider import fingerprints
from outrider.algorithms.settings import train_config
from outrider.config.training import TrainConfig
from outrider.config.values import Values
from outrider.data.dataset import read_tables
from outrider.errors import InputError
from outrider.rewards.reward_model import ModelScorer, RewardModel, as_reward_model
from outrider.user_code.fingerprint import CodeFingerprint
from outrider.user_code.references import load_object


class StudyInputs:
    """Fingerprints the models, data and code of a study's runs, and reads each only once."""

    def __init__(self) -> None:
        self.known: dict[tuple[str, str], str | None] = {}

    def of(self, settings: Values, held_out: list[Any]) -> dict[str, str | None]:
        """Return the fingerprint of each input of a run, by name.

        An input that cannot be read gets None, since the run itself will report the error.
        """
        config = train_config(None, settings | {"out": "-"})
        found: dict[str, str | None] = {"the method": config.method}
        for name in filter(None, (config.model, config.reference)):
            found[name] = self._once("model", name, partial(_of_model, name, config))
        sources = [("train", config.data), ("test", [*config.eval_data, *held_out])]
        for split, of_split in sources:
            for source in of_split:
                work = partial(_of_source, source, split, config)
                found[f"{source!s:.200} ({split})"] = self._once(split, str(source), work)
        environments = (factory for _, factory in config.environment_factory)
        for reference in (*config.reward, *config.method.split("+"), *config.tools, *environments):
            if ":" in reference:
                found[reference] = self._once("code", reference, partial(_of_code, reference))
        for reward in config.reward:
            if model := as_reward_model(reward):
                found[reward] = self._once("reward", reward, partial(_of_scorer, model, config))
        return found

    def _once(self, kind: str, name: str, work: Callable[[], str]) -> str | None:
        if (kind, name) not in self.known:
            self.known[kind, name] = None
            with suppress(InputError):
                self.known[kind, name] = work()
        return self.known[kind, name]


def _of_model(name: str, config: TrainConfig) -> str:
    from outrider.models.source import inspect_model

    return inspect_model(name, config.revision if name == config.model else None).fingerprint()


def _of_scorer(model: RewardModel, config: TrainConfig) -> str:
    return ModelScorer(model, config).fingerprint


def _of_source(source: Any, split: str, config: TrainConfig) -> str:
    rows = (row for table in read_tables([source], split, config) for row in table.rows.values())
    return fingerprints.of_data(list(map(fingerprints.of_row, rows)))


def _of_code(reference: str) -> str:
    return CodeFingerprint(load_object(reference)).value
