from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
lazy from harness.leaderboard.submission import submit
lazy from harness.runner.configured_method import parse_overrides

Names = Annotated[list[str] | None, Option(metavar="NAME", help="Only these; * is a wildcard. Repeat for several.")]


def submit_records(
    results: Annotated[list[Path], Argument(metavar="RESULTS...", help="Directories of records, or their files.")],
    clone: Annotated[Path, Option(metavar="DIR", help="Your clone of the harness's repository.")] = Path(),
    protocol: Names = None,
    benchmark: Names = None,
    method: Names = None,
    preset: Names = None,
    code: Annotated[list[str] | None, Option(metavar="HASH", help="Only this source hash, as in a table.")] = None,
    shots: Annotated[list[int] | None, Option(metavar="K", help="Only these labels per class.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Only records with this setting.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check records as the leaderboard's workflow does, and copy them into a clone."""
    submission = submit(
        results,
        clone,
        protocol=protocol,
        benchmark=benchmark,
        method=method,
        preset=preset,
        code=code,
        shots=shots,
        settings=parse_overrides(settings, "--set") if settings else None,
    )
    if as_json:
        options.print_json({"files": list(map(str, submission.files)), "commands": submission.commands})
        return
    print(f"{len(submission.files)} records are valid, and are in {submission.files[0].parent}. To finish, run:\n")
    print(*(f"  {command}" for command in submission.commands), sep="\n")
    print("\nThen open a pull request from that branch.")
