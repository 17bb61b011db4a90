from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options, record_filters
lazy from harness.reports.figures import plot_results


class PlotFormat(StrEnum):
    PNG = "png"
    SVG = "svg"
    PDF = "pdf"


def write_plots(
    results: record_filters.Results = Path("results"),
    kind: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="curves, budget or recall. Repeat for several. Default: all that the records allow."
        ),
    ] = None,
    format: Annotated[PlotFormat, Option(help="The file type.")] = PlotFormat.PNG,
    output: Annotated[Path | None, Option(metavar="DIR", help="The output directory. Default: RESULTS/plots.")] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="For budget. Repeat for several. Default: the one that ranks each benchmark."),
    ] = None,
    curve: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="For curves: a logged value. Repeat for several. Default: the six most common."),
    ] = None,
    validation: record_filters.Validation = False,
    protocol: record_filters.Names = None,
    benchmark: record_filters.Names = None,
    method: record_filters.Names = None,
    preset: record_filters.Names = None,
    seed: record_filters.Integers = None,
    shots: record_filters.Integers = None,
    as_json: options.Json = False,
) -> None:
    """Plot results as PNG, SVG or PDF.

    It draws training curves, scores against labels per class, and per-class recall, and prints the files' paths.
    """
    paths = plot_results(
        results,
        output=output,
        format=format.value,
        kind=kind,
        metric=metric,
        curve=curve,
        validation=validation,
        protocol=protocol,
        benchmark=benchmark,
        method=method,
        preset=preset,
        seed=seed,
        shots=shots,
    )
    options.print_json(list(map(str, paths))) if as_json else print(*paths, sep="\n")
