"""A metric against the number of labels per class."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from harness.reports import figure_style
from harness.reports.cells import collect_scores
from harness.reports.entries import Entry
from harness.reports.figure_layout import create_panels
from harness.results.ranking import BUDGET_SETTINGS, ResultTable
from harness.results.rendering import format_metric_name

MAX_TICK_COUNT = 10


def group_by_budget(tables: Iterable[ResultTable]) -> list[list[ResultTable]]:
    """The groups of tables that differ only in their label budget, with at least two budgets in each."""
    groups = defaultdict(list)
    for table in tables:
        record = table.first_record
        settings = {key: value for key, value in record.definition.settings.items() if key not in BUDGET_SETTINGS}
        definition = vars(record.definition) | {"settings": settings, "version": None}
        fields = [record.protocol, record.pixels, record.headline, definition, record.split.data_fingerprint]
        groups[json.dumps(fields, sort_keys=True)].append(table)
    return [group for group in groups.values() if len(set(map(count_labels_per_class, group))) > 1]


def count_labels_per_class(table: ResultTable) -> float:
    split = table.first_record.split
    return split.counts["labeled"] / split.num_known


def draw_budget(tables: Sequence[ResultTable], title: str, entries: Sequence[Entry], metric: str) -> Figure | None:
    tables = sorted(tables, key=count_labels_per_class)
    points_by_entry = {
        entry: [
            (count_labels_per_class(table), scores)
            for table in tables
            if table in entry.rows and (scores := collect_scores(table, entry.rows[table], metric))
        ]
        for entry in entries
    }
    if not (shown_entries := [entry for entry, points in points_by_entry.items() if points]):
        return None
    all_series = figure_style.select_series(entries, shown_entries, tables)
    subtitle = figure_style.describe_statistics(tables, len(all_series), len(shown_entries))
    if not all(scores.is_comparable for series in all_series for _, scores in points_by_entry[series.entry]):
        subtitle += " Hollow points have other seeds or random weights."
    figure, [axes] = create_panels([title, subtitle], 4.5, 2.4, all_series)
    axes.set_xscale("log")
    for series in all_series:
        points, color = points_by_entry[series.entry], series.style["color"]
        comparable = [(count, scores.mean, scores.std or 0) for count, scores in points if scores.is_comparable]
        counts, means, stds = np.reshape(comparable, (-1, 3)).T
        axes.plot(counts, means, **series.style)
        if len(counts) > 1:
            axes.fill_between(
                counts, means - stds, means + stds, color=color, alpha=figure_style.BAND_ALPHA, linewidth=0
            )
        else:
            axes.vlines(counts, means - stds, means + stds, color=color, linewidth=0.8)
        if others := [(count, scores.mean) for count, scores in points if not scores.is_comparable]:
            axes.plot(*zip(*others, strict=True), linestyle="", markerfacecolor="white", **series.style)
    ticks = _select_ticks(list(map(count_labels_per_class, tables)))
    axes.set_xticks(ticks, [f"{round(count, 1):,g}" for count in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    is_uniform = all(len(set(table.first_record.split.per_class["labeled"]) - {0}) == 1 for table in tables)
    axes.set_xlabel("Labels per class" if is_uniform else "Mean labels per class")
    axes.set_ylabel(figure_style.shorten_text(format_metric_name(metric, metric in tables[0].lower_is_better), 40))
    axes.grid()
    return figure


def _select_ticks(counts: list[float]) -> list[float]:
    """Those of the ascending `counts` whose labels do not overlap on a logarithmic axis."""
    ticks = [min(count for count in counts if count)]
    min_ratio = (counts[-1] / ticks[0]) ** (1 / MAX_TICK_COUNT)
    for count in counts:
        if count > ticks[-1] * min_ratio:
            ticks.append(count)
    return ticks
