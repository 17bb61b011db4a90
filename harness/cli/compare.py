import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.utils.errors import HarnessError, InputError
lazy from harness import compare
lazy from harness.comparison.text_report import render_comparison
lazy from harness.comparison.time_budget import TimeBudget
lazy from harness.runner.configured_method import parse_overrides


def command(
    data: Annotated[str, Argument(metavar="DATA", help="Class directories and an optional unlabeled/, or a table.")],
    time: Annotated[str, Option(metavar="DURATION", help="The total time limit, such as 90s, 10m or 1h.")] = "10m",
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Replaces the default methods; or file.py:Class. Repeat for several."),
    ] = None,
    protocol: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="ssl (default): the pool holds your classes. ossl: others too. owssl: new ones to find. "
            "ltssl: some classes are rare.",
        ),
    ] = None,
    new_classes: Annotated[int | None, Option(metavar="N", min=1, help="owssl: how many new classes to find.")] = None,
    new_class: Annotated[
        list[str] | None, Option(metavar="NAME", help="owssl: the name of a new class. Repeat for several.")
    ] = None,
    shots: Annotated[
        int | None, Option(metavar="K", help="Keep K labels per class, and put the rest in the pool. Default: all.")
    ] = None,
    split: options.Split = None,
    preset: Annotated[str, Option(help="quick, short or paper. The last two need a GPU and a long --time.")] = "quick",
    overrides: options.Overrides = None,
    device: options.Device = None,
    results: Annotated[
        Path | None, Option(metavar="DIR", help="Where the report, the model and the runs go. Default: results.")
    ] = None,
    names: options.Names = None,
    template: options.Template = None,
    mirror: options.Mirror = None,
    layout: options.Layout = None,
    group: options.Group = None,
    skip_unreadable: options.SkipUnreadable = False,
    as_json: options.Json = False,
) -> None:
    """Find the best method for your images, and save it.

    It prints a table and a recommendation, and writes an HTML report. Finished runs are skipped, and interrupted ones
    resume.
    """
    budget = TimeBudget(time)  # Started here, so that importing torch counts against it.
    if new_classes and new_class and new_classes != len(new_class):
        raise InputError(f"--new-classes is {new_classes}, but {len(new_class)} are named. Name all of them, or none.")

    # Whatever a method prints must not mix with the results.
    with redirect_stdout(sys.stderr):
        comparison = compare(
            options.open_user_data(data, names, template, mirror, skip_unreadable, layout, group) or data,
            method or None,
            time=budget,
            protocol=protocol,
            new_classes=new_class or new_classes or 0,
            shots=shots,
            split=parse_overrides(split or [], "--split"),
            preset=preset,
            settings=parse_overrides(overrides or [], "--set"),
            device=device,
            results=results,
        )
    if as_json:
        options.print_json(comparison.model_dump(mode="json"))
    else:
        print(render_comparison(comparison))
    if comparison.failed:
        raise HarnessError(f"{', '.join(comparison.failed)} failed; the rest is above.")
