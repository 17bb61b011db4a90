"""Which of a suite's settings reach which method, and the combinations of their values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from harness.api.method import Method
from harness.runner.configured_method import check_setting_keys, list_setting_keys
from harness.sweep.suite import Group
from harness.utils.errors import InputError

Axes = dict[str, list[Any]]
"""The values to try for each `key` or `method.key`. A fixed setting has one."""


def build_axes(group: Group, methods: Sequence[type[Method]]) -> Axes:
    """Merge a group's `settings` and `vary`. Every key must be a setting of at least one of the methods."""
    fixed, varied = (dict(_flatten_table(table, methods)) for table in (group.settings, group.vary))
    check_setting_keys([*fixed, *varied], methods)
    for key, values in varied.items():
        if key in fixed:
            raise InputError(f"{key} is in both `settings` and `vary`. Keep one.")
        if not (isinstance(values, list) and values):
            raise InputError(f"vary.{key} must be a list of one or more values, not {values!r}.")
    axes = {key: [value] for key, value in fixed.items()} | varied
    # TOML has no null, so it is written as in --set.
    return {key: [None if value == "null" else value for value in values] for key, values in axes.items()}


def list_combinations(cls: type[Method], layers: Iterable[Axes]) -> list[dict[str, Any]]:
    """Every combination of the values for settings that the method has. Later layers win."""
    method_axes = {key: layer[name] for layer in layers for key, name in list_setting_keys(cls) if name in layer}
    return [dict(zip(method_axes, values, strict=True)) for values in product(*method_axes.values())]


def _flatten_table(table: Mapping[str, Any], methods: Sequence[type[Method]]) -> Iterator[tuple[str, Any]]:
    """TOML reads `coop.epochs = 5` as a table within a table, just as it reads a setting whose value is a table."""
    settings = {key for cls in methods for key, _ in list_setting_keys(cls)}
    for key, value in table.items():
        if isinstance(value, dict) and key not in settings:
            yield from ((f"{key}.{setting}", item) for setting, item in value.items())
        else:
            yield key, value
