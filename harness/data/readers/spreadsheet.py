"""CSV files whose names stay text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

# The leading columns of what `harness predict` writes.
PREDICTION_COLUMNS = ("file", "class", "confidence")
_FORMULA = r"\s*[=+\-@＝＋－＠].*|[\t\r\n].*"
_NUMBER_OR_DATE = r"[$(.]?\d[\d.,:/ e+%)-]*"
_REINTERPRETED = re.compile(rf"'*(?:{_FORMULA}|{_NUMBER_OR_DATE}|true|false)", re.IGNORECASE | re.DOTALL)
# A spreadsheet shows these as they are typed.
_SHORT_INTEGER = re.compile(r"'*(?:0|[1-9][0-9]{0,10})")


def escape_cell(name: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate or reformat `name`, as with `=1+1` and `007`."""
    return f"'{name}" if _REINTERPRETED.fullmatch(name) and not _SHORT_INTEGER.fullmatch(name) else name


def unescape_cell(cell: str) -> str:
    """The inverse of `escape_cell`."""
    return cell[1:] if cell.startswith("'") and escape_cell(cell[1:]) == cell else cell


def write_csv(
    file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[object]], *, force_bom: bool = False
) -> None:
    """Write UTF-8, with the byte-order mark that Excel needs unless the content is ASCII.

    `force_bom` is for a table that the user edits: Excel saves a file without the mark in a legacy code page.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    content = text.getvalue()
    file.write(
        content.encode("utf-8-sig" if force_bom or not content.isascii() else "ascii", errors="backslashreplace")
    )


def is_predictions_file(file: BinaryIO) -> bool:
    """Whether `file` starts with the header that `harness predict` writes."""
    header = file.readline(100).decode("utf-8-sig", errors="replace").rstrip().split(",")
    return tuple(header[: len(PREDICTION_COLUMNS)]) == PREDICTION_COLUMNS
