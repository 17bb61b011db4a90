import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option
lazy from tabulate import tabulate

from harness.cli import execution_options, options
from harness.sweep import sbatch
from harness.utils.errors import InputError
from harness.utils.files import expand_user
lazy from harness.results import rendering
lazy from harness.runner.configured_method import parse_overrides
lazy from harness.sweep.controller import Sweep
lazy from harness.sweep.executor import get_settings_device
lazy from harness.sweep.plan import PlanOptions, plan_runs
lazy from harness.sweep.suite import find_suite, list_shipped_suites, read_suite

Filter = Annotated[
    list[str] | None, Option(metavar="NAME", help="Only these of the suite's; * is a wildcard. Repeat for several.")
]


def run_sweep(
    suite: Annotated[
        str | None, Argument(metavar="SUITE", help="A TOML file, or a shipped suite. Leave it out to list those.")
    ] = None,
    protocol: Filter = None,
    benchmark: Filter = None,
    method: Filter = None,
    seed: Annotated[list[int] | None, Option(metavar="N", help="Overrides the suite's. Repeat for several.")] = None,
    preset: Annotated[str | None, Option(help="quick, short or paper. Overrides the suite's.")] = None,
    overrides: options.Overrides = None,
    shots: Annotated[
        list[int] | None, Option(metavar="K", help="Labels per class. Overrides the suite's. Repeat for several.")
    ] = None,
    validate: options.Validate = False,
    log: options.Log = None,
    device: execution_options.Devices = None,
    results: Annotated[Path, Option(metavar="DIR", help="Where records, logs and the table go.")] = Path("results"),
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs with time estimates, and run none.")] = False,
    probe_seconds: Annotated[
        int, Option(min=0, metavar="N", help="With --dry-run: the timeout for timing one method; 0 uses only records.")
    ] = 60,
    timeout: execution_options.Timeout = None,
    slurm: execution_options.Slurm = False,
    partition: execution_options.Partition = None,
    minutes: execution_options.Minutes = None,
    parallel: execution_options.Parallel = None,
    sbatch_options: execution_options.Sbatch = None,
    no_wait: Annotated[bool, Option("--no-wait", help="With --slurm: return once the jobs are queued.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a suite of benchmarks, methods and seeds.

    Each run is a separate process, on this machine or on Slurm. Repeating the command runs only what is missing.
    """
    if suite is None:
        _list_suites(as_json)
        return
    if no_wait and not slurm:
        raise InputError("--partition, --time, --parallel, --sbatch and --no-wait go with --slurm.")
    target = sbatch.parse_target(device or [], slurm, partition, minutes, parallel, sbatch_options or [])

    settings = parse_overrides(overrides or [], "--set")
    plan_options = PlanOptions(
        protocol or (), benchmark or (), method or (), preset, seed or (), settings, shots or (), validate, log or ()
    )
    # stdout is reserved for the results, so a method's output on import goes to stderr.
    with redirect_stdout(sys.stderr):
        runs = plan_runs(find_suite(suite), plan_options, get_settings_device(target))
        sweep = Sweep(runs, expand_user(results), target, timeout)
    if dry_run:
        preview = sweep.build_preview(probe_seconds)
        options.print_json(preview.to_json()) if as_json else print(preview.render_text())
    elif no_wait:
        jobs = sweep.submit()
        if as_json:
            options.print_json(jobs)
    else:
        sweep.run_missing()
        records = sweep.status.records
        if as_json:
            options.print_json([record.model_dump(mode="json") for record in records])
        elif records:
            print(rendering.render_tables(records))
        sweep.status.raise_if_failed()


def _list_suites(as_json: bool) -> None:
    suites = list_shipped_suites()
    rows = [{"name": name, "description": read_suite(path).description} for name, path in suites.items()]
    if as_json:
        options.print_json([row | {"file": str(suites[row["name"]])} for row in rows])
    else:
        print(tabulate(rows, headers="keys"))
