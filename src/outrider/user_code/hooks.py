"""Detecting a misspelt hook in a user's subclass, which would otherwise never be called."""

from difflib import get_close_matches
from types import CodeType, FunctionType

from outrider.errors import InputError


def refuse_misspelt_hooks(subclass: type, base: type) -> None:
    """Raise InputError for a public name that is nearly a hook's, and that the class never uses."""
    hooks = [name for name in vars(base) if not name.startswith(("_", "model_"))]
    own = vars(subclass)
    codes = [value.__code__ for value in own.values() if isinstance(value, FunctionType)]
    for code in codes:  # the list grows by the nested functions
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    used = {name for code in codes for name in code.co_names}
    for name in own:
        is_new = not (name.startswith("_") or hasattr(base, name) or name in used)
        if is_new and (near := get_close_matches(name, hooks, n=1, cutoff=0.75)):
            raise InputError(
                f"{subclass.__name__}.{name} is not a hook of {base.__name__}, so it would never "
                f"be used. Did you mean {near[0]}? Begin a helper's name with an underscore."
            )
