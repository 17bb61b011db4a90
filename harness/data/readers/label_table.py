"""Tables of file names and labels, as rows that name existing files."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from harness.data.readers import columns, directory
from harness.data.readers.image_index import ImageIndex
from harness.data.readers.layout import NONE, Layout
from harness.data.readers.parts import find_role, parse_role
from harness.utils.errors import InputError


class Row(NamedTuple):
    table: str
    number: int
    file: str
    exists: bool
    label: str
    role: str | None
    """`None` if neither a column nor the table's path names a part."""


class LabelTable:
    """One table, and its selected columns. `select_label_columns` sets `label_columns` for a set of tables."""

    def __init__(self, path: Path, root: Path, index: ImageIndex, layout: Layout) -> None:
        self.sheet, self.index, self.layout = columns.Sheet(path), index, layout
        self.name = Path(os.path.relpath(path, root)).as_posix()
        self.role = None if layout.part == NONE else find_table_role(self.name)
        self.base_directory = index.root if layout.images else path.parent
        # A table inside `train/` must not match a file of the same name in `test/`.
        is_local = self.base_directory != index.root and any(directory.list_image_files(self.base_directory))
        self._scope = os.path.join(self.base_directory, "") if is_local else ""
        self.label_columns: list[int] = []
        if (file_column := columns.find_file_in_header(self.sheet, self._find_files)) is not None:
            self.sheet.insert_header(file_column)

    @cached_property
    def matched_column(self) -> int | None:
        """The column of files, if its values name any existing image."""
        if self.layout.file is None:
            return columns.find_file_column(self.sheet, self._find_files)
        column = self.sheet.get_column(self.layout.file)
        return column if column is not None and any(map(self._find_files, self.sheet.get_values(column))) else None

    @cached_property
    def file_column(self) -> int:
        """Falls back on the header, so that the error can name the missing files."""
        sheet = self.sheet
        if self.matched_column is not None:
            return self.matched_column
        if self.layout.file is not None:
            return sheet.require_column(self.layout.file)
        for key in columns.FILE_HEADERS:
            if key in sheet.keys:
                return sheet.keys.index(key)
        if any(key in columns.LABEL_HEADERS for key in sheet.keys):
            raise InputError(
                f"No column of {sheet.path} names an image under {self.index.root}. "
                "Give the images' directory with --layout images=DIRECTORY."
            )
        raise columns.build_header_error(sheet)

    @cached_property
    def part_column(self) -> int | None:
        if self.layout.part is None:
            column = columns.find_part_column(self.sheet, self.file_column)
            return None if column in map(self.sheet.get_column, self.layout.label) else column
        return None if self.layout.part == NONE else self.sheet.get_column(self.layout.part)

    @property
    def other_columns(self) -> list[int]:
        group_column = self.sheet.get_column(self.layout.group_column) if self.layout.group_column else None
        reserved = (self.file_column, self.part_column, group_column)
        return [column for column in range(len(self.sheet.keys)) if column not in reserved]

    @cached_property
    def rows(self) -> list[Row]:
        rows = []
        for number, cells in self.sheet.rows.items():
            name = cells[self.file_column]
            label = columns.read_label(self.sheet, number, self.label_columns)
            if name:
                role = self._read_role(number)
                rows.append(Row(self.name, number, name, False, "" if role == "unlabeled" else label, role))
            elif label:
                raise InputError(f"{self.sheet.path}, row {number}: the label {label!r} has no file name.")
        return self._resolve_files(rows)

    def describe_columns(self) -> str:
        description = f"files in {self.sheet.format_columns([self.file_column])}"
        if len(self.label_columns) == 1:
            description += f", labels in {self.sheet.format_columns(self.label_columns)}"
        elif self.label_columns:
            description += f", labels in the one-hot columns {self.sheet.format_columns(self.label_columns)}"
        if self.part_column is not None:
            description += f", parts in {self.sheet.format_columns([self.part_column])}"
        return description

    def _read_role(self, row_number: int) -> str | None:
        if self.part_column is None:
            return self.role
        value = self.sheet.rows[row_number][self.part_column]
        if not value:
            return self.role or "train"
        if (role := columns.parse_part(self.sheet.keys[self.part_column], value)) is None:
            raise InputError(
                f"{self.sheet.path}, row {row_number}: the split is {value!r}. Use train, val, test or unlabeled, "
                f"or ignore the column with --layout part={NONE}."
            )
        # `train.csv` and `test.csv` may both have a column such as `is_valid`.
        return "test" if self.role == "test" and role == "train" else role

    def _find_files(self, name: str) -> list[str]:
        matches = self.index.find_files(name, self.base_directory)
        return [file for file in matches if file.startswith(self._scope) or name.startswith("..") or file == name]

    def _resolve_files(self, rows: Sequence[Row]) -> list[Row]:
        """Replace each name with its file."""
        matches = [self._find_files(row.file) for row in rows]
        if any(len(files) > 1 for files in matches):
            matches = self._disambiguate(rows, matches)
        resolved = []
        for row, files in zip(rows, matches, strict=True):
            if len(files) > 1:
                raise InputError(
                    f"{self.sheet.path}, row {row.number}: {row.file!r} matches {len(files)} files: "
                    f"{', '.join(files[:5])}. Write the full path, or choose with --layout images=DIRECTORY."
                )
            expected = os.path.normpath(os.path.join(self.base_directory, row.file.replace("\\", "/")))
            resolved.append(row._replace(file=files[0] if files else expected, exists=bool(files)))
        return resolved

    def _disambiguate(self, rows: Sequence[Row], matches: list[list[str]]) -> list[list[str]]:
        """Tell files of one name apart by the directory of the pool, or of the row's part or label."""
        index = self.index

        def is_in_class(row: Row, file: str) -> bool:
            return row.label in index.list_directories(file)

        # Beside class directories, a table whose every name is also in `unlabeled/` adds labels for the pool.
        in_pool = [list(filter(index.is_in_pool, files)) for files in matches]
        has_classes = any(is_in_class(row, file) for row, files in zip(rows, matches, strict=True) for file in files)
        if has_classes and all(in_pool) and len({row.file for row in rows}) == len(rows):
            return in_pool
        roles = {
            file: "unlabeled" if index.is_in_pool(file) else find_directory_role(index, file) or "train"
            for files in matches
            for file in files
        }
        present_roles = set(roles.values())
        matches = _filter_matches(
            rows, matches, lambda row, file: roles[file] == (row.role if row.role in present_roles else "train")
        )
        return _filter_matches(rows, matches, is_in_class)


def select_label_columns(tables: Sequence[LabelTable], layout: Layout) -> None:
    """Choose across all tables, so that a `test.csv` without labels does not have another column taken for them."""
    if layout.part not in (None, NONE) and all(table.part_column is None for table in tables):
        tables[0].sheet.require_column(str(layout.part))
    for table in tables:
        if layout.label:
            table.label_columns = [column for column in map(table.sheet.get_column, layout.label) if column is not None]
        else:
            table.label_columns = columns.find_label_columns(table.sheet, table.other_columns)
    for name in layout.label:
        if all(table.sheet.get_column(name) is None for table in tables):
            tables[0].sheet.require_column(name)
    if not any(table.label_columns for table in tables):
        for table in [table for table in tables if table.role == "train"] or tables:
            table.label_columns = columns.infer_label_column(table.sheet, table.other_columns)
    headers = dict.fromkeys(table.sheet.header[column] for table in tables for column in table.label_columns)
    for table in tables:
        shared_columns = [column for column in map(table.sheet.get_column, headers) if column is not None]
        if not table.label_columns and len(shared_columns) == len(headers):
            table.label_columns = shared_columns


def find_table_role(name: str) -> str | None:
    """The part that a relative path such as `test_labels.csv` or `valid/_classes.csv` names."""
    *directories, file_name = name.split("/")
    role = find_role(os.path.splitext(file_name)[0]) or next(filter(None, map(parse_role, directories)), None)
    return None if role == "unlabeled" else role


def find_directory_role(index: ImageIndex, file: str, label: str = "") -> str | None:
    """The part that a directory above `file` names. A directory named like `label` is a class."""
    roles = (index.get_role(name) for name in index.list_directories(file) if name.lower() != label.lower())
    return next((role for role in roles if role not in (None, "unlabeled")), None)


def _filter_matches(
    rows: Sequence[Row], matches: list[list[str]], accept: Callable[[Row, str], bool]
) -> list[list[str]]:
    """Filter every row or none, so that a missing `train/7.png` does not fall back on `test/7.png`."""
    filtered_matches = [[file for file in files if accept(row, file)] for row, files in zip(rows, matches, strict=True)]
    pairs = list(zip(matches, filtered_matches, strict=True))
    resolved_count = sum(0 < len(after) < len(before) for before, after in pairs)
    emptied_count = sum(len(after) == 0 < len(before) for before, after in pairs)
    return filtered_matches if resolved_count > emptied_count else matches
