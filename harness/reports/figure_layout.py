"""A figure's title, grid of panels and legend. All lengths are in inches.

The margins are computed here, because Matplotlib's layout engines take longer than the drawing itself.
"""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from harness.reports.figure_style import FONT_SIZE, Series
from harness.results.markdown import escape_control_characters

POINTS_PER_INCH = 72
LINE_HEIGHT, LEGEND_LINE_HEIGHT, LEGEND_HANDLE_WIDTH, PADDING = 0.15, 0.175, 0.55, 0.06


@dataclass(frozen=True)
class Margins:
    """Around each panel's axes. The defaults fit an axis label and numeric tick labels."""

    left: float = 0.62
    bottom: float = 0.42
    right: float = 0.14
    top: float = 0.12


DEFAULT_MARGINS = Margins()


def measure_width(texts: Iterable[str], font_size: float = FONT_SIZE) -> float:
    """The width of the widest line of `texts`."""
    font = FontProperties(size=font_size)
    lines = (line for text in texts for line in text.splitlines())
    widths = (text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in lines)
    return max(widths, default=0) / POINTS_PER_INCH


def wrap_text(text: str, max_width: float) -> str:
    text = escape_control_characters(text)
    if (width := measure_width([text])) <= max_width:
        return text
    return textwrap.fill(text, max(1, int(0.9 * len(text) * max_width / width)))


def create_panels(
    titles: Sequence[str],
    width: float,
    axes_height: float,
    series: Sequence[Series] = (),
    margins: Margins = DEFAULT_MARGINS,
    panel_count: int = 1,
    column_count: int = 1,
) -> tuple[Figure, list[Axes]]:
    """A figure of `panel_count` axes, between `titles` and the legend of `series`."""
    title = "\n".join(wrap_text(text, width - 2 * PADDING) for text in titles)
    labels = [wrap_text(item.label, width - LEGEND_HANDLE_WIDTH) for item in series]
    legend_column_count = max(1, int(width / (measure_width(labels) + LEGEND_HANDLE_WIDTH)))
    legend_row_count = -(-len(labels) // legend_column_count)
    wrapped_line_count = sum(label.count("\n") for label in labels)
    legend_height = LEGEND_LINE_HEIGHT * legend_row_count + LINE_HEIGHT * wrapped_line_count + PADDING
    panel_width, panel_height = width / column_count, axes_height + margins.top + margins.bottom
    row_count = -(-panel_count // column_count)
    height = legend_height + row_count * panel_height + LINE_HEIGHT * (title.count("\n") + 1) + PADDING

    figure = Figure((width, height))
    figure.suptitle(title, y=1 - PADDING / height, fontsize=FONT_SIZE)
    if series:
        handles = [Line2D([], [], **item.style) for item in series]
        balanced_column_count = -(-len(labels) // legend_row_count)
        figure.legend(handles, labels, loc="lower center", ncols=balanced_column_count, frameon=False, borderaxespad=0)
    panels = []
    axes_width = panel_width - margins.left - margins.right
    for index in range(panel_count):
        row, column = divmod(index, column_count)
        left = column * panel_width + margins.left
        bottom = legend_height + (row_count - 1 - row) * panel_height + margins.bottom
        axes = figure.add_axes((left / width, bottom / height, axes_width / width, axes_height / height))
        axes.xaxis.set_label_coords(0.5, (LINE_HEIGHT - margins.bottom) / axes_height)
        axes.yaxis.set_label_coords((LINE_HEIGHT + PADDING / 2 - DEFAULT_MARGINS.left) / axes_width, 0.5)
        panels.append(axes)
    return figure, panels
