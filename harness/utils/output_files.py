"""Output files that users may edit. One is replaced only if its content is still what the harness wrote."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from harness.utils.errors import InputError
from harness.utils.files import create_directory, get_cache_directory, hash_file, write_atomically


@contextmanager
def open_output(path: Path, kind: str, option: str) -> Iterator[BinaryIO]:
    """Write `path` atomically. It may replace only an unmodified output of the same `kind`, such as `predictions`."""
    _check_replaceable(path, kind)
    with write_atomically(path, option) as temporary_path:
        with temporary_path.open("wb") as file:
            yield file
        _check_replaceable(path, kind)  # The user may have saved an edit in the meantime.
        # Without a marker the file is never replaced, so a read-only cache is no error.
        with suppress(OSError):
            directory = _get_marker_directory(temporary_path, kind)
            create_directory(directory)
            (directory / hash_file(temporary_path)).touch()


def is_replaceable(path: Path, kind: str) -> bool:
    return not os.path.lexists(path) or (path.is_file() and _is_unmodified(path, kind))


def _check_replaceable(path: Path, kind: str) -> None:
    if not is_replaceable(path, kind):
        raise InputError(
            f"{path} exists, and is not known to be an unmodified {kind} file from this harness. "
            "Choose another name, or delete the file."
        )


def _is_unmodified(path: Path, kind: str) -> bool:
    directory = _get_marker_directory(path, kind)
    return path.stat().st_size == 0 or (directory.is_dir() and (directory / hash_file(path)).exists())


def _get_marker_directory(path: Path, kind: str) -> Path:
    """Markers are grouped by file size, so that a large unrelated file is refused without being read."""
    return get_cache_directory() / "outputs" / kind / str(path.stat().st_size)
