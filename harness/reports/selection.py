"""Selecting the verified records that a table or a figure shows."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from harness.results.record import Record, collect_records
from harness.results.record_checks import drop_edited_records, read_verified_record
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user
from harness.utils.patterns import match_patterns

type Results = str | Path | Iterable[Record]
type Patterns = str | Iterable[str] | None
type Integers = int | Iterable[int] | None


class Filters(TypedDict, total=False):
    """A record must match one value of each filter. Names may contain wildcards."""

    protocol: Patterns
    benchmark: Patterns
    method: Patterns
    preset: Patterns
    seed: Integers
    shots: Integers


def to_list(values: Any) -> list[Any]:
    """No value, one value or several, as a list."""
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def load_verified_records(results: Results) -> list[Record]:
    """The records of a directory or an iterable. One that was edited is skipped with a warning."""
    if isinstance(results, str | os.PathLike):
        if not (directory := expand_user(results)).is_dir():
            raise InputError(f"{directory} is not a directory. Pass the results directory of `harness evaluate`.")
        return collect_records(directory, read_verified_record)
    records = [results] if isinstance(results, Record) else to_list(results)
    for record in records:
        if not isinstance(record, Record):
            raise InputError(f"results must be a directory or records, got a value of type {type(record).__name__}.")
    return list(drop_edited_records(records))


def select_records(results: Results, validation: bool, filters: Filters) -> list[Record]:
    """At least one record. All have validation scores if `validation` is set, and test scores otherwise."""
    if not (all_records := load_verified_records(results)):
        location = results if isinstance(results, str | os.PathLike) else "results"
        raise InputError(f"{location} holds no valid record. `harness evaluate --results DIR` writes records.")
    records = all_records
    for name, values in filters.items():
        if name not in Filters.__annotations__:
            raise build_unknown_name_error("filter", name, Filters.__annotations__)
        if patterns := list(map(str, to_list(values))):
            known_values = {_get_value(record, name) for record in all_records}
            selected_values = match_patterns(f"{name} in these records", patterns, known_values)
            records = [record for record in records if _get_value(record, name) in selected_values]
    if not records:
        raise InputError("No record passes all the filters together.")
    if selected_records := [record for record in records if record.definition.validation == validation]:
        return selected_records
    if validation:
        raise InputError(
            "These records have only test scores. Omit --validation, or run `harness evaluate --validate`."
        )
    raise InputError("These records have only validation scores. Pass --validation to show them.")


def _get_value(record: Record, name: str) -> str:
    return str(record.definition.settings.get("shots") or "") if name == "shots" else str(getattr(record, name))
