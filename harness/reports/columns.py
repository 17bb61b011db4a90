"""Ordering and naming the tasks, each a benchmark at one label budget, that are a table's columns."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import starmap
from typing import Any

from harness.results.ranking import ResultTable, build_tables, get_custom_settings
from harness.results.record import Record
from harness.results.rendering import format_value


def build_columns(records: Iterable[Record]) -> dict[ResultTable, str]:
    """The tables of comparable records, by increasing label count, each with a unique title."""
    tables = sorted(build_tables(records), key=_get_sort_key)
    has_several_protocols = len({table.first_record.protocol for table in tables}) > 1
    tables_by_name: dict[str, list[ResultTable]] = defaultdict(list)
    for table in tables:
        record = table.first_record
        tables_by_name[f"{record.protocol}: " * has_several_protocols + record.benchmark].append(table)

    titles = {}
    for name, group in tables_by_name.items():
        properties = [_list_properties(table.first_record) for table in group]
        keys = dict.fromkeys(key for values in properties for key in values)
        varying_keys = [key for key in keys if len({json.dumps(values.get(key)) for values in properties}) > 1]
        for table, values in zip(group, properties, strict=True):
            varying_values = {key: values[key] for key in varying_keys if values.get(key) is not None}
            details = starmap(_format_property, (get_custom_settings(table.first_record) | varying_values).items())
            titles[table] = ", ".join([name, *details])
    title_counts = Counter(titles.values())
    return {
        table: titles[table] + f", split {table.first_record.split.fingerprint[:6]}" * (title_counts[titles[table]] > 1)
        for table in tables
    }


def _list_properties(record: Record) -> dict[str, Any]:
    definition = vars(record.definition)
    return record.definition.settings | {key: definition[key] for key in definition if key != "settings"}


def _format_property(key: str, value: Any) -> str:
    if key == "shots":
        return f"{value} shot{'s' * (value != 1)}"
    return f"names {value[:6]}" if key == "names_hash" else f"{key}={format_value(value)}"


def _get_sort_key(table: ResultTable) -> tuple[str, str, str, int, str]:
    record = table.first_record
    return record.protocol, record.definition.data, record.pixels, record.split.counts["labeled"], record.benchmark


def list_metrics(table: ResultTable) -> set[str]:
    return {name for row in table.rows for record in row.records.values() for name in record.metrics}
