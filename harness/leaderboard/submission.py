"""Copying a user's records into a clone of the repository, if they pass the Submission workflow's checks."""

import json
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.leaderboard.directory import LeaderboardDirectory
from harness.leaderboard.source_checks import has_public_sources
from harness.leaderboard.validation import check_leaderboard
from harness.results.markdown import escape_control_characters
from harness.results.record import Record, read_record
from harness.runner.arguments import check_mapping, list_values
from harness.runner.rerun import Records, list_records
from harness.utils.errors import InputError
from harness.utils.files import expand_user, hash_json
from harness.utils.logging import logger
from harness.utils.patterns import filter_names

RESULTS_PATH = Path("leaderboard", "results")

type Patterns = str | Iterable[str] | None


@dataclass(frozen=True)
class Submission:
    files: list[Path]
    """The submission's records in the clone, including any that were there already."""
    commands: list[str]
    """The shell commands that commit and push them."""


def submit(
    results: Records,
    clone: str | Path = ".",
    *,
    protocol: Patterns = None,
    benchmark: Patterns = None,
    method: Patterns = None,
    preset: Patterns = None,
    code: Patterns = None,
    shots: int | Iterable[int] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Submission:
    """Copy the records that pass every filter into `clone`. If a check fails, `InputError` is raised and none is.

    `results` are records, their files or directories. `code` is the start of a `source_hash`.
    """
    clone = expand_user(clone)
    directory = clone / RESULTS_PATH
    if not (directory.is_dir() and (clone / ".git").exists()):
        raise InputError(f"{clone} is not a git clone with {RESULTS_PATH.as_posix()}/. Name yours with --clone DIR.")
    filters = {"protocol": protocol, "benchmark": benchmark, "method": method, "preset": preset, "shots": shots}
    patterns = {name: list(map(str, list_values(values))) for name, values in filters.items() if values is not None}
    if code is not None:
        patterns["source_hash"] = [f"{prefix}*" for prefix in list_values(code)]
    records = _drop_superseded(_select_records(results, patterns, check_mapping("settings", settings)))

    new_records = [record for record in records if not (directory / record.file_name).exists()]
    for record in records:
        if record not in new_records and read_record(directory / record.file_name) != record:
            raise InputError(
                f"{directory / record.file_name} holds another run of {record.method} with these settings and "
                f"seed {record.seed}, and a record is never replaced. Exclude that row with the filters."
            )
    with TemporaryDirectory() as temporary_directory:
        staged_root = shutil.copytree(directory.parent, Path(temporary_directory, "leaderboard"), symlinks=True)
        staged = LeaderboardDirectory(staged_root)
        if staged.results.is_symlink():
            raise InputError(f"{directory} is a symbolic link, expected a directory.")
        for record in new_records:
            record.write(staged.results)
        check_leaderboard(staged, directory.parent, "The submission")
    for record in new_records:
        record.write(directory)
    return Submission([directory / record.file_name for record in records], _format_git_commands(clone, records))


def _select_records(results: Records, patterns: Mapping[str, list[str]], settings: Mapping[str, Any]) -> list[Record]:
    records: dict[str, Record] = {}
    for item in list_records(results):
        record = item if isinstance(item, Record) else read_record(item)
        values = vars(record) | {"shots": record.definition.settings.get("shots")}
        if not all(_matches_any(str(values[name]), options) for name, options in patterns.items() if options):
            continue
        if not all(
            key in record.settings and _is_equal(record.settings[key], value) for key, value in settings.items()
        ):
            continue
        if isinstance(item, Path) and item.name != record.file_name:
            raise InputError(f"{item} was edited or renamed: its content belongs in {record.file_name}.")
        if records.setdefault(record.file_name, record) != record:
            raise InputError(f"Two different records are named {record.file_name}. Submit one of them.")
    if not records:
        raise InputError("No record passes all the filters together.")
    return list(records.values())


def _matches_any(text: str, patterns: list[str]) -> bool:
    return any(filter_names(pattern, [text]) for pattern in patterns)


def _is_equal(setting: Any, value: Any) -> bool:
    """`value` may be the text of a number or a boolean, as on the command line."""
    if isinstance(value, str) and not isinstance(setting, str):
        try:
            value = json.loads(value.lower())
        except ValueError:
            return False
    return bool(setting == value)


def _drop_superseded(records: list[Record]) -> list[Record]:
    """A method's validation runs, and its runs from a local installation, precede those that are submitted."""
    eligible_records = [record for record in records if has_public_sources(record) and not record.definition.validation]
    methods = {record.method for record in eligible_records}
    kept_records = [record for record in records if record.method not in methods or record in eligible_records]
    if dropped_count := len(records) - len(kept_records):
        logger.info(f"Leaving out {dropped_count} records that have validation scores or no public source.")
    return kept_records


def _format_git_commands(clone: Path, records: list[Record]) -> list[str]:
    paths = sorted((RESULTS_PATH / record.file_name).as_posix() for record in records)
    branch = f"submission/{hash_json(paths)[:8]}"
    methods = escape_control_characters(", ".join(sorted({record.method for record in records})))
    git = ["git"] if clone.resolve() == Path.cwd() else ["git", "-C", str(clone)]
    commands = [
        ["switch", "--create", branch],
        ["add", *paths],
        ["commit", "--message", f"Add records of {methods}", *paths],
        ["push", "--set-upstream", "origin", branch],
    ]
    return [shlex.join([*git, *arguments]) for arguments in commands]
