"""Building one validated config from TOML files, flags and keywords, and storing it as TOML."""

from pathlib import Path

from pydantic import BaseModel

from outrider.config.engine import RunConfig
from outrider.config.episodes import EpisodeConfig
from outrider.config.secrets import HIDDEN, masked
from outrider.config.values import SOURCES, Values, flag, flatten, merge, validate
from outrider.data.tasks import task_defaults
from outrider.errors import InputError
from outrider.rewards.reward_model import reward_reference
from outrider.rewards.verdicts import verdict_names
from outrider.runs.migrations import read_settings
from outrider.runs.paths import anchored
from outrider.storage import CONFIG_FILE


def command_config[C: BaseModel](schema: type[C], file: str | Path | None, overrides: Values) -> C:
    """Build a command's config. `overrides` win over the file, and both over task defaults."""
    values = given_values(file, overrides)
    return validate(schema, merge(defaults_of_task(schema, values), values))


def plain_values(config: RunConfig) -> Values:
    """Return the config as values for TOML, without secrets or data, which may be in memory."""
    objects = {*SOURCES, "reward", "verdict_from", "tools", "environment_factory"}
    values = config.model_dump(mode="json", exclude_none=True, exclude=objects)
    if getattr(config, "responses", None) and "samples" not in config.model_fields_set:
        del values["samples"]  # given with --responses, it would leave problems out
    values["reward"] = list(map(reward_reference, config.reward))
    values["verdict_from"] = verdict_names(config, loaded=False)
    if isinstance(config, EpisodeConfig):
        values |= config.references()
    return anchored({key: value for key, value in masked(values).items() if value != {}})


def given_values(file: str | Path | None, overrides: Values) -> Values:
    """Merge the settings in `overrides`, in the file and, for a resume, in the run folder.

    A secret that was masked when the settings were stored must be given again.
    """
    values = _with_stored(file, overrides)
    for path, value in flatten(values).items():
        if isinstance(value, str) and value == HIDDEN:
            if path == "vllm.options.hf_token":  # vLLM then takes the user's login
                del values["vllm"]["options"]["hf_token"]
            else:
                raise InputError(f"{flag(path)} is a secret, and was not stored. Give it again.")
    return values


def _with_stored(file: str | Path | None, overrides: Values) -> Values:
    values = merge(read_settings(Path(file)) if file else {}, overrides)
    stored = Path(values.get("out") or "", CONFIG_FILE)
    if not (values.get("out") and stored.is_file()):
        if values.get("resume") and values.get("out") and not values.keys() & {"model", "data"}:
            raise InputError(
                f"{values['out']} holds nothing to resume. To start anew, give --model and --data."
            )
        return values
    earlier = read_settings(stored)
    if values.get("resume"):
        return merge(earlier, values)
    # An evaluation is continued without --resume, and its prompts must stay the same.
    lasting = earlier.keys() & {"template_date", "end_at_turn"} if "method" not in earlier else ()
    return merge({key: earlier[key] for key in lasting}, values)


def defaults_of_task(schema: type[BaseModel], values: Values) -> Values:
    """Return the default settings of the built-in task in `values` that `schema` has."""
    defaults = task_defaults(values.get("data"))
    return {key: value for key, value in defaults.items() if key in schema.model_fields}
