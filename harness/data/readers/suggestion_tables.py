"""The tables that `harness suggest` writes and the user fills in: `suggestions-1.csv`, `suggestions-2.csv`, …"""

import os
import re
from pathlib import Path

from harness.data.readers import csv_reader
from harness.data.readers.image_index import ImageIndex
from harness.data.readers.label_table import LabelTable, select_label_columns
from harness.data.readers.layout import NONE, Layout

STEM_PREFIX = "suggestions-"
COLUMNS = ("number", "file", "label")
# Also matches a copy such as `suggestions-1 (filled).xlsx`.
_FILE_NAME = re.compile(rf"{STEM_PREFIX}([0-9]+)", re.IGNORECASE)


class SuggestionTable(LabelTable):
    """Its `rows` are those with a label, so an image that was skipped may be moved or deleted."""

    def __init__(self, path: Path, index: ImageIndex, layout: Layout) -> None:
        layout = Layout(part=NONE, exact_labels=layout.exact_labels, group=layout.group)
        super().__init__(path, path.parent, index, layout)
        select_label_columns([self], layout)
        rows = self.sheet.rows
        number_column = self.sheet.get_column(COLUMNS[0])
        names = [row[self.file_column] for row in rows.values() if number_column is None or row[number_column]]
        self.suggested_files = [os.path.normpath(path.parent / name) for name in names if name]
        """The paths as they are written, with or without a label. A row that the user added has no number."""
        self.sheet.rows = {
            number: row for number, row in rows.items() if any(row[column] for column in self.label_columns)
        }


def parse_round_number(file_name: str) -> int | None:
    return int(match[1]) if (match := _FILE_NAME.match(file_name)) else None


def list_round_files(directory: Path) -> dict[int, list[Path]]:
    """The tables, contact sheets and the user's copies of them, by round."""
    files: dict[int, list[Path]] = {}
    for name in sorted(os.listdir(directory)):
        if (round_number := parse_round_number(name)) is not None:
            files.setdefault(round_number, []).append(directory / name)
    return dict(sorted(files.items()))


def find_suggestion_tables(directory: Path) -> list[Path]:
    paths = (path for paths in list_round_files(directory).values() for path in paths)
    return [path for path in paths if path.suffix.lower() in csv_reader.SUFFIXES and path.is_file()]
