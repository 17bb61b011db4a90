from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options, record_filters
from harness.utils.errors import InputError
lazy from harness.reports.table_builder import build_table


class TableFormat(StrEnum):
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"


def print_table(
    results: record_filters.Results = Path("results"),
    format: Annotated[TableFormat | None, Option(help="Default: by the suffix of --output, else markdown.")] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write the table here, and not to standard output.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="* is a wildcard. Repeat for several. Default: the one that ranks each benchmark."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="METHOD", help="Add each row's paired difference from it, with a 95% interval.")
    ] = None,
    quoted: Annotated[bool, Option("--quoted", help="Add the figures quoted from papers, marked as such.")] = False,
    validation: record_filters.Validation = False,
    protocol: record_filters.Names = None,
    benchmark: record_filters.Names = None,
    method: record_filters.Names = None,
    preset: record_filters.Names = None,
    seed: record_filters.Integers = None,
    shots: record_filters.Integers = None,
    as_json: options.Json = False,
) -> None:
    """Tabulate results as Markdown, LaTeX or CSV.

    Rows are methods, and columns are benchmarks or label budgets. Settings that vary also become columns.
    """
    if as_json and format and not output:
        raise InputError("--json and --format both choose what is printed. Omit one, or add --output.")
    table = build_table(
        results,
        metric=metric,
        baseline=baseline,
        validation=validation,
        quoted=quoted,
        protocol=protocol,
        benchmark=benchmark,
        method=method,
        preset=preset,
        seed=seed,
        shots=shots,
    )
    path = output and table.save(output, format)
    if as_json:
        options.print_json(table.to_json())
    else:
        print(path or table.render(format or TableFormat.MARKDOWN))
