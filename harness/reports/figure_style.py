"""What all figures share: their style and their series."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np

from harness.reports.entries import Entry
from harness.results.markdown import escape_control_characters
from harness.results.ranking import ResultTable
from harness.results.rendering import format_seeds

# Petroff's ten colors stay distinct under color vision deficiency. Markers repeat the distinction in grayscale.
COLORS = matplotlib.color_sequences["petroff10"]
MARKERS = "osD^vPX<>*"
MAX_SERIES_COUNT = len(COLORS)
BAND_ALPHA = 0.18
FONT_SIZE = 8
STYLE: Any = {
    "font.size": FONT_SIZE,
    "axes.titley": 1,  # Any value skips the search for a position, which lays out every tick label again.
    "axes.formatter.limits": (-3, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "text.parse_math": False,
    "text.usetex": False,
    "text.hinting": "no_hinting",  # Text then has the same width in every format.
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "harness",
}


@dataclass(frozen=True, eq=False)
class Series:
    entry: Entry
    label: str
    style: dict[str, Any]


def select_series(
    entries: Sequence[Entry], shown_entries: Sequence[Entry], tables: Sequence[ResultTable]
) -> list[Series]:
    """The `MAX_SERIES_COUNT` best of `shown_entries`. If all `entries` fit, each has one style in every figure."""
    positions = [{row: index for index, row in enumerate(table.rows)} for table in tables]

    def sum_positions(entry: Entry) -> int:
        pairs = zip(tables, positions, strict=True)
        return sum(indices[entry.rows[table]] if table in entry.rows else len(indices) for table, indices in pairs)

    best_entries = set(sorted(shown_entries, key=sum_positions)[:MAX_SERIES_COUNT])
    styled_entries = (
        entries if len(entries) <= MAX_SERIES_COUNT else [entry for entry in entries if entry in best_entries]
    )
    return [
        Series(entry, entry.label + _describe_other_seeds(entry, tables), {"color": color, "marker": marker})
        for entry, color, marker in zip(styled_entries, COLORS, MARKERS, strict=False)
        if entry in best_entries
    ]


def _describe_other_seeds(entry: Entry, tables: Sequence[ResultTable]) -> str:
    row = entry.rows.get(tables[0]) if len(tables) == 1 else None
    return f" [{format_seeds(row.records)}]" if row and not tables[0].is_ranked(row) else ""


def describe_statistics(
    tables: Sequence[ResultTable], series_count: int, total_count: int, has_std: bool = True
) -> str:
    seed_sets = {table.ranking_seeds for table in tables}
    seeds = seed_sets.pop() if len(seed_sets) == 1 else ()
    text = f"Mean{' ± standard deviation' * has_std} over {format_seeds(seeds) if seeds else 'seeds'}."
    text = f"{format_seeds(seeds).capitalize()}." if len(seeds) == 1 else text
    return text + f" The best {series_count} of {total_count} rows." * (series_count < total_count)


def compute_mean_std(values: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis. The standard deviation of one seed is 0."""
    array = np.array(list(values), float)
    return array.mean(0), array.std(0, ddof=min(1, len(array) - 1))


def shorten_text(text: str, max_length: int) -> str:
    text = escape_control_characters(text)
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
