"""Markdown escaping, and generated pages that never overwrite a user's file."""

import re
from pathlib import Path

lazy from tabulate import tabulate

from harness.utils.errors import InputError
from harness.utils.files import write_atomically

MARKER = "<!-- Written by the harness from its records. Edits are overwritten. -->"
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# An underscore between letters or digits never starts emphasis. The last two would become links.
_SPECIAL_CHARACTERS = re.compile(r"[&<>\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape(text: str) -> str:
    """Markdown that shows exactly this text, even in a table's cell."""
    return _SPECIAL_CHARACTERS.sub(
        lambda match: _ENTITIES.get(match[0], "\\" + match[0]), escape_control_characters(text)
    )


def escape_control_characters(text: str) -> str:
    return text if text.isprintable() else "".join(character if character.isprintable() else " " for character in text)


def render_grid(cells: list[dict[str, str]]) -> str:
    return tabulate(cells, headers="keys", tablefmt="github", disable_numparse=True)


def render_rows(header: list[str], rows: list[list[str]]) -> str:
    return tabulate(rows, headers=header, tablefmt="github", disable_numparse=True)


def is_generated_page(page: Path) -> bool:
    return MARKER.encode() in page.read_bytes()


def check_replaceable(page: Path) -> None:
    if page.exists() and not is_generated_page(page):
        raise InputError(f"{page} was not written by the harness, and would be overwritten. Move it.")


def write_page(path: Path, text: str) -> None:
    """The marker goes last, where XML allows a comment too."""
    check_replaceable(path)
    with write_atomically(path) as temporary:
        temporary.write_text(f"{text.rstrip()}\n\n{MARKER}\n", "utf-8", newline="\n")
