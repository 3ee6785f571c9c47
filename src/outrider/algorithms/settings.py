"""A run's settings, with a table for each part of its method."""

from pathlib import Path

from pydantic import create_model

from outrider.algorithms.instances import without_instances
from outrider.algorithms.registry import PARTS, find_parts, find_recipe, table_name
from outrider.config.training import TrainConfig
from outrider.config.values import Values, merge, validate
from outrider.errors import InputError
from outrider.runs.settings import defaults_of_task, given_values


def train_config(file: str | Path | None, overrides: Values) -> TrainConfig:
    """Build and validate a run's config from a TOML file and overrides.

    The config has a field for each part of the method, whose value is the `Part` itself. The user's
    settings override the task's, which override the recipe's and then the parts' defaults.
    """
    values = given_values(file, without_instances(overrides))
    method = values.get("method", TrainConfig.model_fields["method"].default)
    named, recipe = find_parts(method), find_recipe(method)
    values["method"] = "+".join(named)
    parts = {table_name(name): part for name, part in named.items()}
    for name in PARTS:
        if table_name(name) in values.keys() - parts.keys():
            raise InputError(f"There are settings for {name}, but --method is {values['method']}.")
    tables: Values = {name: (part, ...) for name, part in parts.items()}
    schema = create_model("TrainConfig", __base__=TrainConfig, **tables)
    defaults: list[Values] = [part.defaults | {name: {}} for name, part in parts.items()]
    preferred = merge(
        *defaults, recipe.settings if recipe else {}, defaults_of_task(schema, values)
    )
    minibatches = preferred.pop("minibatches", 1)
    config = validate(schema, merge(preferred, values))
    if "minibatches" not in values:  # a default is capped, but the user's own value is refused
        capped = min(minibatches, config.prompts_per_step)
        config = config.model_copy(update={"minibatches": capped})
    for name in parts:
        getattr(config, name).prepare(config)
    return config
