"""Accepting the records of a job that ran a third party's code. They are untrusted data."""

from collections.abc import Sequence
from pathlib import Path

from harness.api import registry
from harness.leaderboard.directory import LeaderboardDirectory
from harness.leaderboard.validation import raise_errors, read_records_with_checks
from harness.results.record import Record


def add_reruns(leaderboard: LeaderboardDirectory, directory: Path, originals: Sequence[Record]) -> list[Path]:
    """Write the records in `directory` to `reproduced/`, if they are valid reruns of exactly `originals`."""
    errors: list[str] = []
    with registry.exclude_plugins():
        reruns = read_records_with_checks(directory, True, errors)
    errors += [
        f"{rerun.file_name}: it repeats none of the requested records with the same sources"
        for rerun in reruns
        if not any(_is_same_run(rerun, original) for original in originals)
    ]
    errors += [
        f"{original.file_name}: it has no rerun"
        for original in originals
        if not any(_is_same_run(rerun, original) for rerun in reruns)
    ]
    raise_errors(f"{directory} is not valid:", errors)

    # The earliest rerun counts, so a backdated one must not be added if a rerun exists.
    new_reruns = [rerun for rerun in reruns if rerun.attempt == 1 and leaderboard.find_rerun(rerun) is None]
    for rerun in new_reruns:
        rerun.write(leaderboard.reproduced)
    return [leaderboard.reproduced / rerun.file_name for rerun in new_reruns]


def _is_same_run(rerun: Record, original: Record) -> bool:
    """`source_hash` may differ: it covers the kit only if the harness is an editable installation."""
    return all(getattr(rerun, name) == getattr(original, name) for name in ("row_key", "seed", "split", "sources"))
