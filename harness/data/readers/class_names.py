"""The file that `--names` takes: lines of `class = words`."""

import re
from pathlib import Path

from harness.utils.errors import InputError

_QUOTED = r"""(?:"[^"]*"|'[^']*'|[“„][^“”]*[“”]|‘[^‘’]*’|«[^»]*»)"""
# `C#` and `jersey #7` are names, so a comment starts a word and no digit follows its `#`.
_QUOTED_OR_COMMENT = re.compile(rf"(?:^|(?<==))\s*(?P<quoted>{_QUOTED})|(?<![^\s\"”])#(?!\d).*")
_ASSIGNMENT = re.compile(rf"({_QUOTED}|.+?)\s*=\s*({_QUOTED}|[^=]+)")


def read_class_names(path: Path) -> dict[str, str]:
    """The words for each class. Quotes around either side, and `#` comments, are not part of a name."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    names: dict[str, str] = {}
    for line_number, line in enumerate(lines, 1):
        text = _QUOTED_OR_COMMENT.sub(lambda match: match["quoted"] or "", normalize_spaces(line)).strip()
        if not text:
            continue
        # A spreadsheet quotes the whole line if it holds a comma.
        match = _ASSIGNMENT.fullmatch(_unquote(text))
        name, words = map(_unquote, match.groups()) if match else ("", "")
        if not (name and words):
            raise InputError(f"{path}, line {line_number}: expected `class = words`, got {line!r}.")
        if names.setdefault(name, words) != words:
            raise InputError(f"{path}, line {line_number}: {name!r} is already named {names[name]!r}.")
    if not names:
        raise InputError(f"{path} has no names: expected lines of `class = words`.")
    return names


def normalize_spaces(text: str) -> str:
    """Replace non-breaking and other Unicode spaces with ASCII ones, and remove zero-width spaces and NUL."""
    return re.sub(r"\s", " ", re.sub("[\0\u200b\u2060\ufeff]", "", text))


def _unquote(text: str) -> str:
    return text[1:-1].strip() if re.fullmatch(_QUOTED, text) else text
