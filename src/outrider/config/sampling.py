"""The sampling settings. Each is declared here once, for every command that has it."""

from typing import TYPE_CHECKING, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, create_model

from outrider.config.fields import Count, Length, Settings, Texts, TopP


class LengthLimit(Settings):
    """Sampling

    The response length limit, which commands that only build prompts need too.
    """

    max_new_tokens: Length = 2048
    """The maximum length of a response, in tokens (TRL's max_completion_length)."""


class SamplingParams(LengthLimit):
    """Sampling

    How one evaluation set is sampled.
    """

    samples: Count = 32
    """The number of samples per problem (vLLM's n), which is also the largest k of pass@k."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. 0 is greedy decoding."""
    top_p: TopP = 1.0
    """Nucleus sampling: sample from the likeliest tokens whose probabilities sum to this."""
    top_k: NonNegativeInt = 0
    """Sample from only this many of the likeliest tokens. 0 allows all tokens."""
    stop: Texts = []
    """Stop strings, which end a response and are left out of it."""
    limit: PositiveInt | None = None
    """Evaluate only this many problems from the start of each set."""


def _variant(name: str, heading: str, prefix: str, optional: set[str], unset: str) -> Any:
    """Create a settings class with the fields of `SamplingParams`, each named with `prefix`.

    The `optional` fields default to None, and the sentence `unset` is added to their help.
    """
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
        {"temperature", "max_new_tokens", "stop"},
        "The default is the training value.",
    )
