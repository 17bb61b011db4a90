"""Time the harness and a baseline sequentially, check that their outputs match, and print a Markdown table."""

import argparse
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks.job import SIZES, Job, JobContext, OutputMismatchError, Row
from harness.utils.errors import InputError
lazy from benchmarks.machine import describe_machine

JOBS = {
    "supervised": "benchmarks.steps:Supervised",
    "fixmatch": "benchmarks.steps:FixMatch",
    "freematch": "benchmarks.freematch:FreeMatch",
    "owmatch-simclr": "benchmarks.steps:SimClr",
    "owmatch": "benchmarks.steps:OwMatch",
    "ccl": "benchmarks.steps:Ccl",
    "dwd-autoencoder": "benchmarks.dwd:Autoencoder",
    "dwd-diffusion": "benchmarks.dwd:Diffusion",
    "dwd-redraw": "benchmarks.dwd:Redraw",
    "dwd-classifier": "benchmarks.dwd:Classifier",
    "coop-10": "benchmarks.prompts:CoOp10",
    "coop-100": "benchmarks.prompts:CoOp100",
    "promptsrc-10": "benchmarks.prompts:PromptSrc10",
    "promptsrc-100": "benchmarks.prompts:PromptSrc100",
    "finessl": "benchmarks.finessl:FineSsl",
    "simgcd": "benchmarks.discovery:SimGcd",
    "cscowssl": "benchmarks.discovery:CscOwssl",
    "textgcd": "benchmarks.discovery:TextGcd",
    "zsclip": "benchmarks.frozen:ZeroShotClip",
    "linear_probe": "benchmarks.frozen:LinearProbe",
    "gda": "benchmarks.frozen:Gda",
    "transclip": "benchmarks.frozen:TransClip",
    "hybrid": "benchmarks.frozen:Hybrid",
    "view-cache": "benchmarks.view_cache:ViewCache",
    "augment": "benchmarks.pixels:Augment",
    "encode-32px": "benchmarks.pixels:EncodeSmall",
    "encode-photos": "benchmarks.pixels:EncodePhotos",
    "encode-backbones": "benchmarks.backbones:EncodeBackbones",
    "prepare": "benchmarks.pixels:Prepare",
    "start-up": "benchmarks.commands:StartUp",
    "split": "benchmarks.commands:Split",
    "cached-features": "benchmarks.commands:CachedFeatures",
    "zero-shot": "benchmarks.zero_shot:ZeroShotCommand",
    "first-answer": "benchmarks.first_answer:FirstAnswer",
    "leaderboard": "benchmarks.commands:Leaderboard",
    "reports": "benchmarks.commands:Reports",
    "memory": "benchmarks.commands:Memory",
}
LOG_FILE_NAME = "last.log"
COLUMNS = ("Job", "Work", "Ours", "Plain, defaults", "Plain, tuned", "Ratio", "Share of limit", "Notes")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"Default: all of {', '.join(JOBS)}.")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N. Default: CUDA when present.")
    parser.add_argument("--size", choices=SIZES, default="usual", help="tiny is a smoke test, not a measurement.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to FILE, after each job.")
    options = parser.parse_args(arguments)
    if unknown_jobs := [name for name in options.jobs if name not in JOBS]:
        parser.error(f"unknown job {unknown_jobs[0]!r}; choose from {', '.join(JOBS)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no directory {options.json.parent}")

    with tempfile.TemporaryDirectory(prefix="harness-benchmarks-") as temporary_directory:
        try:
            machine = _run_in_subprocess(
                _describe_machine, JobContext(options.device, options.size, Path(temporary_directory))
            )
        except InputError as error:
            parser.error(str(error))
        context = JobContext(machine["device"], options.size, Path(temporary_directory))
        report: dict[str, Any] = {"machine": machine, "size": options.size, "rows": [], "failed": {}}
        peaks = " and ".join(f"{flops / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, flops in machine["peaks"].items())
        print(f"{machine['name']}; torch {machine['torch']}; size {options.size}. Matrix products reach {peaks}.\n")
        _print_line(*COLUMNS)
        _print_line(*["---"] * len(COLUMNS))
        for name in dict.fromkeys(options.jobs or JOBS):
            try:
                for row in _measure(JOBS[name], context):
                    report["rows"].append(_print_row(name, row, machine["peaks"][machine["precision"]]))
            except Exception as error:
                if not isinstance(error, OutputMismatchError):
                    print((context.directory / LOG_FILE_NAME).read_text()[-4000:], file=sys.stderr)
                    traceback.print_exception(error)
                reason = report["failed"][name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                _print_line(name, "FAILED", *[""] * (len(COLUMNS) - 3), reason)
            if options.json:
                options.json.write_text(json.dumps(report, indent=1) + "\n")
    return 1 if report["failed"] else 0


def _measure(target: str, context: JobContext) -> list[Row]:
    rows, has_baseline = _run_in_subprocess(_time_harness, context, target)
    if has_baseline:
        for row, default_seconds, tuned in zip(rows, *_run_in_subprocess(_time_baseline, context, target), strict=True):
            row.default_seconds, row.tuned_seconds = default_seconds, tuned
    return rows


def _run_in_subprocess(function: Callable[..., Any], context: JobContext, *arguments: object) -> Any:
    """Call `function` in a new process, so that it inherits no allocator settings or warm kernels."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run_isolated, function, context, *arguments).result()


def _run_isolated(function: Callable[..., Any], context: JobContext, *arguments: object) -> Any:
    os.environ.update(HARNESS_CACHE=str(context.directory / "cache"), HARNESS_DATA=str(context.directory / "data"))
    # Redirect progress bars and warnings about random weights, which would interleave with the table.
    with (context.directory / LOG_FILE_NAME).open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    return function(context, *arguments)


def _describe_machine(context: JobContext) -> dict[str, Any]:
    return describe_machine(context)


def _time_harness(context: JobContext, target: str) -> tuple[list[Row], bool]:
    job: Job = resolve_name(target)()
    return job.time_harness(context), hasattr(job, "time_baseline")


def _time_baseline(context: JobContext, target: str) -> tuple[list[float], list[float]]:
    job: Job = resolve_name(target)()
    times = job.time_baseline(context, tuned=False), job.time_baseline(context, tuned=True)
    # Run the check after the timings, because it also runs the harness's implementation.
    job.check(context)
    return times


def _print_row(job: str, row: Row, peak: float) -> dict[str, Any]:
    ratio = row.tuned_seconds / row.seconds if row.tuned_seconds else None
    peak_fraction = row.flops / row.seconds / peak if row.flops else None
    times = map(_format_duration, (row.seconds, row.default_seconds, row.tuned_seconds))
    _print_line(
        job,
        row.work,
        *times,
        f"{ratio:.2f}×" if ratio else "",
        f"{peak_fraction:.0%}" if peak_fraction else "",
        row.note,
    )
    return {"job": job, **asdict(row), "ratio": ratio, "share_of_limit": peak_fraction}


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, unit_seconds = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 300 else ("s", 1)
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds / unit_seconds:.3g} {unit}"


def _print_line(*cells: str) -> None:
    print("|", " | ".join(cell.replace("|", "/") for cell in cells), "|", flush=True)
