"""Selecting names by wildcard patterns."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from harness.utils.errors import build_unknown_name_error


def filter_names(pattern: str, names: Collection[str]) -> list[str]:
    """A `pattern` that is one of `names` selects only that name, even if it contains `*`, `?` or `[`."""
    return [pattern] if pattern in names else sorted(name for name in names if fnmatchcase(name, pattern))


def match_patterns(kind: str, patterns: Iterable[str], names: set[str]) -> list[str]:
    """The `names` that match, in the order of `patterns`. A pattern without a match raises `InputError`."""
    selected_names = []
    for pattern in patterns:
        if not (matches := filter_names(pattern, names)):
            raise build_unknown_name_error(kind, pattern, names - {""})
        selected_names += matches
    return list(dict.fromkeys(selected_names))
