"""From records to a `ScoreTable`: what `harness table` does."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from harness.reports.cells import Scores, collect_scores
from harness.reports.columns import build_columns, list_metrics
from harness.reports.entries import CODE, PRESET, Entry, build_entries, get_key_name, get_setting, list_setting_columns
from harness.reports.selection import Filters, Patterns, Results, select_records, to_list
from harness.reports.table import INCOMPARABLE_MARK, Cell, Column, QuotedRow, Row, ScoreTable
from harness.results import published
from harness.results.bundled_records import read_bundled_quoted_results
from harness.results.paired_statistics import compute_difference
from harness.results.ranking import ResultTable, get_custom_settings
from harness.results.rendering import TUNED_LEGEND, format_seeds, format_value
from harness.results.template_counts import count_templates
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import DISTRIBUTION_NAME, expand_user
from harness.utils.logging import logger
from harness.utils.patterns import match_patterns

INCOMPARABLE_NOTE = (
    f"{INCOMPARABLE_MARK} Not comparable with the rest of its column: it has other seeds (n is their count), "
    "or random weights."
)
QUOTED_NOTE = "Quoted figures were not measured here, nor on these splits."

type _MetricColumn = tuple[ResultTable, str]


def build_table(
    results: Results,
    *,
    metric: Patterns = None,
    baseline: str | None = None,
    validation: bool = False,
    quoted: bool = False,
    **filters: Unpack[Filters],
) -> ScoreTable:
    """Tabulate a results directory or records. The arguments are the options of `harness table`.

    The filters are `protocol`, `benchmark`, `method`, `preset`, `seed` and `shots`. Each takes one value or several.
    """
    if quoted and validation:
        raise InputError("Quoted figures are test scores, so --quoted cannot be combined with --validation.")
    titles = build_columns(select_records(results, validation, filters))
    entries = build_entries(list(titles))
    setting_keys = list_setting_columns(entries)
    baseline_entry = None if baseline is None else _find_baseline(entries, baseline)
    columns = _list_metric_columns(list(titles), to_list(metric))
    cells_by_column = [_build_cells(entries, table, name, baseline_entry) for table, name in columns]
    # A method may have a setting that is itself named `preset` or `code`.
    setting_names = {key: key if get_key_name(key) in setting_keys else get_key_name(key) for key in setting_keys}
    rows = [
        Row(
            method=entry.method,
            title=entry.title,
            settings={name: _get_setting_cell(entry, key) for key, name in setting_names.items()},
            cells=[cells.get(entry) for cells in cells_by_column],
            tuning_trials=max(entry.trial_counts, default=None),
            has_random_weights=entry.first_row.has_random_weights,
            is_baseline=entry is baseline_entry,
            template_count=max(count_templates(row.first_record) for row in entry.rows.values()),
        )
        for entry in entries
    ]
    quoted_rows = _build_quoted_rows(results, columns) if quoted else []

    notes = [*_describe_seeds(titles), *_describe_settings(entries, setting_keys, titles)]
    if baseline_entry:
        notes += [
            f"Δ: the mean per-seed difference from {baseline_entry.label}, with its paired 95% t interval. "
            "One seed, or equal differences, give no interval."
        ]
    if any(not cell.scores.is_comparable for cells in cells_by_column for cell in cells.values()):
        notes += [INCOMPARABLE_NOTE]
    notes += [TUNED_LEGEND] * any(row.tuning_trials for row in rows) + [QUOTED_NOTE] * bool(quoted_rows)
    notes += [f"[{number}] {row.result.describe_source()}." for number, row in enumerate(quoted_rows, 1)]
    protocols = ", ".join(dict.fromkeys(table.first_record.protocol for table in titles))
    return ScoreTable(
        caption=f"{'Validation' if validation else 'Test'} scores under {protocols}: mean ± sample standard deviation "
        "over seeds, with the best of each column in bold.",
        setting_names=list(setting_names.values()),
        columns=[Column(titles[table], name, name in table.lower_is_better) for table, name in columns],
        rows=rows,
        is_validation=validation,
        notes=notes,
        quoted_rows=quoted_rows,
    )


def _list_metric_columns(tables: Sequence[ResultTable], patterns: list[str]) -> list[_MetricColumn]:
    if not patterns:
        return [(table, table.first_record.headline) for table in tables]
    metrics_by_table = {table: list_metrics(table) for table in tables}
    names = match_patterns("metric in these records", patterns, set().union(*metrics_by_table.values()))
    return [(table, name) for table in tables for name in names if name in metrics_by_table[table]]


def _build_cells(
    entries: Sequence[Entry], table: ResultTable, metric: str, baseline: Entry | None
) -> dict[Entry, Cell]:
    all_scores = {
        entry: scores
        for entry in entries
        if table in entry.rows and (scores := collect_scores(table, entry.rows[table], metric))
    }
    means = {entry: round(scores.mean, 6) for entry, scores in all_scores.items() if scores.is_comparable}
    best_mean = (min if metric in table.lower_is_better else max)(means.values()) if len(means) > 1 else None
    baseline_scores = all_scores.get(baseline) if baseline else None

    def build_cell(entry: Entry, scores: Scores) -> Cell:
        return Cell(
            scores=scores,
            is_best=entry in means and means[entry] == best_mean,
            difference=compute_difference(scores.by_seed, baseline_scores.by_seed)
            if baseline_scores and entry is not baseline
            else None,
            is_difference_comparable=entry in means and baseline in means,
            settings=entry.rows[table].first_record.settings,
        )

    return {entry: build_cell(entry, scores) for entry, scores in all_scores.items()}


def _get_setting_cell(entry: Entry, key: str) -> Any:
    """A number stays a number, for the CSV."""
    value, *other_values = entry.list_values(key)
    return value if isinstance(value, int | float) and not other_values else entry.format_setting(key)


def _find_baseline(entries: Sequence[Entry], name: str) -> Entry:
    """`name` is an entry's label, or a method. Of a method's entries, the one closest to its preset is chosen."""
    candidates = [entry for entry in entries if name in (entry.method, entry.first_row.first_record.method)]
    candidates = candidates or [entry for entry in entries if entry.label.replace(" ", "") == name.replace(" ", "")]
    if not candidates:
        names = {text for entry in entries for text in (entry.method, entry.label)}
        raise build_unknown_name_error("baseline among the selected rows", name, names)

    def count_changes(entry: Entry) -> tuple[bool, bool, int]:
        change_count = max(len(row.first_record.changed) for row in entry.rows.values())
        return entry.first_row.has_random_weights, bool(entry.trial_counts), change_count

    min_count = min(map(count_changes, candidates))
    closest = [entry for entry in candidates if count_changes(entry) == min_count]
    if len(closest) > 1:
        labels = ", ".join(repr(entry.label) for entry in candidates)
        raise InputError(f"--baseline {name} matches {len(candidates)} rows. Pass one of: {labels}.")
    return closest[0]


def _build_quoted_rows(results: Results, columns: Sequence[_MetricColumn]) -> list[QuotedRow]:
    quoted_results = read_bundled_quoted_results()
    if isinstance(results, str | os.PathLike):
        quoted_results += published.read_quoted_results(expand_user(results) / published.FILE_NAME)

    def find_figure(result: published.QuotedResult, table: ResultTable, metric: str) -> str | None:
        record = table.first_record
        is_same_task = result.protocol == record.protocol and not get_custom_settings(record)
        return (
            result.figures.get(record.benchmark)
            if is_same_task and metric == (result.metric or record.headline)
            else None
        )

    rows = [QuotedRow(result, [find_figure(result, *column) for column in columns]) for result in quoted_results]
    if not (rows := [row for row in rows if any(row.figures)]):
        logger.warning("No quoted figure has the benchmark, split settings and metric of a column.")
    return rows


def _describe_seeds(titles: Mapping[ResultTable, str]) -> Iterator[str]:
    descriptions = {}
    for table, title in titles.items():
        text = format_seeds(table.ranking_seeds) if table.ranking_seeds else "no shared seed"
        if unused_seeds := {seed for row in table.ranks for seed in row.records} - table.ranking_seeds:
            text += f", without {format_seeds(unused_seeds)}, which only some rows have"
        descriptions[title] = text
    yield f"Compared on {_join_by_value(descriptions)}."


def _describe_settings(
    entries: Sequence[Entry], setting_keys: Sequence[str], titles: Mapping[ResultTable, str]
) -> Iterator[str]:
    """Whatever the setting columns do not show: presets, changed settings, and code that differs between columns."""
    labels_by_description = defaultdict(list)
    for entry in entries:
        shown_keys = {key for key in setting_keys if len(entry.list_values(key)) == 1}
        has_several_revisions = (
            entry.first_row.first_record.package != DISTRIBUTION_NAME and len(entry.list_values(CODE)) > 1
        )
        descriptions = {}
        for table, row in entry.rows.items():
            record = row.first_record
            changed = {key: get_setting(record, key) for key in record.changed if key not in shown_keys}
            parts = [f"preset {record.preset}"] * (PRESET not in shown_keys)
            parts += [f"{key}={format_value(value)}" for key, value in changed.items()]
            parts += [f"code {get_setting(record, CODE)}"] * has_several_revisions
            descriptions[titles[table]] = ", ".join(parts)
        if any(descriptions.values()):
            labels_by_description[
                _join_by_value({title: text or "no change" for title, text in descriptions.items()})
            ].append(entry)
    for description, group in labels_by_description.items():
        yield f"{_name_entries(group, entries)}: {description}."


def _name_entries(group: Sequence[Entry], entries: Sequence[Entry]) -> str:
    if len(group) == len(entries):
        return "All rows"
    other_titles = {entry.title for entry in entries if entry not in group}
    return "; ".join(dict.fromkeys(entry.label if entry.title in other_titles else entry.title for entry in group))


def _join_by_value(descriptions: Mapping[str, str]) -> str:
    """The distinct descriptions, each with the titles of its columns unless all are equal."""
    titles_by_text = defaultdict(list)
    for title, text in descriptions.items():
        titles_by_text[text].append(title)
    if len(titles_by_text) == 1:
        return next(iter(titles_by_text))
    return "; ".join(f"{text} ({'; '.join(titles)})" for text, titles in titles_by_text.items())
