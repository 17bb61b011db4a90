"""The terminal report. Names are never parsed as markup, and only paths and commands exceed `LINE_WIDTH`."""

import unicodedata
from collections.abc import Iterable

from rich.table import Table

from harness.comparison.recommendation import format_list
from harness.comparison.result import Comparison, DatasetSummary
from harness.results.markdown import escape_control_characters
from harness.utils.logging import render_text

LINE_WIDTH = 100
LEGEND = (
    "Pool says whether it used the unlabeled images. Scores are on held-out images, with 95% intervals in brackets. "
    "Gap is in points, against the first row on the same images and labels. = marks the rows that the data cannot "
    "separate. Time is for one run, once the images are encoded."
)


def render_comparison(comparison: Comparison) -> str:
    answer, *reasons = comparison.recommendation
    reasons += [comparison.describe_suspect_labels() + (": see the report." if comparison.suspect_labels else ".")]
    file_lines = [f"Report: {comparison.report}"]
    if comparison.suspect_labels:
        file_lines += [f"Suspect labels: {comparison.suspect_labels_csv}"]
    if comparison.model:
        file_lines += [f"Model ({comparison.model_method}, on {comparison.model_labels:,} labels): {comparison.model}"]
        file_lines += ["To label images:", f"  {comparison.predict_command}"]
    blocks = [
        _wrap_paragraphs([answer]) + "\n" + _render_bullets(reasons),
        render_text(_build_table(comparison), LINE_WIDTH),
        _wrap_paragraphs([LEGEND, *list_table_notes(comparison)]),
        render_dataset_summary(comparison.found),
        "Notes:\n" + _render_bullets(comparison.notes),
        "\n".join(map(replace_control_characters, file_lines)),
    ]
    return "\n\n".join(blocks)


def replace_control_characters(line: str) -> str:
    """Unlike `escape_control_characters`, it preserves wide spaces and joiners, so that a path stays valid."""
    return "".join(" " if unicodedata.category(character) in ("Cc", "Cs") else character for character in line)


def list_table_notes(comparison: Comparison) -> list[str]:
    best = comparison.candidates[0]
    lines = [
        f"{result.name} is not ranked: it was stopped after {result.images:,} of the {best.images:,} images."
        for result in comparison.candidates
        if result.images < best.images
    ]
    if best.new_share is not None:
        lines += ["New is the percentage of a sample of the pool that a method assigns to new classes."]
    for reason in dict.fromkeys(comparison.left_out.values()):
        names = [name for name, other_reason in comparison.left_out.items() if other_reason == reason]
        lines += [f"Left out: {format_list(names)}: {reason}."]
    lines += [f"Failed: {name}: {reason}" for name, reason in comparison.failed.items()]
    lines += [f"Warning: {result.name}: {message}" for result in comparison.candidates for message in result.warnings]
    return lines


def describe_dataset(summary: DatasetSummary) -> list[str]:
    counts = summary.labeled.values()
    count_range = f"{min(counts):,}" + (f" to {max(counts):,}" if max(counts) > min(counts) else "")
    test_description = f"{sum(summary.test.values()):,} test images" if summary.test else "no test set"
    smallest, most_common, largest = ("{} x {}".format(*size) for size in summary.sizes.values())
    return [
        f"{summary.title}: {len(counts):,} classes, {sum(counts):,} labeled images ({count_range} a class), "
        f"{summary.unlabeled:,} unlabeled, {test_description}.",
        f"Sizes: all {most_common} px."
        if smallest == largest
        else f"Sizes: {smallest} to {largest} px, most often {most_common}.",
        f"Left out: {summary.duplicates:,} duplicates, {summary.conflicts:,} images with conflicting labels, "
        f"{len(summary.skipped):,} skipped files.",
        *summary.grouping,
    ]


def render_dataset_summary(summary: DatasetSummary) -> str:
    overview, *details = describe_dataset(summary)
    classes = format_list([f"{name} ({count:,})" for name, count in summary.labeled.items()])
    return _wrap_paragraphs([overview, f"Classes: {classes}.", *details])


def _build_table(comparison: Comparison) -> Table:
    table = Table(box=None, pad_edge=False)
    header, rows = comparison.format_cells()
    for title in header:
        table.add_column(title, overflow="fold", no_wrap=title not in ("Method", "Backbone", "New"))
    for cells in rows:
        table.add_row(*map(escape_control_characters, cells))
    return table


def _wrap_paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n".join(render_text(escape_control_characters(paragraph), LINE_WIDTH) for paragraph in paragraphs)


def _render_bullets(items: Iterable[str]) -> str:
    return "\n".join(
        "- " + render_text(escape_control_characters(item), LINE_WIDTH - 2).replace("\n", "\n  ") for item in items
    )
