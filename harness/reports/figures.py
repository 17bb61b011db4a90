"""From records to figures and their files: what `harness plot` does."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Unpack

import matplotlib
from matplotlib.figure import Figure

from harness.reports import figure_style
from harness.reports.budget_figure import draw_budget, group_by_budget
from harness.reports.columns import build_columns, list_metrics
from harness.reports.curve_figure import draw_curves
from harness.reports.entries import build_entries
from harness.reports.recall_figure import draw_recall
from harness.reports.selection import Filters, Patterns, Results, select_records, to_list
from harness.results.ranking import ResultTable
from harness.results.record import Record
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user, hash_json
from harness.utils.logging import logger
from harness.utils.output_files import open_output
from harness.utils.patterns import match_patterns

REQUIREMENTS = {
    "curves": "a method that logs values with `step.log`",
    "budget": "runs on the same data at two or more label budgets, such as --shots 2 --shots 8",
    "recall": "a confusion matrix of at most 5,000 classes",
}
"""What each kind of figure needs."""
# Without dates, the same records give the same bytes.
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 1}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
DEFAULT_DIRECTORY_NAME = "plots"
DPI = 200


def build_figures(
    results: Results,
    *,
    kind: Patterns = None,
    metric: Patterns = None,
    curve: Patterns = None,
    validation: bool = False,
    **filters: Unpack[Filters],
) -> dict[str, Figure]:
    """The Matplotlib figures of `harness plot`, by file name without its suffix. Nothing is written."""
    with matplotlib.rc_context(figure_style.STYLE):
        return dict(_iterate_figures(select_records(results, validation, filters), kind, metric, curve))


def plot_results(
    results: Results,
    *,
    output: str | Path | None = None,
    format: str = "png",
    kind: Patterns = None,
    metric: Patterns = None,
    curve: Patterns = None,
    validation: bool = False,
    **filters: Unpack[Filters],
) -> list[Path]:
    """Write figures to the directory `output`, and return their paths. The arguments are those of `harness plot`."""
    if format not in SAVE_OPTIONS:
        raise build_unknown_name_error("plot format", format, SAVE_OPTIONS)
    if output is None:
        output = Path(results if isinstance(results, str | os.PathLike) else "", DEFAULT_DIRECTORY_NAME)
    directory = expand_user(output)
    if not directory.is_dir() and (directory.exists() or directory.suffix[1:].lower() in SAVE_OPTIONS):
        raise InputError(f"--output takes a directory, but {directory} names a file. --format sets the file type.")
    records, paths = select_records(results, validation, filters), []
    with matplotlib.rc_context(figure_style.STYLE), _summarize_missing_glyphs(format):
        for stem, figure in _iterate_figures(records, kind, metric, curve):
            paths.append(directory / f"{stem}.{format}")
            with open_output(paths[-1], "plot", "--output") as file:
                figure.savefig(file, format=format, dpi=DPI, **SAVE_OPTIONS[format])
    return paths


def _iterate_figures(
    records: list[Record], kind: Patterns, metric: Patterns, curve: Patterns
) -> Iterator[tuple[str, Figure]]:
    """Each figure with a unique file name. Raises `InputError` if a requested kind, or every kind, has none."""
    requested_kinds = to_list(kind)
    for name in requested_kinds:
        if name not in REQUIREMENTS:
            raise build_unknown_name_error("kind of plot", name, REQUIREMENTS)
    stems: set[str] = set()
    for title, figure in _draw_figures(records, requested_kinds or list(REQUIREMENTS), to_list(metric), to_list(curve)):
        if figure:
            slug = _slugify(title)
            candidates = (slug + f"-{number}" * (number > 1) for number in count(1))
            stem = next(candidate for candidate in candidates if candidate not in stems)
            stems.add(stem)
            yield stem, figure
    for name in requested_kinds or list(REQUIREMENTS) * (not stems):
        if not any(stem.startswith(name) for stem in stems):
            raise InputError(f"The plot {name!r} needs {REQUIREMENTS[name]}.")


def _draw_figures(
    records: list[Record], kinds: list[str], metric_patterns: list[str], curve_patterns: list[str]
) -> Iterator[tuple[str, Figure | None]]:
    titles = build_columns(records)
    entries = build_entries(list(titles))
    metrics = match_patterns("metric in these records", metric_patterns, set().union(*map(list_metrics, titles)))
    curve_names = {name for record in records for curves in record.curves.values() for name in curves}
    curves = match_patterns("curve in these records", curve_patterns, curve_names)
    suffix = ", validation" * records[0].definition.validation

    def format_title(table: ResultTable, name: str) -> str:
        prefix = f"{table.first_record.protocol}: "
        return prefix + name.removeprefix(prefix) + suffix

    for table, name in titles.items():
        title = format_title(table, name)
        if "curves" in kinds:
            yield f"curves {title}", draw_curves(table, title, entries, curves)
        if "recall" in kinds:
            yield f"recall {title}", draw_recall(table, title, entries)
    for tables in group_by_budget(titles) if "budget" in kinds else ():
        record = tables[0].first_record
        benchmarks = {table.first_record.benchmark for table in tables}
        data_name = record.definition.data + f"@{record.pixels}" * (record.pixels != "original")
        title = format_title(tables[0], record.benchmark if len(benchmarks) == 1 else data_name)
        for metric in metrics or [record.headline]:
            yield f"budget {title} {metric}", draw_budget(tables, title, entries, metric)


def _slugify(text: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return slug if text.isascii() and len(slug) <= 100 else f"{slug[:100]}-{hash_json(text)[:6]}"


@contextmanager
def _summarize_missing_glyphs(format: str) -> Iterator[None]:
    """Matplotlib warns once for every character that its font lacks."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    messages = dict.fromkeys(str(warning.message) for warning in caught)
    glyph_messages = [message for message in messages if "missing from font" in message]
    if glyph_messages and format != "svg":
        logger.warning(
            f"The font lacks {len(glyph_messages)} characters of the names. Use --format svg, or set font.family in "
            "matplotlibrc."
        )
    for message in messages.keys() - glyph_messages:
        logger.warning(message)
