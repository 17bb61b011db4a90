"""Scores against labels and against time, as SVG text that is deterministic."""

import io
import statistics
from collections import defaultdict
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from harness.results import rendering
from harness.results.markdown import escape_control_characters
from harness.results.ranking import ResultRow, ResultTable
from harness.results.template_counts import describe_templates

STYLE: Any = {"svg.hashsalt": "harness", "svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
MARKERS = "osD^vP*X<>"
MAX_SERIES_COUNT = 20


def render_plot(tables: list[ResultTable]) -> str:
    """For tables of one data set and pixel variant. A line joins one entry's rows if their label counts all differ."""
    series: dict[str, list[ResultRow]] = defaultdict(list)
    mean_scores: dict[ResultRow, float] = {}
    signed_scores: dict[ResultRow, float] = {}
    for table in tables:
        for row in table.ranks:
            details = ", ".join([rendering.format_preset(row), *describe_templates(row.first_record)])
            name = f"{rendering.format_method_and_origin(row)} ({details})"
            series[escape_control_characters(name)].append(row)
            mean_scores[row] = statistics.fmean(table.list_scores(row))
            signed_scores[row] = table.compute_signed_score(row)
    series_names = sorted(
        sorted(series, key=lambda name: (-max(signed_scores[row] for row in series[name]), name))[:MAX_SERIES_COUNT]
    )
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 3.4), layout="constrained")
        label_axes, time_axes = figure.subplots(1, 2, sharey=True)
        handles = []
        for index, name in enumerate(series_names):
            rows = sorted(series[name], key=lambda row: row.first_record.split.counts["labeled"])
            label_counts, scores = (
                [row.first_record.split.counts["labeled"] for row in rows],
                [mean_scores[row] for row in rows],
            )
            style: Any = {"marker": MARKERS[index % len(MARKERS)], "color": f"C{index % 9}"}
            line_style = "-" if len(set(label_counts)) == len(label_counts) else ""
            handles += label_axes.plot(label_counts, scores, linestyle=line_style, **style)
            time_axes.plot([max(row.compute_mean("seconds"), 0.01) for row in rows], scores, linestyle="", **style)
        label_axes.set(
            xlabel="Labels in the benchmark", ylabel=f"{escape_control_characters(tables[0].first_record.headline)}, %"
        )
        time_axes.set(xlabel="Seconds for one run, on the row's device")
        for axes in (label_axes, time_axes):
            axes.set_xscale("log")
            low, high = axes.dataLim.intervalx
            axes.set_xlim(low / 2, high * 2)
            axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,)))
            axes.grid(alpha=0.3)
        figure.legend(handles, [name[:50] for name in series_names], loc="outside right upper", frameon=False)
        figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
