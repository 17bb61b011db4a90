"""Tables of results, as Markdown and for the terminal."""

import json
import shutil
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

lazy import rich.table

from harness.api import registry
from harness.api.settings import describe_preset
from harness.results import html, markdown
from harness.results.bundled_records import read_bundled_records
from harness.results.paired_statistics import SIGNIFICANCE_LEVEL
from harness.results.ranking import ResultRow, ResultTable, build_tables, get_custom_settings
from harness.results.record import Record
from harness.results.summary_cache import read_record_summaries
from harness.results.template_counts import describe_templates
from harness.utils.errors import InputError
from harness.utils.files import acquire_lock
from harness.utils.logging import format_duration, render_text

FILE_NAME = "leaderboard.md"
MAX_TERMINAL_WIDTH, MIN_WRAPPED_WIDTH = 120, 32
DETAIL_COLUMNS = ("Backbone", "Advantages", "Labels used", "Time", "Device")
RANKED_SCORE_COLUMN = "Shared seeds"
SUMMARY_COLUMNS = ("Rank", "Method", RANKED_SCORE_COLUMN, "Ties", "Seeds", "Preset")
WRAPPED_COLUMNS = ("Method", "Seeds", "Preset", "Advantages", "Device")
_LEGEND_TEMPLATE = (
    "Scores are the mean ± sample standard deviation over the seeds. The built-in protocols' metrics are "
    "percentages. Time is the mean for one run, "
    "without encoding any image whose features were cached. "
    "A row is ranked if it has {seeds}. ▲ marks a first row that is above every other ranked "
    f"row by a two-sided paired t-test over the seeds, at p < {SIGNIFICANCE_LEVEL}."
)
LEGEND = _LEGEND_TEMPLATE.format(seeds="the seeds that are named below its table")
FIXED_SEEDS_LEGEND = _LEGEND_TEMPLATE.format(seeds="exactly the benchmark's seeds")
VALIDATION_LEGEND = "These are validation scores, on images held out of the training part. They are not test scores."
TUNED_LEGEND = "Tuned: the settings were chosen on validation images, whose labels are beyond the label budget."
TIES_LEGEND = "Ties: test images per run whose top score is shared by several outputs. The first of those is predicted."


def render_tables(records: Iterable[Record]) -> str:
    """Render `records` for the terminal, with the shipped baselines of the same split."""
    tables = build_tables(records, read_bundled_records())
    width = min(shutil.get_terminal_size().columns, MAX_TERMINAL_WIDTH) if sys.stdout.isatty() else MAX_TERMINAL_WIDTH
    return "\n\n".join(block for table in tables for block in _render_terminal_blocks(table, width))


def render_html_tables(records: Iterable[Record]) -> str:
    """Render `records` alone, for a notebook."""
    blocks = []
    for table in build_tables(records):
        cells = [row_cells for _, row_cells in _build_cells(table)]
        blocks += [
            html.render_table(format_heading(table), cells[0], (row.values() for row in cells), _list_footnotes(table))
        ]
    return "\n".join(blocks)


def check_is_directory(directory: Path) -> None:
    if any(path.exists() and not path.is_dir() for path in (directory, *directory.parents)):
        raise InputError(f"{directory} is not a directory. Choose another with --results.")


def check_results_directory(directory: Path) -> None:
    """Raise `InputError` if writing the table in `directory` would fail or overwrite a user's file."""
    check_is_directory(directory)
    markdown.check_replaceable(directory / FILE_NAME)


def write_results_page(directory: Path) -> None:
    """Regenerate the Markdown table in `directory` from its records."""
    with acquire_lock(directory / ".partial" / "table.lock", activity=f"writing {FILE_NAME}"):
        tables = build_tables(read_record_summaries(directory), read_bundled_records())
        sections = [
            f"## {markdown.escape(format_heading(table))}\n\n{render_markdown_table(table)}" for table in tables
        ]
        markdown.write_page(directory / FILE_NAME, "\n\n".join(["# Results", LEGEND, *sections]))


def format_title(table: ResultTable) -> str:
    return f"{table.first_record.protocol}: {format_benchmark(table)}"


def format_benchmark(table: ResultTable) -> str:
    return _format_custom_name(table, get_custom_settings(table.first_record))


def _format_custom_name(table: ResultTable, settings: dict[str, Any]) -> str:
    assignments = ", ".join(f"{key}={format_value(value)}" for key, value in settings.items())
    return table.first_record.benchmark + f" with {assignments}" * bool(settings) + format_validation_suffix(table)


def format_value(value: Any) -> str:
    """A setting's value, in the syntax of `--set`."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_heading(table: ResultTable) -> str:
    return f"{table.first_record.protocol}: {format_benchmark_heading(table)}"


def format_benchmark_heading(table: ResultTable) -> str:
    settings = {key: value for key, value in get_custom_settings(table.first_record).items() if key != "shots"}
    return f"{_format_custom_name(table, settings)} ({describe_labels(table)})"


def format_validation_suffix(table: ResultTable) -> str:
    return ", validation scores" if table.first_record.definition.validation else ""


def describe_labels(table: ResultTable) -> str:
    """The number of labeled classes and of labels per class, as ranges if they vary with the class or the seed."""
    splits = [record.split for row in table.rows for record in row.records.values()]
    label_counts = [[count for count in split.per_class.get("labeled", []) if count] for split in splits]
    if not any(label_counts):
        return "no labels"
    classes = _format_count_range([len(counts) for counts in label_counts], "labeled class", "labeled classes")
    labels = _format_count_range([count for counts in label_counts for count in counts], "label", "labels")
    return f"{classes}, {labels} per class"


def _format_count_range(counts: list[int], singular: str, plural: str) -> str:
    low, high = min(counts), max(counts)
    return f"{low:,} to {high:,} {plural}" if low < high else f"{low:,} {singular if low == 1 else plural}"


def render_markdown_table(
    table: ResultTable, build_extra_cells: Callable[[ResultRow], dict[str, str]] = lambda row: {}
) -> str:
    """The table, its split and its warnings, in Markdown. `build_extra_cells` adds cells, which are not escaped."""
    escape = markdown.escape
    cells = [
        {escape(name): escape(text) for name, text in row_cells.items()} | build_extra_cells(row)
        for row, row_cells in _build_cells(table)
    ]
    return "\n\n".join([markdown.render_grid(cells), *map(escape, _list_footnotes(table))])


def _render_terminal_blocks(table: ResultTable, max_width: int) -> Iterator[str]:
    cells = [row_cells for _, row_cells in _build_cells(table)]
    widths = {name: 2 + max(len(name), *(len(row[name]) for row in cells)) for name in cells[0]}
    yield markdown.escape_control_characters(format_heading(table))
    for names in _distribute_columns(widths, max_width):
        grid = rich.table.Table(box=None, pad_edge=False)
        for name in names:
            grid.add_column(
                markdown.escape_control_characters(name), overflow="fold", no_wrap=name not in WRAPPED_COLUMNS
            )
        for row in cells:
            grid.add_row(*(markdown.escape_control_characters(row[name]) for name in names))
        # Columns that cannot wrap widen the grid, so that no value is truncated.
        fixed_width = sum(widths[name] for name in names if name not in WRAPPED_COLUMNS)
        yield render_text(grid, max(max_width, fixed_width + MIN_WRAPPED_WIDTH))
    for footnote in _list_footnotes(table):
        yield render_text(markdown.escape_control_characters(footnote), max_width)


def _distribute_columns(widths: dict[str, int], max_width: int) -> list[list[str]]:
    """The columns of each grid. Metrics after the headline get grids of their own if the first would be too wide."""

    def is_too_wide(names: Iterable[str]) -> bool:
        capped_widths = (
            min(widths[name], MIN_WRAPPED_WIDTH) if name in WRAPPED_COLUMNS else widths[name] for name in names
        )
        return sum(capped_widths) > max_width

    grids = [[name for name in widths if name not in DETAIL_COLUMNS]]
    if is_too_wide(grids[0]):
        _, *other_metrics = (name for name in grids[0] if name not in SUMMARY_COLUMNS)
        grids = [[name for name in grids[0] if name not in other_metrics]]
        for name in other_metrics:
            if len(grids) == 1 or is_too_wide([*grids[-1], name]):
                grids.append(["Method"])
            grids[-1].append(name)
    return [*grids, ["Method", *DETAIL_COLUMNS]]


def _list_footnotes(table: ResultTable) -> list[str]:
    records = [record for row in table.rows if not row.is_baseline for record in row.records.values()]
    warnings = dict.fromkeys(
        f"Warning: {record.method}: {message}" for record in records for message in record.warnings
    )
    is_validation = table.first_record.definition.validation
    counts = ", ".join(
        f"{count:,} {'validation' if is_validation and role == 'test' else role}"
        for role, count in table.first_record.split.counts.items()
    )
    fingerprints = ", ".join(f"{value} (seed {seed})" for seed, value in sorted(table.fingerprints.items()))
    pinned = "Pinned" if all(record.pinned for record in records) else "Unpinned"
    resize = ", stretched to squares" if table.first_record.definition.resize else ""
    caption = f"{counts}; {table.first_record.pixels} pixels{resize}. {pinned} fingerprints: {fingerprints}."
    legends = {
        VALIDATION_LEGEND: is_validation,
        _describe_ranking(table): not table.has_fixed_seeds,
        TUNED_LEGEND: any(row.tuning_trials for row in table.rows),
        TIES_LEGEND: table.has_ties,
    }
    return [caption, *(legend for legend, is_shown in legends.items() if is_shown), *warnings]


def _describe_ranking(table: ResultTable) -> str:
    rows = [row for row in table.rows if not row.has_random_weights]
    if not table.ranks:
        return "No row is ranked: " + ("no two rows share a seed." if rows else "all have random weights.")
    sentences = [f"Ranks use {format_seeds(table.ranking_seeds)}."]
    if _has_unused_seeds(table):
        sentences += [
            f"Some rows have more seeds, so the column {RANKED_SCORE_COLUMN} gives the scores that are ranked."
        ]
    if len(table.ranks) < len(rows):
        sentences += ["A row that lacks one of those seeds is not ranked."]
    return " ".join(sentences)


def _has_unused_seeds(table: ResultTable) -> bool:
    return any(len(row.records) > len(table.ranking_seeds) for row in table.ranks)


def format_seeds(seeds: Collection[int]) -> str:
    return f"seed{'s' * (len(seeds) != 1)} {', '.join(map(str, sorted(seeds)))}"


def format_trial_count(count: int) -> str:
    return f"{count:,} trial{'s' * (count != 1)}"


def _format_metric(row: ResultRow, metric: str, decimal_count: int) -> str:
    values = row.list_metric_values(metric)
    is_partial = 0 < len(values) < len(row.records)
    return format_mean_std(values, decimal_count) + f" ({len(values)} of {len(row.records)} seeds)" * is_partial


def format_metric_name(metric: str, is_lower_better: bool) -> str:
    return metric + " ↓" * is_lower_better


def choose_decimal_count(values: Iterable[float]) -> int:
    """For one column: 2, or all 4 that a record holds if the metric is on a scale of at most 1."""
    return 4 if 0 < max(map(abs, values), default=0) <= 1 else 2


def format_mean_std(values: list[float], decimal_count: int = 2) -> str:
    if len(values) < 2:
        return f"{values[0]:.{decimal_count}f}" if values else ""
    return f"{statistics.fmean(values):.{decimal_count}f} ± {statistics.stdev(values):.{decimal_count}f}"


def format_method(row: ResultRow) -> str:
    record = row.first_record
    return record.method + (f" v{record.method_version}" if record.method_version != "1" else "")


def format_method_and_origin(row: ResultRow) -> str:
    return format_method(row) + (f" from {origin}" if (origin := row.first_record.origin) else "")


def format_preset(row: ResultRow) -> str:
    changed = {
        key: registry.shorten_backbone_name(value) if isinstance(value, str) else value
        for key, value in row.first_record.changed.items()
    }
    return describe_preset(row.first_record.preset, changed)


def _format_backbones(record: Record) -> str:
    """The models that the run loaded, except auxiliary ones; without any, the `network` of a `NetworkConfig`."""
    names = [name for name in record.weights if name not in record.advantages.auxiliary_models]
    if not names and record.advantages.pretrained:
        names = list(record.weights)  # The backbone also served as the auxiliary model.
    return ", ".join(map(registry.shorten_backbone_name, names)) or str(record.settings.get("network") or "")


def _describe_advantages(record: Record) -> list[str]:
    short_names = tuple(map(registry.shorten_backbone_name, record.advantages.auxiliary_models))
    advantages = record.advantages.model_copy(update={"auxiliary_models": short_names})
    return advantages.describe() + describe_templates(record)


def _build_cells(table: ResultTable) -> Iterable[tuple[ResultRow, dict[str, str]]]:
    decimal_counts = {
        name: choose_decimal_count(values)
        for name in _list_shown_metrics(table.first_record)
        if (values := [value for row in table.rows for value in row.list_metric_values(name)])
    }
    labels = Counter((format_method_and_origin(row), format_preset(row), row.is_baseline) for row in table.rows)
    leader, has_unused_seeds = table.leader, _has_unused_seeds(table)
    for row in table.rows:
        first, method = row.first_record, format_method_and_origin(row)
        if labels[method, format_preset(row), row.is_baseline] > 1:
            method += f" (code {first.source_hash[:6]}, kit {first.kit_revision})"
        if first.attempt > 1:
            method += f" (attempt {first.attempt})"
        if row.tuning_trials:
            method += f" (tuned, {format_trial_count(row.tuning_trials)})"
        ranked_score = (
            format_mean_std(table.list_scores(row), decimal_counts.get(first.headline, 2)) if row in table.ranks else ""
        )
        advantages = ["RANDOM WEIGHTS"] * row.has_random_weights + _describe_advantages(first)
        cells = {
            "Rank": str(table.ranks.get(row, "")) + " ▲" * (row is leader),
            "Method": method + " (shipped)" * row.is_baseline,
            **{
                format_metric_name(name, name in table.lower_is_better): _format_metric(row, name, decimal_count)
                for name, decimal_count in decimal_counts.items()
            },
            **({RANKED_SCORE_COLUMN: ranked_score} if has_unused_seeds else {}),
            **({"Ties": _format_tie_count(row.mean_tie_count)} if table.has_ties else {}),
            "Seeds": ", ".join(map(str, sorted(row.records))),
            "Preset": format_preset(row),
            "Backbone": _format_backbones(first),
            "Advantages": ", ".join(advantages) or "none",
            "Labels used": str(round(row.compute_mean("labels_used"))),
            "Time": format_duration(row.compute_mean("seconds")),
            "Device": ", ".join(sorted({record.device for record in row.records.values()})),
        }
        yield row, cells


def _format_tie_count(count: float | None) -> str:
    return "" if count is None else f"{count:.1f}".removesuffix(".0")


def _list_shown_metrics(record: Record) -> list[str]:
    """Without its protocol installed, a record shows every metric."""
    try:
        names = registry.find_entry("protocols", record.protocol).load().shown
    except InputError:
        names = record.metrics
    return list(dict.fromkeys([record.headline, *names]))
