import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated
lazy from dataclasses import replace

from typer import Option

from harness.cli import execution_options, options
lazy from harness import tune
lazy from harness.runner.configured_method import parse_overrides


def tune_method(
    protocol: options.Protocol,
    method: Annotated[str, Option(metavar="NAME", help="See `harness list methods`, or give file.py:Class.")],
    vary: Annotated[
        list[str],
        Option(
            metavar="KEY=VALUES",
            help="A setting to search: threshold=0.8,0.9,0.95, steps=100..500 or learning_rate=1e-3..1e-1:log. "
            "Repeat for several.",
        ),
    ],
    sampler: Annotated[
        str | None, Option(metavar="NAME", help="grid, random or tpe. Default: tpe with a range, else grid.")
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", help="The number of settings to try. Default: the whole grid, else 20.")
    ] = None,
    round_size: Annotated[
        int, Option(metavar="N", help="With tpe: trials that are proposed, and may run, at once.")
    ] = 4,
    benchmark: options.Benchmark = None,
    seed: Annotated[
        list[int] | None, Option(metavar="N", help="Repeat to average several. Default: the benchmark's first, 0.")
    ] = None,
    preset: Annotated[str | None, Option(help="quick, short or paper. Default: as in `evaluate`.")] = None,
    overrides: options.Overrides = None,
    device: execution_options.Devices = None,
    results: Annotated[
        Path | None, Option(metavar="DIR", help="The directory for records and the table. Default: results.")
    ] = None,
    data: options.Data = None,
    shots: options.Shots = None,
    split: options.Split = None,
    names: options.Names = None,
    template: options.Template = None,
    mirror: options.Mirror = None,
    layout: options.Layout = None,
    group: options.Group = None,
    skip_unreadable: options.SkipUnreadable = False,
    timeout: execution_options.Timeout = None,
    slurm: execution_options.Slurm = False,
    partition: execution_options.Partition = None,
    minutes: execution_options.Minutes = None,
    parallel: execution_options.Parallel = None,
    sbatch_options: execution_options.Sbatch = None,
    as_json: options.Json = False,
) -> None:
    """Search a method's settings on validation images.

    Prints the trials, the best settings and the `evaluate` command for them. Repeating the command resumes the search.
    """
    # stdout is reserved for the results, so a method's output goes to stderr.
    with redirect_stdout(sys.stderr):
        tuning = tune(
            protocol,
            method,
            vary=parse_overrides(vary, "--vary"),
            sampler=sampler,
            trials=trials,
            round_size=round_size,
            benchmark=benchmark,
            data=options.open_user_data(data, names, template, mirror, skip_unreadable, layout, group),
            shots=shots,
            split=parse_overrides(split or [], "--split"),
            seed=seed or None,
            preset=preset,
            settings=parse_overrides(overrides or [], "--set"),
            device=device,
            results=results,
            timeout=timeout,
            slurm=slurm,
            partition=partition,
            minutes=minutes,
            parallel=parallel,
            sbatch=sbatch_options,
        )
    if data is not None:
        pairs = [("--data", data), ("--names", names), ("--template", template), ("--group", group)]
        pairs += [("--layout", assignment) for assignment in layout or []]
        words = [str(word) for pair in pairs if pair[1] is not None for word in pair]
        words += ["--mirror"] * bool(mirror) + ["--skip-unreadable"] * skip_unreadable
        tuning = replace(tuning, data_arguments=words)
    options.print_json(tuning.to_json()) if as_json else print(tuning)
