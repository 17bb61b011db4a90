"""A CSV, TSV, Excel or JSON Lines file as rows of text."""

import ast
import csv
import json
import re
import zipfile
from contextlib import suppress
from itertools import islice
from pathlib import Path

lazy import openpyxl  # type: ignore[import-untyped]
lazy import pandas as pd

from harness.data.readers.parts import find_role
from harness.utils.errors import InputError

MAX_TABLE_BYTES = 256 << 20
MAX_TITLE_LINES = 5
# `None` leaves the choice between commas, semicolons and tabs to pandas.
SEPARATORS = {".csv": None, ".tsv": "\t"}
HEADER_COMMA_HINT = "A header with semicolons between its names must hold no comma."
WORKBOOKS = (".xlsx", ".xlsm")
JSON_LINES = ".jsonl"
SUFFIXES = (*SEPARATORS, *WORKBOOKS, JSON_LINES, ".xls", ".ods")


def read_cells(path: Path) -> list[list[str]]:
    """All rows, including empty ones, so that row numbers match a spreadsheet's. Reads only the first sheet."""
    suffix = path.suffix.lower()
    _check_table_size(path, size := path.stat().st_size)
    if size == 0 and suffix in SEPARATORS:
        return []
    try:
        if suffix in SEPARATORS:
            title_line_count = _count_title_lines(path)
            frame = pd.read_csv(
                path,
                skiprows=title_line_count,
                sep=SEPARATORS[suffix],
                engine="python",
                encoding="utf-8-sig",
                header=None,
                dtype=str,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
            frame = frame.reindex(range(-title_line_count, len(frame)))
        elif suffix in WORKBOOKS:
            frame = _read_workbook(path)
        elif suffix == JSON_LINES:
            frame = _read_json_lines(path)
        else:
            raise InputError(f"{path} is in a format that is not read. Save it as .xlsx or as CSV UTF-8.")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8 or as .xlsx.") from None
    except (pd.errors.EmptyDataError, pd.errors.ParserError, csv.Error) as error:
        raise InputError(
            f"{path} cannot be split into columns ({error}). Its first line must be the header, with no title "
            f"above it, and a cell that holds the separator needs quotes. {HEADER_COMMA_HINT}"
        ) from None
    except (zipfile.BadZipFile, LookupError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{path} is damaged, locked by a password, or not a {suffix} file ({error}).") from None
    return [[cell.strip() for cell in row] for row in frame.fillna("").to_numpy().tolist()]


def parse_list(cell: str) -> list[str]:
    """The items of a cell such as `["cat"]` or `{"choices": ["cat", "dog"]}`. Any other cell is one item."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(cell) if cell.startswith("['") else json.loads(cell)  # pandas writes a `repr`.
            items = value.get("choices") if isinstance(value, dict) else value
            if isinstance(items, list):
                return [_format_json_value(item) for item in items]
    return [cell]


def _count_title_lines(path: Path) -> int:
    """Leading lines without a separator, and Excel's `sep=;`. pandas would infer the separator from them."""
    with path.open("rb") as file:
        lines = islice(file, MAX_TITLE_LINES + 1)
        return next((index for index, line in enumerate(lines) if re.search(rb"(?<!sep=)[,;\t|]", line)), 0)


def _read_workbook(path: Path) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        _check_table_size(path, sum(member.file_size for member in archive.infolist()))
    workbook = openpyxl.load_workbook(path, data_only=True, keep_links=False)
    _check_other_sheets(path, workbook)
    merged_ranges = [merged.bounds for merged in workbook.worksheets[0].merged_cells.ranges]
    frame = pd.read_excel(workbook, engine="openpyxl", header=None, dtype=str, keep_default_na=False)
    # A merged cell is stored in its first row only. It is not repeated across columns, where it is usually a title.
    for column, first_row, _, last_row in merged_ranges:
        if first_row <= frame.shape[0] and column <= frame.shape[1]:
            frame.iloc[first_row:last_row, column - 1] = frame.iloc[first_row - 1 : first_row, column - 1].item()
    return frame


def _check_other_sheets(path: Path, workbook: openpyxl.Workbook) -> None:
    """Refuse a sheet for each part, since reading only the first would replace the user's split."""
    sheets = [sheet for sheet in workbook.worksheets if sheet.max_row > 1]
    if len({find_role(sheet.title) for sheet in sheets} - {None}) > 1:
        raise InputError(
            f"{path} has a sheet for each part ({', '.join(sheet.title for sheet in sheets)}), and only one sheet is "
            "read. Save each as a file, such as train.csv and test.csv, or merge them and add a column `split`."
        )


def _read_json_lines(path: Path) -> pd.DataFrame:
    """The keys form the first row. `pd.read_json` would turn a column of integers with a null into floats."""
    records = []
    for line_number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            records.append(dict(json.loads(line.strip() or "{}").items()))
        except ValueError, AttributeError:
            raise InputError(f"{path}, line {line_number}: expected a JSON object, got {line[:80]!r}.") from None
    keys = list(dict.fromkeys(key for record in records for key in record))
    return pd.DataFrame([keys, *([_format_json_value(record.get(key)) for key in keys] for record in records)])


def _format_json_value(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _check_table_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{path} has more than the limit of {MAX_TABLE_BYTES >> 20} MiB for a table.")
