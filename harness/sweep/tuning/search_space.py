"""The values that `--vary` gives a setting: a list of choices, or a range."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from harness.api.method import Method
from harness.runner.arguments import list_values
from harness.runner.configured_method import check_setting_keys
from harness.utils.errors import InputError

EDGE_FRACTION = 0.05
SIGNIFICANT_DIGITS = 3
_NUMBER = r"[-+]?(?:\d[\d_]*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})(?::(.*))?")


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    @property
    def size(self) -> float:
        return len(self.values)

    def get_quantile(self, fraction: float) -> float:
        """The index of the choice at `fraction`, which lies in [0, 1)."""
        return int(fraction * len(self.values))

    def find_edge(self, value: Any) -> str | None:
        """Two choices have no interior, so neither counts as an edge."""
        try:
            numbers = {float(choice) for choice in self.values}
        except TypeError, ValueError:
            return None
        if len(numbers) < 3 or not isinstance(value, int | float):
            return None
        return {min(numbers): "lower", max(numbers): "upper"}.get(value)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_integer: bool

    @property
    def values(self) -> list[Any]:
        """The bounds, which are validated before the search."""
        return [self.low, self.high]

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.is_integer else math.inf

    def get_quantile(self, fraction: float) -> float:
        """The value at `fraction` of the range, on its scale."""
        low, high = (self.low - 0.5, self.high + 0.5) if self.is_integer else (self.low, self.high)
        value = low * (high / low) ** fraction if self.is_log else low + fraction * (high - low)
        return min(max(round(value) if self.is_integer else value, self.low), self.high)

    def round_value(self, value: float) -> float:
        """Short enough to print and type, with more digits for a narrow range."""
        if self.is_integer:
            return value
        extra_digits = int(math.log10(max(1, max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return min(max(float(f"{value:.{SIGNIFICANT_DIGITS + extra_digits}g}"), self.low), self.high)

    def find_edge(self, value: Any) -> str | None:
        if not isinstance(value, int | float):
            return None
        low, high, value = map(math.log if self.is_log else float, (self.low, self.high, value))
        fraction = (value - low) / (high - low)
        return "lower" if fraction <= EDGE_FRACTION else "upper" if fraction >= 1 - EDGE_FRACTION else None


type SearchSpace = dict[str, Choices | Range]


def remove_method_prefixes(values: Mapping[str, Any], cls: type[Method]) -> dict[str, Any]:
    """Key `values` by the names of `cls`'s settings. As in `--set`, `METHOD.KEY` overrides `KEY`."""
    check_setting_keys(values, [cls])
    keys = sorted(values, key=lambda key: "." in key)
    return {key.removeprefix(f"{cls.name}."): values[key] for key in keys}


def parse_search_space(vary: Mapping[str, Any], cls: type[Method]) -> SearchSpace:
    """Each value of `vary` is a sequence of choices, or text in the syntax of `--vary`."""
    if not vary:
        raise InputError("Give at least one setting to search, such as --vary threshold=0.8,0.9,0.95.")
    # Sorted, so that the trials do not depend on the order of the options.
    return {key: _parse_values(key, value, cls) for key, value in sorted(remove_method_prefixes(vary, cls).items())}


def _parse_values(key: str, value: Any, cls: type[Method]) -> Choices | Range:
    if isinstance(value, str) and (match := _RANGE.fullmatch(value.strip())):
        return _parse_range(key, match, cls.Config.model_fields[key].annotation)
    if isinstance(value, str):
        choices = [None if text.strip() == "null" else text.strip() for text in value.split(",")]
    else:
        choices = list_values(value.tolist() if hasattr(value, "tolist") else value)
    choices = list({json.dumps(choice, default=repr): choice for choice in choices}.values())
    if len(choices) < 2:
        raise InputError(
            f"--vary {key} needs two or more values, such as 0.8,0.9, or a range, such as 0.5..1 or 1e-3..1e-1:log; "
            f"got {value!r}. Fix one value with --set."
        )
    return Choices(choices)


def _parse_range(key: str, match: re.Match[str], annotation: Any) -> Range:
    prefix, types = f"--vary {key}={match[0]}", _list_types(annotation)
    if float not in types and int not in types:
        raise InputError(f"{prefix}: a range needs a setting of type int or float. List the values with commas.")
    try:
        low, high = float(match[1]), float(match[2])
    except ValueError:
        raise InputError(f"{prefix}: the bounds must be numbers.") from None
    if match[3] not in (None, "log"):
        raise InputError(f"{prefix}: the only scale is :log, got {match[3]!r}.")
    if not (low < high and math.isfinite(high - low)):
        raise InputError(f"{prefix}: the bounds must be finite, and the first below the second.")
    if match[3] and low <= 0:
        raise InputError(f"{prefix}: a logarithmic range must lie above 0.")
    if float in types:
        return Range(low, high, bool(match[3]), is_integer=False)
    if not (low.is_integer() and high.is_integer()):
        raise InputError(f"{prefix}: {key} is an integer, so the bounds must be too.")
    return Range(int(low), int(high), bool(match[3]), is_integer=True)


def _list_types(annotation: Any) -> list[Any]:
    """The alternatives of a union, without `Annotated`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return [item for argument in get_args(annotation) for item in _list_types(argument)]
    return [annotation]
