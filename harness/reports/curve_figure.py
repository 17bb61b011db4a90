"""Training curves: one panel for each logged value."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from harness.reports import figure_style
from harness.reports.cells import list_compared_seeds
from harness.reports.entries import Entry
from harness.reports.figure_layout import create_panels
from harness.reports.figure_style import Series
from harness.results.ranking import ResultTable
from harness.results.record import Record

MAX_DEFAULT_PANEL_COUNT, MAX_COLUMN_COUNT = 6, 3
MARKER_COUNT = 5

type _CurveKey = tuple[str, str]
"""A stage, and the name of a value that it logged."""


def draw_curves(table: ResultTable, title: str, entries: Sequence[Entry], names: Sequence[str]) -> Figure | None:
    """Without `names`, the panels are the values that the most rows logged."""
    records_by_entry = {
        entry: [row.records[seed] for seed in list_compared_seeds(table, row)]
        for entry in entries
        if (row := entry.rows.get(table))
    }
    keys_by_entry = {entry: _list_keys(records, names) for entry, records in records_by_entry.items()}
    if not (shown_entries := [entry for entry, keys in keys_by_entry.items() if keys]):
        return None
    all_series = figure_style.select_series(entries, shown_entries, [table])
    key_counts = Counter(key for series in all_series for key in keys_by_entry[series.entry])
    keys = [key for key, _ in key_counts.most_common(None if names else MAX_DEFAULT_PANEL_COUNT)]
    all_series = [series for series in all_series if set(keys) & set(keys_by_entry[series.entry])]

    column_count = 2 if len(keys) == 4 else min(len(keys), MAX_COLUMN_COUNT)
    subtitle = figure_style.describe_statistics([table], len(all_series), len(shown_entries))
    width, axes_height = (4.5, 2.2) if len(keys) == 1 else (7, 1.7)
    figure, panels = create_panels(
        [title, subtitle], width, axes_height, all_series, panel_count=len(keys), column_count=column_count
    )
    has_several_stages = len({stage for stage, _ in key_counts}) > 1
    for axes, key in zip(panels, keys, strict=True):
        axes.set_ylabel(figure_style.shorten_text(f"{key[0]}: " * has_several_stages + key[1], 32))
        panel = {series: records_by_entry[series.entry] for series in all_series if key in keys_by_entry[series.entry]}
        _draw_panel(axes, key, panel)
    return figure


def _list_keys(records: Sequence[Record], names: Sequence[str]) -> list[_CurveKey]:
    """The curves that all `records` have."""
    return [
        (stage, name)
        for stage, curves in records[0].curves.items()
        for name in curves
        if all(record.curves.get(stage, {}).get(name) for record in records) and (not names or name in names)
    ]


def _draw_panel(axes: Axes, key: _CurveKey, records_by_series: dict[Series, list[Record]]) -> None:
    stage, name = key
    has_steps = all(
        len(record.curve_steps.get(stage, {}).get(name, ())) == len(record.curves[stage][name])
        for records in records_by_series.values()
        for record in records
    )

    def get_positions(record: Record) -> np.ndarray:
        count = len(record.curves[stage][name])
        return np.array(record.curve_steps[stage][name]) if has_steps else 100 * np.arange(1, count + 1) / count

    bands = []
    for index, (series, records) in enumerate(records_by_series.items()):
        # Seeds may differ in their step count, so the curve covers the steps that all of them reached.
        seed_positions = list(map(get_positions, records))
        positions = min(seed_positions, key=lambda values: values[-1])
        mean, std = figure_style.compute_mean_std(
            np.interp(positions, values, record.curves[stage][name])
            for values, record in zip(seed_positions, records, strict=True)
        )
        stride = max(1, len(positions) // MARKER_COUNT)
        axes.plot(positions, mean, markevery=(index % stride, stride), **series.style)
        bands.append(np.c_[np.r_[positions, positions[::-1]], np.r_[mean - std, (mean + std)[::-1]]])
    # One collection is several times faster than `fill_between` for each series.
    colors = [series.style["color"] for series in records_by_series]
    axes.add_collection(PolyCollection(bands, facecolors=colors, alpha=figure_style.BAND_ALPHA, linewidths=0))
    axes.set_xlabel("Step" if has_steps else "Progress (%)")
    axes.set_xlim(left=0)
    axes.xaxis.set(
        major_locator=MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=True), major_formatter=EngFormatter(sep="")
    )
    axes.locator_params("y", nbins=5)
    axes.grid()
