"""Data and cache directories, atomic writes, file locks and hashes."""

import hashlib
import json
import os
import reprlib
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
lazy from filelock import FileLock, Timeout

from harness.utils.errors import DISK_FULL_ERRNOS, InputError, WriteError
lazy from harness.utils.logging import logger

DISTRIBUTION_NAME = "fewshot-ssl-harness"
LOCK_MESSAGE = "Waiting for another process to finish"
LOCK_MESSAGE_DELAY_SECONDS = 1


def expand_user(path: str | Path) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` raises on a name such as `~results`, which matches no user."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path as a str or a Path, got {type(path).__name__}: {reprlib.repr(path)}.")
    return Path(os.path.expanduser(path))


def get_data_directory() -> Path:
    """The directory that holds published data sets and packs."""
    return expand_user(os.environ.get("HARNESS_DATA") or platformdirs.user_data_dir(DISTRIBUTION_NAME)).absolute()


def get_cache_directory() -> Path:
    """The directory for files that can be recomputed."""
    return expand_user(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir(DISTRIBUTION_NAME)).absolute()


def get_user_cache_directory(name: str) -> Path:
    """A cache directory for a library that creates its own files. In a shared cache, each user has a separate one."""
    path = get_cache_directory() / name
    return path if _find_shared_group(path) is None else path.with_name(f"{name}-{os.getuid()}")


def _find_shared_group(path: Path) -> int | None:
    """The group id of the cache directory, if that is group-writable and contains `path`."""
    root = get_cache_directory()
    if sys.platform != "win32" and root in path.absolute().parents:
        with suppress(OSError):
            if (root_stat := root.stat()).st_mode & stat.S_IWGRP:
                return root_stat.st_gid
    return None


def share_with_group(path: Path) -> None:
    """In a group-writable cache, give the cache's group the owner's access to `path`, regardless of the umask."""
    if (group_id := _find_shared_group(path)) is None:
        return
    # `chown` fails for another user's file, or if the user is not in the group. The mode must then stay as it is.
    with suppress(OSError):
        os.chown(path, -1, group_id)
        mode = path.stat().st_mode
        path.chmod(stat.S_IMODE(mode) | (mode & stat.S_IRWXU) >> 3 | (stat.S_ISGID if stat.S_ISDIR(mode) else 0))


def create_directory(path: Path) -> None:
    """Create `path` and its missing parents, each with `share_with_group`."""
    for directory in reversed([path, *path.parents]):
        if not directory.is_dir():
            directory.mkdir(exist_ok=True)
            share_with_group(directory)


@contextmanager
def report_write_errors(path: Path, option: str | None = None) -> Iterator[None]:
    """Raise `WriteError` if the block fails to write `path`, a file or a directory tree. Other errors propagate.

    `option` is the option or variable that relocates `path`: by default `HARNESS_CACHE` in the cache, else `--results`.
    """
    path = path.absolute()
    try:
        yield
    except OSError as error:
        if not _is_write_error(error, path):
            raise
        directory = path.parent
        if option is None and path.is_relative_to(get_cache_directory()):
            directory, option = get_cache_directory(), "HARNESS_CACHE"
        # `mkdir` reports a regular file where a directory is expected as "File exists".
        reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise WriteError(
            f"Cannot write to {directory}: {reason}. Choose another location with {option or '--results'}."
        ) from error


def _is_write_error(error: OSError, path: Path) -> bool:
    if error.errno in DISK_FULL_ERRNOS:  # A failed `write` names no file.
        return True
    if not isinstance(error.filename, str | Path):
        return False
    failed_path = Path(error.filename).absolute()
    return failed_path.is_relative_to(path) or path.is_relative_to(failed_path)


@contextmanager
def acquire_lock(path: Path, option: str | None = None, *, activity: str) -> Iterator[None]:
    """Hold the inter-process lock file `path`, creating its directory, or raise `WriteError`.

    `activity` is what the holder does, such as `decoding digits`. It is logged once if this process has to wait.
    """
    with report_write_errors(path, option):
        create_directory(path.parent)
        try:
            lock = FileLock(path).acquire(LOCK_MESSAGE_DELAY_SECONDS)
        except Timeout:
            logger.info(f"{LOCK_MESSAGE} {activity} (lock file: {path}).")
            lock = FileLock(path).acquire()
        share_with_group(path)
    with lock:
        yield


@contextmanager
def write_atomically(path: Path, option: str | None = None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is written and synced, or raise `WriteError`."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with report_write_errors(temporary_path, option):
        create_directory(path.parent)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            share_with_group(temporary_path)
            temporary_path.replace(path)
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def hash_json(value: object) -> str:
    """A hash of any JSON value that is the same on every machine."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
