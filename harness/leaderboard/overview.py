"""The leaderboard's first page: unlabeled data or a pre-trained model, and ranks across benchmarks."""

import statistics
from contextlib import suppress

from harness.results import rendering
from harness.results.approaches import APPROACHES, PRETRAINED_MODEL, UNLABELED_DATA
from harness.results.markdown import escape, render_grid
from harness.results.ranking import ResultRow, ResultTable, find_benchmark
from harness.results.template_counts import describe_templates
from harness.utils.errors import InputError


def get_approach(row: ResultRow) -> str:
    advantages = row.first_record.advantages
    return APPROACHES[advantages.unlabeled, advantages.pretrained or bool(advantages.auxiliary_models)]


def find_best_rows(table: ResultTable) -> dict[str, ResultRow]:
    """The best ranked row of each approach, best first."""
    best_rows: dict[str, ResultRow] = {}
    for row in table.ranks:
        best_rows.setdefault(get_approach(row), row)
    return best_rows


def format_answer(table: ResultTable) -> str:
    best_rows = find_best_rows(table)
    if not {UNLABELED_DATA, PRETRAINED_MODEL} <= set(best_rows):
        return "None yet: it takes a ranked row of each kind"
    # A run with reduced settings is not representative of its approach.
    if not all(row.first_record.paper_settings for row in best_rows.values()):
        return "None from small or changed presets"
    best_row, *other_rows = best_rows.values()
    return (
        f"**{get_approach(best_row)} leads**"
        if all(best_row.is_significantly_better(other, table.ranking_seeds) for other in other_rows)
        else "**Too close to call**"
    )


def render_answer_table(tables: list[ResultTable]) -> str:
    cells = []
    for table in tables:
        scores = dict.fromkeys(APPROACHES.values(), "not run")
        scores |= dict.fromkeys(map(get_approach, table.rows), "not ranked")
        scores |= {name: _format_best_row(table, row) for name, row in find_best_rows(table).items()}
        cells.append({"Benchmark": escape(rendering.format_benchmark(table)), "Answer": format_answer(table), **scores})
    return render_grid(cells)


def render_overall_ranks(tables: list[ResultTable]) -> str:
    """Mean rank, among the entries that have a ranked row in every table that counts."""
    tables = [table for table in tables if _counts_for_overall_rank(table)]
    scores: list[dict[tuple[str, str], float]] = [
        # With several rows under one label the lowest counts, so that extra submissions give no advantage.
        {_get_entry_key(row): round(table.compute_signed_score(row), 6) for row in table.ranks}
        for table in tables
    ]
    common_entries = set(scores[0]).intersection(*scores) if scores else set()
    if not common_entries:
        return "No method has a ranked row on every one of these benchmarks."
    ranks = {
        entry: statistics.fmean(
            1 + sum(table_scores[other_entry] > table_scores[entry] for other_entry in common_entries)
            for table_scores in scores
        )
        for entry in common_entries
    }
    ordered = sorted(ranks, key=lambda entry: (ranks[entry], entry))
    cells = [
        {"Method": escape(method), "Preset": escape(preset), "Mean rank": f"{ranks[method, preset]:.2f}"}
        for method, preset in ordered
    ]
    return f"{render_grid(cells)}\n\nOver {escape(', '.join(map(rendering.format_title, tables)))}."


def _counts_for_overall_rank(table: ResultTable) -> bool:
    """A pixel variant would count its benchmark twice, and zero-shot rows alone are only a reference."""
    if table.first_record.definition.validation:
        return False
    return "@" not in table.first_record.benchmark and any(row.first_record.labels_used for row in table.ranks)


def _get_entry_key(row: ResultRow) -> tuple[str, str]:
    """Benchmarks differ in their default preset, and a method that always uses the default is a single entry."""
    preset = rendering.format_preset(row)
    with suppress(InputError):
        if preset == find_benchmark(row.first_record).preset:
            preset = "default"
    return rendering.format_method_and_origin(row), ", ".join([preset, *describe_templates(row.first_record)])


def _format_best_row(table: ResultTable, row: ResultRow) -> str:
    scores = table.list_scores(row)
    details = [rendering.format_method_and_origin(row), rendering.format_preset(row)]
    details += describe_templates(row.first_record) + ["tuned"] * bool(row.tuning_trials)
    return escape(f"{rendering.format_mean_std(scores, rendering.choose_decimal_count(scores))} ({', '.join(details)})")
