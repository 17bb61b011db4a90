"""Recall by class: points for a few classes, and a heatmap for many."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.api.protocol import Protocol
from harness.reports import figure_style
from harness.reports.cells import list_compared_seeds
from harness.reports.entries import Entry
from harness.reports.figure_layout import DEFAULT_MARGINS, Margins, create_panels, measure_width, wrap_text
from harness.reports.figure_style import Series
from harness.results.paired_statistics import compute_std
from harness.results.ranking import ResultTable
from harness.results.record import Record
from harness.results.record_checks import find_protocol, has_oversized_matrix

MAX_POINT_CLASS_COUNT, MAX_POINT_COUNT = 20, 100
MAX_NAMED_CLASS_COUNT, MAX_NAME_LENGTH = 120, 20
HEATMAP_FONT_SIZE = 6
AXIS_LABEL = "Recall (%)"


def compute_recall(record: Record) -> dict[int, float]:
    """The percentage for each class that has test images, with outputs matched to classes as for the headline."""
    split, confusion = record.split, record.confusions["test"]
    matching: Sequence[int] = range(confusion.shape[1])
    if any(split.per_class["test"][split.num_known :]):
        matrices = {name: matrix.to_dense() for name, matrix in record.confusions.items()}
        matching = (find_protocol(record) or Protocol).match_outputs(matrices, split, record.headline).tolist()
    correct_counts = {label: count for label, output, count in confusion.cells if matching[output] == label}
    return {
        label: 100 * correct_counts.get(label, 0) / count
        for label, count in enumerate(split.per_class["test"])
        if count
    }


def draw_recall(table: ResultTable, title: str, entries: Sequence[Entry]) -> Figure | None:
    if has_oversized_matrix(table.first_record):
        return None
    shown_entries = [entry for entry in entries if table in entry.rows]
    all_series = figure_style.select_series(entries, shown_entries, [table])
    recalls = [_collect_recall(table, series.entry) for series in all_series]
    classes = sorted(dict.fromkeys(key for recall in recalls for key in recall), key=lambda key: key[1])
    # [series, class, mean or standard deviation]
    statistics = np.array([[recall.get(key, (np.nan, np.nan)) for key in classes] for recall in recalls])
    names = [figure_style.shorten_text(name, MAX_NAME_LENGTH) for name, _ in classes]
    is_heatmap = len(classes) > MAX_POINT_CLASS_COUNT or len(classes) * len(all_series) > MAX_POINT_COUNT
    subtitle = figure_style.describe_statistics([table], len(all_series), len(shown_entries), not is_heatmap)
    known_count = sum(not is_novel for _, is_novel in classes)
    subtitle += " Novel classes, right of the line, are matched to outputs." * (known_count < len(classes))
    draw = _draw_heatmap if is_heatmap else _draw_points
    figure, axes = draw([title, subtitle], all_series, names, statistics)
    if known_count < len(classes):
        axes.axvline(known_count - 0.5, color="white" if is_heatmap else "black", linewidth=2 if is_heatmap else 0.8)
    return figure


def _collect_recall(table: ResultTable, entry: Entry) -> dict[tuple[str, bool], tuple[float, float]]:
    """The mean and standard deviation by class name and novelty, since seeds may order the classes differently."""
    row = entry.rows[table]
    values: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for seed in list_compared_seeds(table, row):
        split = row.records[seed].split
        for label, recall in compute_recall(row.records[seed]).items():
            values[split.classes[label], label >= split.num_known].append(recall)
    return {key: (fmean(recalls), compute_std(recalls) or 0) for key, recalls in values.items()}


def _draw_points(
    titles: list[str], all_series: list[Series], names: list[str], statistics: np.ndarray
) -> tuple[Figure, Axes]:
    width, name_width = min(7, max(4.5, 1 + 0.6 * len(names))), measure_width(names)
    class_width = (width - DEFAULT_MARGINS.left - DEFAULT_MARGINS.right) / len(names)
    margins = DEFAULT_MARGINS
    if is_rotated := name_width > 0.97 * class_width:
        extent = name_width / 2**0.5
        margins = Margins(left=max(margins.left, extent + 0.1 - class_width / 2), bottom=margins.bottom + extent)
    figure, [axes] = create_panels(titles, width, 2.1, all_series, margins)
    indices = np.arange(len(names))
    for index, series in enumerate(all_series):
        positions = indices + (index - (len(all_series) - 1) / 2) * min(0.2, 0.85 / len(all_series))
        means, stds = statistics[index].T
        axes.vlines(positions, means - stds, means + stds, color=series.style["color"], linewidth=0.9)
        axes.plot(positions, means, linestyle="", **series.style)
    axes.broken_barh([(index - 0.5, 1) for index in indices[1::2]], (-3, 106), color="0.955", linewidth=0, zorder=0)
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_rotated else {}
    axes.set_xticks(indices, names, **rotation)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(-3, 103), xlabel="Class", ylabel=AXIS_LABEL)
    axes.grid(axis="y")
    return figure, axes


def _draw_heatmap(
    titles: list[str], all_series: list[Series], names: list[str], statistics: np.ndarray
) -> tuple[Figure, Axes]:
    labels = [wrap_text(series.label, 2.2) for series in all_series]
    has_names = len(names) <= MAX_NAMED_CLASS_COUNT
    margins = Margins(
        left=measure_width(labels) + 0.2,
        bottom=0.3 + measure_width(names, HEATMAP_FONT_SIZE) if has_names else DEFAULT_MARGINS.bottom,
        right=0.75,
    )
    axes_width = max(5, 0.095 * len(names) * has_names)
    row_height = 0.08 + 0.14 * max(label.count("\n") + 1 for label in labels)
    width = margins.left + axes_width + margins.right
    figure, [axes] = create_panels(titles, width, max(0.9, row_height * len(labels)), margins=margins)
    image = axes.imshow(statistics[..., 0], "viridis", vmin=0, vmax=100, aspect="auto", interpolation="none")
    axes.set_yticks(range(len(labels)), labels)
    if has_names:
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=HEATMAP_FONT_SIZE)
    axes.set_xlabel("Class" if has_names else "Class index")
    axes.spines[:].set_visible(False)
    figure.colorbar(image, axes.inset_axes((1 + 0.08 / axes_width, 0, 0.12 / axes_width, 1)), label=AXIS_LABEL)
    return figure, axes
