"""Errors that are reported by their message alone, without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

MAX_REASON_LENGTH = 200
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
UNWRITABLE_ERRNOS = (*DISK_FULL_ERRNOS, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class HarnessError(Exception):
    """A failure that the message fully describes."""

    exit_code = 1


class InputError(HarnessError):
    """The user's options, files or settings cannot be used."""

    exit_code = 2


class WriteError(HarnessError, OSError):
    """A directory cannot be written. The message names it, and the option or variable that relocates it."""


def describe_error(error: Exception) -> str:
    """The error's message, without the `[Errno N]` prefix of an `OSError`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)


@contextmanager
def report_download_failure(name: str, hint: str) -> Iterator[None]:
    """Convert a failure of the block to a one-line `HarnessError`. `hint` describes the manual download."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:  # urllib, httpx2, requests and hf_xet share no narrower base class.
        reason = " ".join(describe_error(error).split())[:MAX_REASON_LENGTH] or type(error).__name__
        # The harness's own downloads raise `WriteError`, so this is the Hugging Face cache.
        if isinstance(error, OSError) and error.errno in UNWRITABLE_ERRNOS:
            hint = f"Set HF_HOME to a writable directory with free space. {hint}"
        raise HarnessError(f"Could not download {name} ({reason}). {hint}") from error


def build_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """The error for an unknown `name`. It lists the closest `valid_names`, or all of them if none is close."""
    valid_names = sorted(valid_names)
    names_by_key = {valid_name.lower(): valid_name for valid_name in valid_names}
    if close_keys := get_close_matches(str(name).lower(), names_by_key, n=4, cutoff=0.6):
        suggestions = ", ".join(names_by_key[key] for key in close_keys)
        return InputError(f"Unknown {kind} {name!r}. Did you mean: {suggestions}?")
    return InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(valid_names) or '(none)'}.")
