"""Type checks of the Python calls' arguments, which raise `InputError`."""

import operator
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from harness.utils.errors import InputError


def build_type_error(name: str, value: object, expected: str) -> InputError:
    return InputError(f"`{name}` must be {expected}, got {type(value).__name__}: {reprlib.repr(value)}.")


def check_integer(name: str, value: Any) -> int:
    """`value` as a Python `int`, since JSON and `random.seed` reject NumPy's integers."""
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value)
    raise build_type_error(name, value, "an integer")


def check_mapping(name: str, value: Any) -> dict[str, Any]:
    """A copy of `value`, which is empty for `None`."""
    if value is None:
        return {}
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise build_type_error(name, value, "a dict from setting names to values")
    return dict(value)


def list_values(value: Any) -> list[Any]:
    """The items of an argument that takes one value or several."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return [value]
    return list(value)


def list_integers(name: str, value: Any) -> list[int]:
    """The distinct values of an argument that takes one integer or several, in order."""
    return list(dict.fromkeys(check_integer(name, item) for item in list_values(value)))


def list_methods(method: Any) -> list[Any]:
    """The distinct names and classes of a `method` argument, in order."""
    methods = list_values(method)
    for item in methods:
        if not isinstance(item, str | type):
            raise build_type_error("method", item, "a name, 'file.py:Class' or a subclass of harness.Method")
    return list(dict.fromkeys(methods))
