"""The sampling settings. Each is declared here once, for every command that has it."""

from typing import TYPE_CHECKING, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, create_model

from outrider.config.fields import Count, Length, Settings, Texts, TopP


class LengthLimit(Settings):
    """Sampling"""

    max_new_tokens: Length = 2048
    """The length limit of a response, in tokens."""


class SamplingParams(LengthLimit):
    """Sampling"""

    samples: Count = 32
    """Samples per problem, and so the largest k of pass@k."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature; 0 is greedy."""
    top_p: TopP = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: NonNegativeInt = 0
    """Sample from so many of the likeliest tokens; 0 for all."""
    stop: Texts = []
    """Strings that end a response, and are left out of it."""
    limit: PositiveInt | None = None
    """Evaluate only the first so many problems of each set."""


def _variant(name: str, heading: str, prefix: str, optional: set[str], unset: str) -> Any:
    """A class with the fields of `SamplingParams`, of which the `optional` may be None."""
    fields: dict[str, Any] = {}
    for key, field in SamplingParams.model_fields.items():
        kind, default, text = field.rebuild_annotation(), field.default, field.description
        if key in optional:
            kind, default, text = kind | None, None, f"{text} {unset}"
        fields[prefix + key] = kind, Field(default, description=text)
    return create_model(name, __base__=Settings, __doc__=heading, **fields)


if TYPE_CHECKING:
    SetOverrides = Settings
    EvalSampling = Settings
else:
    SetOverrides = _variant("SetOverrides", "One set", "", set(SamplingParams.model_fields), "")
    EvalSampling = _variant(
        "EvalSampling",
        "Evaluation during training",
        "eval_",
        {"temperature", "max_new_tokens"},
        "By default it is training's.",
    )
