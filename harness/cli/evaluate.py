import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options
lazy from harness import evaluate
lazy from harness.results import rendering
lazy from harness.runner.configured_method import parse_overrides
lazy from harness.runner.evaluate import RunsFailed


def evaluate_methods(
    protocol: options.Protocol,
    method: Annotated[
        list[str], Option(metavar="NAME", help="See `harness list methods`, or give file.py:Class. Repeat for several.")
    ],
    benchmark: options.Benchmark = None,
    seed: options.Seeds = None,
    preset: Annotated[
        str | None,
        Option(help="quick, short or paper. Default: quick on digits and on --data without a GPU, else short."),
    ] = None,
    overrides: options.Overrides = None,
    device: options.Device = None,
    results: Annotated[
        Path | None, Option(metavar="DIR", help="Where records and the table go. Default: results.")
    ] = None,
    data: options.Data = None,
    shots: options.RepeatedShots = None,
    split: options.Split = None,
    validate: options.Validate = False,
    tuning_trials: Annotated[
        int | None,
        Option(metavar="N", help="Record that these settings are the best of N, validated in another --results."),
    ] = None,
    names: options.Names = None,
    template: options.Template = None,
    mirror: options.Mirror = None,
    layout: options.Layout = None,
    group: options.Group = None,
    skip_unreadable: options.SkipUnreadable = False,
    again: Annotated[bool, Option("--again", help="Repeat finished runs, as further attempts.")] = False,
    save_models: Annotated[bool, Option("--save-models", help="Save each fitted method beside its record.")] = False,
    log: options.Log = None,
    as_json: options.Json = False,
) -> None:
    """Run methods on identical labels and score them.

    Finished runs are skipped, interrupted ones resume, and leaderboard.md in the results directory is rewritten.
    """
    failure = None
    try:
        # stdout is reserved for the results, so a method's output goes to stderr.
        with redirect_stdout(sys.stderr):
            records = evaluate(
                protocol,
                method,
                benchmark=benchmark,
                data=options.open_user_data(data, names, template, mirror, skip_unreadable, layout, group),
                shots=shots or None,
                split=parse_overrides(split or [], "--split"),
                validate=validate,
                tuning_trials=tuning_trials,
                seed=seed or None,
                preset=preset,
                settings=parse_overrides(overrides or [], "--set"),
                device=device,
                results=results,
                again=again,
                save_models=save_models,
                log=log,
            )
    except RunsFailed as error:
        records, failure = error.records, error
    if as_json:
        options.print_json([record.model_dump(mode="json") for record in records])
    elif records:
        print(rendering.render_tables(records))
    if failure:
        raise failure
