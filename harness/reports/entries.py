"""Joining the rows of several benchmarks into entries: the rows of a table, and the series of a figure."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.api import registry
from harness.api.prompts import shorten_templates
from harness.results.ranking import ResultRow, ResultTable
from harness.results.record import Record
from harness.results.rendering import format_method, format_method_and_origin, format_trial_count, format_value
from harness.results.template_counts import describe_templates

PRESET, CODE = "(preset)", "(code)"
"""The keys of two properties that are treated like settings. No setting can have these names."""
MAX_LISTED_VALUE_COUNT = 3

type _Member = tuple[ResultTable, ResultRow]


@dataclass(eq=False)
class Entry:
    """One configuration of a method, with at most one row in each table."""

    rows: dict[ResultTable, ResultRow]
    distinguishing_keys: list[str] = field(default_factory=list)
    """The settings that distinguish it from the method's other entries."""
    has_namesake: bool = False
    """Whether a method of the same name has another origin."""

    @property
    def first_row(self) -> ResultRow:
        return next(iter(self.rows.values()))

    @property
    def method(self) -> str:
        return (format_method_and_origin if self.has_namesake else format_method)(self.first_row)

    @property
    def trial_counts(self) -> list[int]:
        return sorted({row.tuning_trials for row in self.rows.values() if row.tuning_trials})

    @property
    def title(self) -> str:
        """The method, with the marks that must accompany its scores."""
        marks = ["random weights"] * self.first_row.has_random_weights
        marks += describe_templates(*(row.first_record for row in self.rows.values()))
        if counts := self.trial_counts:
            marks += [f"tuned, {f'{counts[0]:,} to ' * (len(counts) > 1)}{format_trial_count(counts[-1])}"]
        return self.method + (f" ({'; '.join(marks)})" if marks else "")

    @property
    def label(self) -> str:
        """`title`, with the settings that make it unique."""
        settings = [
            f"{get_key_name(key)}={text}" for key in self.distinguishing_keys if (text := self.format_setting(key))
        ]
        return ", ".join([self.title, *settings])

    def list_values(self, key: str) -> list[Any]:
        """The distinct values of a setting, in the order of the tables."""
        values = [get_setting(row.first_record, key) for row in self.rows.values()]
        return list({format_value(value): value for value in values}.values())

    def format_setting(self, key: str) -> str:
        # Records omit an `added_setting` while it has its default.
        is_missing = key in self.distinguishing_keys and key not in (
            PRESET,
            CODE,
            *self.first_row.first_record.settings,
        )
        values = ["default" if is_missing and value == "" else value for value in self.list_values(key)]
        return "varies" if len(values) > MAX_LISTED_VALUE_COUNT else " / ".join(map(format_value, values))


def get_key_name(key: str) -> str:
    return key.strip("()")


def get_setting(record: Record, key: str) -> Any:
    """The value for display. It is empty if `record` lacks the setting."""
    if key == PRESET:
        return record.preset
    if key == CODE:
        return f"{record.source_hash[:6]}, kit {record.kit_revision}"
    value = shorten_templates(key, record.settings.get(key, ""))
    return registry.shorten_backbone_name(value) if isinstance(value, str) and ":" in value else value


def build_entries(tables: Sequence[ResultTable]) -> list[Entry]:
    """Sorted by method and settings. Rows that differ only between tables, never within one, form one entry."""
    groups: dict[tuple[bool, str, bool], list[_Member]] = defaultdict(list)
    for table in tables:
        for row in table.rows:
            groups[row.has_random_weights, format_method_and_origin(row), bool(row.tuning_trials)].append((table, row))
    entries = [entry for key in sorted(groups) for entry in _split_group(groups[key])]
    methods = [method for method, _ in {(entry.method, entry.first_row.first_record.origin) for entry in entries}]
    return [replace(entry, has_namesake=methods.count(entry.method) > 1) for entry in entries]


def list_setting_columns(entries: Sequence[Entry]) -> list[str]:
    """The distinguishing keys, and the preset or changed settings in which methods differ on all their benchmarks."""
    members = [member for entry in entries for member in entry.rows.items()]
    untuned_members = [(table, row) for table, row in members if not row.tuning_trials]
    keys = [
        key
        for key in {key for _, row in untuned_members for key in row.first_record.changed}
        if _varies_within_table(
            [(table, row) for table, row in untuned_members if key in row.first_record.settings], key
        )
    ]
    keys += [PRESET] * _varies_within_table(members, PRESET)
    constant_keys = {key for key in keys if all(len(entry.list_values(key)) == 1 for entry in entries)}
    distinguishing_keys = {key for entry in entries for key in entry.distinguishing_keys}
    columns = constant_keys | distinguishing_keys
    # The column `backbone` alone would hide a second model.
    if "backbone" in columns and any(row.first_record.settings.get("text_backbone") for _, row in members):
        columns.add("text_backbone")
    return sorted(columns, key=lambda key: (key == CODE, key))


def _split_group(members: list[_Member]) -> list[Entry]:
    keys = [PRESET] * _varies_within_table(members, PRESET)
    members_by_preset = _group_members(members, lambda record: record.preset)
    keys += [
        key
        for key in sorted({key for _, row in members for key in row.first_record.settings})
        if any(_varies_within_table(group, key) for group in members_by_preset)
    ]

    def get_values(record: Record) -> Hashable:
        return tuple(format_value(get_setting(record, key)) for key in keys)

    def get_changes(record: Record) -> Hashable:
        return tuple(
            format_value(get_setting(record, key)) if key in (PRESET, CODE) or key in record.changed else None
            for key in keys
        )

    if any(map(_has_repeated_table, _group_members(members, get_values))):
        keys.append(CODE)
    # A preset's value may depend on the benchmark, so grouping by the changes to it can need fewer entries.
    groupings = [_group_members(members, get_key) for get_key in (get_values, get_changes)]
    groups = min(
        (grouping for grouping in groupings if not any(map(_has_repeated_table, grouping))),
        key=len,
        default=[[member] for member in members],
    )
    entries = [Entry(dict(group), keys) for group in groups]
    return sorted(entries, key=lambda entry: [_get_value_sort_key(entry.list_values(key)[0]) for key in keys])


def _group_members(members: Iterable[_Member], get_key: Callable[[Record], Hashable]) -> list[list[_Member]]:
    groups = defaultdict(list)
    for table, row in members:
        groups[get_key(row.first_record)].append((table, row))
    return list(groups.values())


def _has_repeated_table(members: list[_Member]) -> bool:
    return len(dict(members)) < len(members)


def _varies_within_table(members: Iterable[_Member], key: str) -> bool:
    first_values: dict[ResultTable, Any] = {}
    for table, row in members:
        value = row.first_record.preset if key == PRESET else row.first_record.settings.get(key)
        if first_values.setdefault(table, value) != value:
            return True
    return False


def _get_value_sort_key(value: Any) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, format_value(value))
