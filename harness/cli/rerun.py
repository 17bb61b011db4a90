import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
lazy from tabulate import tabulate

from harness.cli import options
from harness.utils.errors import InputError, describe_error
from harness.utils.logging import logger
lazy from harness.data.readers.class_names import read_class_names
lazy from harness.results.markdown import escape_control_characters
lazy from harness.results.record import REPRODUCTION_TOLERANCE
lazy from harness.runner.configured_method import parse_overrides
lazy from harness.runner.rerun import Rerun, list_shared_requirements, rerun


def rerun_records(
    records: Annotated[list[Path], Argument(metavar="RECORD...", help="Runs' JSON files, or directories of them.")],
    tolerance: Annotated[
        float | None, Option(metavar="POINTS", help="Exit with 1 if a headline metric differs by more. Default: 1.")
    ] = None,
    requirements: Annotated[
        bool, Option("--requirements", help="Print the plugins to install, as a requirements file, and run nothing.")
    ] = False,
    method: Annotated[str | None, Option(metavar="FILE:CLASS", help="The method, if it is not installed.")] = None,
    data: Annotated[str | None, Option(metavar="PATH", help="The data, if the run was made with --data.")] = None,
    names: options.Names = None,
    layout: options.Layout = None,
    group: options.Group = None,
    skip_unreadable: options.SkipUnreadable = False,
    overrides: options.Overrides = None,
    device: options.Device = None,
    results: Annotated[Path | None, Option(metavar="DIR", help="Keep the new records, and checkpoints, here.")] = None,
    as_json: options.Json = False,
) -> None:
    """Repeat runs from their records, and report the differences."""
    if requirements:
        lines = list_shared_requirements(records)
        if as_json:
            options.print_json(lines)
        elif lines:
            print(*lines, sep="\n")
        return

    with redirect_stdout(sys.stderr):
        reruns = rerun(
            records,
            tolerance=REPRODUCTION_TOLERANCE if tolerance is None else tolerance,
            method=method,
            data=data,
            names=read_class_names(names) if names else None,
            layout=options.parse_layout_options(layout),
            group=group,
            skip_unreadable=skip_unreadable,
            settings=parse_overrides(overrides or [], "--set"),
            device=device,
            results=results,
        )
    is_single_file = len(records) == 1 and not records[0].is_dir()
    if not as_json:
        for outcome in reruns:
            _print_outcome(outcome, with_heading=not is_single_file)
    elif not is_single_file:
        options.print_json([_dump_status(outcome) | _dump_comparison(outcome) for outcome in reruns])
    elif reruns[0].repeated:
        options.print_json(_dump_comparison(reruns[0]))

    failures = [outcome for outcome in reruns if not outcome.is_reproduced]
    logger.info(f"{len(reruns) - len(failures)} of {len(reruns)} records reproduced within ±{reruns[0].tolerance:g}.")
    if failures:
        raise Exit(2 if all(isinstance(outcome.error, InputError) for outcome in failures) else 1)


def _dump_status(outcome: Rerun) -> dict[str, Any]:
    error = outcome.error and describe_error(outcome.error)
    return {"file": str(outcome.file), "reproduced": outcome.is_reproduced, "error": error}


def _dump_comparison(outcome: Rerun) -> dict[str, Any]:
    record = outcome.repeated and outcome.repeated.model_dump(mode="json")
    return {"difference": outcome.difference, "also_differs": outcome.also_differs, "record": record}


def _print_outcome(outcome: Rerun, with_heading: bool) -> None:
    original, repeated = outcome.original, outcome.repeated
    if with_heading:
        status = "failed" if outcome.error else "reproduced" if outcome.is_reproduced else "not reproduced"
        title = f" ({original.method} on {original.benchmark}, seed {original.seed})" if original else ""
        print(escape_control_characters(f"{outcome.file}{title}: {status}"))
    if original and repeated:
        rows = [
            (name, original.metrics[name], repeated.metrics[name], difference)
            for name, difference in outcome.difference.items()
        ]
        print(tabulate(rows, ["metric", "record", "now", "difference"], floatfmt=("", ".2f", ".2f", "+.2f")))
    for name, (old, new) in outcome.also_differs.items():
        print(escape_control_characters(f"{name} differs: {old} in the record, {new} now"))
    if with_heading:
        print()
