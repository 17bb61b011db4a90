from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.utils.errors import InputError
lazy from harness.leaderboard.directory import LeaderboardDirectory
lazy from harness.leaderboard.pages import render_leaderboard
lazy from harness.leaderboard.reruns import add_reruns
lazy from harness.leaderboard.validation import check_leaderboard
lazy from harness.results.record import read_record


def command(
    originals: Annotated[
        list[Path] | None,
        Argument(metavar="[RECORD]...", exists=True, dir_okay=False, help="With --add-reruns: the records repeated."),
    ] = None,
    results: Annotated[Path, Option(metavar="DIR", help="A leaderboard, or any directory of records.")] = Path(
        "leaderboard"
    ),
    check: Annotated[bool, Option("--check", help="Validate the records, and write nothing.")] = False,
    against: Annotated[
        Path | None,
        Option(metavar="DIR", exists=True, file_okay=False, help="Also check that only records were added to DIR."),
    ] = None,
    reruns: Annotated[
        Path | None,
        Option(
            "--add-reruns",
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="Validate DIR as the reruns of each RECORD, and copy them to reproduced/.",
        ),
    ] = None,
) -> None:
    """Render records as Markdown pages and plots, or validate them."""
    directory = LeaderboardDirectory(results)
    if bool(reruns) != bool(originals) or (reruns and (check or against)):
        raise InputError("--add-reruns DIR and RECORD require each other, and exclude --check and --against.")
    if reruns and originals:
        paths = add_reruns(directory, reruns, list(map(read_record, originals)))
        print(f"Added {len(paths)} reruns to {directory.reproduced}.")
    elif check or against:
        check_leaderboard(directory, against, str(results))
        print(f"{len(list(directory.results.glob('*.json')))} records are valid.")
    else:
        print(*render_leaderboard(directory), sep="\n")
