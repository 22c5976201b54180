"""Class attributes that declare a property of a class's code, and therefore do not survive an override."""

import inspect

# These methods run before the first round or only produce output, so they cannot affect what a round computes from
# its state.
_HOST_METHODS = frozenset(
    {"actions", "for_game", "normalize_fields", "parts", "scale", "setup", "to_dict", "totals", "validate"}
)
# `SeparableRegularizer` inspects the code of this method, so its declarations hold for every implementation.
_INSPECTED_METHODS = frozenset({"compute_potential"})


def reset_inherited_declaration(cls: type, name: str) -> None:
    """Set the attribute `name` of `cls` to False if `cls` inherits it but overrides a method that it describes.

    Call it from `__init_subclass__`. A class that assigns the attribute in its own body keeps that value.
    """
    declaring_class = next(base for base in cls.__mro__ if name in vars(base))
    for method_name, method in inspect.getmembers_static(declaring_class, inspect.isfunction):
        is_described = not method_name.startswith("__") and method_name not in _HOST_METHODS | _INSPECTED_METHODS
        if is_described and inspect.getattr_static(cls, method_name) is not method:
            setattr(cls, name, False)
