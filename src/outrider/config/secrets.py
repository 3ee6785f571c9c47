"""Keeping keys and passwords out of whatever is stored or shown."""

import re
from typing import Any

SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:password|passwd|secret|credentials?|authorization|api[_-]?key"
    r"|(?:access|secret|private)[_-]?key(?:_id)?|(?:hf|hub|api|auth|access|bearer)[_-]token)$",
    re.I,
)
URL_WITH_SECRET = re.compile(r"\w+://(?:[^/\s]*@\S*|\S*[?&][\w-]*(?:key|token|sig\w*)=\S*)", re.I)
HIDDEN = "*" * 10
"""The placeholder for a secret in stored settings. pydantic writes the same for a SecretStr."""


def is_secret(name: str, value: Any) -> bool:
    """Whether a setting looks like a secret, by its name or by its value."""
    if not (value and isinstance(value, str)):
        return False
    return bool(SECRET_NAME.search(name) or URL_WITH_SECRET.fullmatch(value) or value == HIDDEN)


def split_secrets(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split nested settings into those that may be stored and the secrets."""
    public: dict[str, Any] = {}
    secret: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            public[name], inner = split_secrets(value)
            if inner:
                secret[name] = inner
        elif any(is_secret(name, each) for each in (value if isinstance(value, list) else [value])):
            secret[name] = value
        else:
            public[name] = value
    return public, secret


def masked(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the settings with HIDDEN in place of each secret."""
    public, secret = split_secrets(settings)
    for name in secret:
        public[name] = masked(settings[name]) if isinstance(settings[name], dict) else HIDDEN
    return public
