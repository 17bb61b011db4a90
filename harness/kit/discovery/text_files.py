"""Reading a text file that a setting names."""

from pathlib import Path

from harness.utils.errors import InputError
from harness.utils.files import expand_user


def read_text(path: Path, setting: str) -> str:
    """The UTF-8 file's content. `setting` is the setting's name, for error messages."""
    try:
        return expand_user(path).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {setting}={path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"Cannot read {setting}={path}: it is not UTF-8 text.") from None
