"""The leaderboard's pages: an overview, and one for each protocol."""

import re
import statistics
from collections import defaultdict
from pathlib import Path

from harness.api.declarations import DEFAULT_SORT_ORDER
from harness.api.ordering import get_sort_orders
from harness.leaderboard import overview, plots
from harness.leaderboard.directory import LeaderboardDirectory
from harness.results import markdown, rendering
from harness.results.markdown import escape, render_grid
from harness.results.published import QuotedResult, read_quoted_results
from harness.results.ranking import ResultRow, ResultTable, build_tables
from harness.results.record import REPRODUCTION_TOLERANCE, read_records
from harness.utils.files import hash_json

INTRODUCTION = (
    "With few labels, should you use unlabeled data, a pre-trained model, or both? Each line sets the best ranked row "
    "of each approach side by side, on identical labels. An approach leads only if a two-sided paired t-test over the "
    "seeds puts it above each of the others, at p < 0.05."
)


def render_leaderboard(directory: LeaderboardDirectory) -> list[Path]:
    """Write every page and plot, remove obsolete ones, and return the written paths."""
    tables_by_protocol: dict[str, list[ResultTable]] = defaultdict(list)
    for table in build_tables(read_records(directory.results), has_fixed_seeds=directory.is_published):
        tables_by_protocol[table.first_record.protocol].append(table)
    quoted_results = read_quoted_results(directory.root / "published.toml")
    sort_orders = get_sort_orders("protocols")
    protocols = sorted(
        {*tables_by_protocol, *(result.protocol for result in quoted_results)},
        key=lambda name: (sort_orders.get(name, DEFAULT_SORT_ORDER), name),
    )

    files: dict[str, str] = {}
    sections = ["# Leaderboard", INTRODUCTION]
    for protocol in protocols:
        page_name, tables = f"{_slugify(protocol)}.md", sorted(tables_by_protocol[protocol], key=_get_table_sort_key)
        files[page_name] = _render_protocol_page(
            directory, protocol, tables, [result for result in quoted_results if result.protocol == protocol], files
        )
        sections += [
            f"## [{escape(protocol)}]({page_name})",
            overview.render_answer_table(tables) if tables else "Nothing measured yet.",
        ]
    all_tables = [table for protocol in protocols for table in tables_by_protocol[protocol]]
    files["README.md"] = "\n\n".join([*sections, "## Overall", overview.render_overall_ranks(all_tables)])

    for name in files:
        markdown.check_replaceable(directory.root / name)
    for name, text in files.items():
        markdown.write_page(directory.root / name, text)
    written_paths = [directory.root / name for name in files]
    for path in [*directory.root.glob("*.md"), *directory.root.glob("plots/*.svg")]:
        if path not in written_paths and path.name != rendering.FILE_NAME and markdown.is_generated_page(path):
            path.unlink()
    return written_paths


def _render_protocol_page(
    directory: LeaderboardDirectory,
    protocol: str,
    tables: list[ResultTable],
    quoted_results: list[QuotedResult],
    files: dict[str, str],
) -> str:
    has_sources = any(_render_source_links(row) for table in tables for row in table.rows)

    def build_provenance_cells(row: ResultRow) -> dict[str, str]:
        link_prefix = "" if directory.results == directory.root else "results/"
        links = (f"[{seed}]({link_prefix}{record.file_name})" for seed, record in sorted(row.records.items()))
        source_cells = {"Source": _render_source_links(row)} if has_sources else {}
        return {"Status": _get_reproduction_status(directory, row), "Records": " ".join(links), **source_cells}

    legend = rendering.FIXED_SEEDS_LEGEND if directory.is_published else rendering.LEGEND
    sections = [f"# {escape(protocol)}", f"[Overview](README.md). {legend}"]
    tables_by_data: dict[str, list[ResultTable]] = defaultdict(list)
    for table in tables:
        sections += [
            f"## {escape(rendering.format_benchmark_heading(table))}",
            rendering.render_markdown_table(table, build_extra_cells=build_provenance_cells),
        ]
        if table.ranks:
            name = f"{table.first_record.definition.data}, {table.first_record.pixels} pixels"
            tables_by_data[name + rendering.format_validation_suffix(table)].append(table)
    if len(tables) > 1:
        sections += ["## Overall", overview.render_overall_ranks(tables)]
    for name, group in tables_by_data.items():
        path = f"plots/{_slugify(f'{protocol} {name}')}.svg"
        files[path] = plots.render_plot(group)
        sections += [f"## Plot: {escape(name)}", f"![Scores against labels and against time]({path})"]
    if quoted_results:
        cells = [
            {
                "Benchmark": benchmark,
                "Method": result.method,
                "Figure": figure,
                "Source": result.source,
                "Note": result.note,
            }
            for result in quoted_results
            for benchmark, figure in result.figures.items()
        ]
        sections += [
            "## Quoted from papers",
            "Not measured here, and not on these splits. They are never ranked with the rows above.",
            render_grid([{key: escape(text) for key, text in cell.items()} for cell in cells]),
        ]
    return "\n\n".join(sections)


def _render_source_links(row: ResultRow) -> str:
    sources = (source for _, record in sorted(row.records.items()) for source in record.sources)
    labels_by_url = {
        source.page_url: f"{source.origin} {source.commit[:7] if source.commit else source.version}"
        for source in sources
        if source.origin
    }
    return ", ".join(f"[{escape(label)}]({url})" for url, label in labels_by_url.items())


def _get_reproduction_status(directory: LeaderboardDirectory, row: ResultRow) -> str:
    reruns = [rerun for record in row.records.values() if (rerun := directory.find_rerun(record))]
    if len(reruns) < len(row.records):
        return "self-reported"
    rerun_score = statistics.fmean(rerun.score for rerun in reruns)
    return (
        "reproduced" if abs(rerun_score - row.score) <= REPRODUCTION_TOLERANCE else f"not reproduced: {rerun_score:.2f}"
    )


def _slugify(text: str) -> str:
    """A safe file name that is unique to `text`."""
    if re.fullmatch(r"[a-z0-9]+(,? [a-z0-9]+)*", text) and text not in ("readme", "leaderboard"):
        return re.sub(r",? ", "-", text)
    return f"{re.sub(r'[^a-z0-9]+', '-', text.lower())[:60].strip('-')}-{hash_json(text)[:6]}"


def _get_table_sort_key(table: ResultTable) -> tuple[str, int, str]:
    return table.first_record.definition.data, table.first_record.split.counts["labeled"], table.first_record.benchmark
