"""Decide where a user's labels come from: class directories, tables, or both."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from harness.api.dataset import Listing
from harness.data.readers import columns, csv_reader, spreadsheet
from harness.data.readers.directory import (
    has_class_directories,
    is_pool_name,
    list_entries,
    normalize_unicode,
    read_tree,
)
from harness.data.readers.group_columns import find_group_columns, read_group_columns
from harness.data.readers.image_index import ImageIndex
from harness.data.readers.label_table import LabelTable, find_table_role, select_label_columns
from harness.data.readers.layout import NONE, Layout
from harness.data.readers.parts import GENERIC_WORD, parse_role
from harness.data.readers.suggestion_tables import parse_round_number
from harness.data.readers.table_listing import build_listing, map_labels, merge_with_tree
from harness.utils.errors import InputError
from harness.utils.files import expand_user
from harness.utils.logging import logger

# Deep enough for `data/train/metadata.csv`.
MAX_TABLE_DEPTH = 2
ADD_LABELS_HINT = "Add another class directory, or a table of labels as .csv, .tsv, .xlsx or .jsonl."
_GENERIC_NAME = re.compile(rf"(?:{GENERIC_WORD}|batch|all)+")


def read_table(path: Path, layout: Layout, skip_missing: bool) -> Listing:
    """The images that one table names."""
    if layout.table:
        raise InputError(f"--layout table=… needs a directory as the data, but {path} is a table.")
    tables = [LabelTable(path, path.parent, build_index(path.parent, layout), layout)]
    select_label_columns(tables, layout)
    return _add_groups(build_listing(tables, whole_directory=False, skip_missing=skip_missing), tables, layout)


def read_directory(root: Path, index: ImageIndex, layout: Layout, skip_missing: bool) -> Listing:
    if list(layout.table) == [NONE]:
        return _read_grouped_directories(root, index, layout)
    if layout.table:
        tables = [LabelTable(_require_file(root / expand_user(name)), root, index, layout) for name in layout.table]
        select_label_columns(tables, layout)
    elif has_class_directories(root):
        return _read_beside_class_directories(root, index, layout, skip_missing)
    elif not (tables := discover_tables(root, index, layout, MAX_TABLE_DEPTH)):
        _refuse_unused_layout(root, layout)
        return _read_class_directories(root, index)
    return _add_groups(build_listing(tables, whole_directory=True, skip_missing=skip_missing), tables, layout)


def _read_beside_class_directories(root: Path, index: ImageIndex, layout: Layout, skip_missing: bool) -> Listing:
    """Several directories of images are classes, unless a table shows that they only hold batches of files."""
    has_layout = layout.overrides_tables
    try:
        tables = discover_tables(root, index, layout, 1, required=has_layout)
        rows = [row for table in tables for row in table.rows if row.exists]
    except InputError as error:
        if has_layout:
            raise
        if any(is_generic_name(entry.name) for entry in list_entries(root) if entry.is_dir()):
            raise InputError(f"{error} If the directories are the classes, pass --layout table={NONE}.") from None
        logger.warning(f"The labels come from the directories in {root.name}, and no table is used: {error}")
        return _read_grouped_directories(root, index, layout)
    pairs = [(get_class_directory(index, row.file), row.label) for row in rows if row.label]
    if rows and _agrees_with_directories(tables, index, pairs):
        return _add_groups(merge_with_tree(root, tables), tables, layout)
    if pairs and (layout.label or layout.file or layout.images or _overrides_directories(root, tables, pairs)):
        return _add_groups(build_listing(tables, whole_directory=True, skip_missing=skip_missing), tables, layout)
    if not tables:
        _refuse_unused_layout(root, layout)
    if names := ", ".join([table.name for table in tables] or [path.name for path in _find_table_files(root, 0)]):
        logger.info(f"The labels come from the directories in {root.name}. To use {names} instead, give its path.")
    return _read_grouped_directories(root, index, layout)


def _read_grouped_directories(root: Path, index: ImageIndex, layout: Layout) -> Listing:
    tables = find_group_tables(root, index, layout)
    return _add_groups(_read_class_directories(root, index), tables, layout)


def find_group_tables(root: Path, index: ImageIndex, layout: Layout) -> list[LabelTable]:
    """The tables that name images and their groups, whatever else their columns hold."""
    tables = []
    for path in filter(_has_several_columns, [*_find_table_files(root, 0), *_find_table_files(root, 1)]):
        with suppress(InputError):  # The caller has reported that the table is not used.
            table = LabelTable(path, root, index, layout)
            if find_group_columns(table, layout) and table.matched_column is not None and table.rows:
                tables.append(table)
    return tables


def _add_groups(listing: Listing, tables: Sequence[LabelTable], layout: Layout) -> Listing:
    return replace(listing, grouping=read_group_columns(tables, layout, listing))


def _overrides_directories(root: Path, tables: Sequence[LabelTable], pairs: Sequence[tuple[str | None, str]]) -> bool:
    """Whether the tables hold the classes, given (directory, label) `pairs` that disagree. Raises if it is unclear."""
    distinct_pairs = {(directory, label) for directory, label in pairs if directory is not None}
    directories = {directory for directory, _ in distinct_pairs}
    if len(distinct_pairs) == len(directories):
        return False
    if all(is_generic_name(name) or parse_role(name) for name in directories):
        return True
    stems = {_strip_numbers(name) for name in directories}
    is_numbered_series = len(stems) == 1 < len(directories) and stems != {""}
    if is_numbered_series and _has_label_header(tables):
        return True
    # Labels that each lie within one directory only subdivide its class.
    is_subdivision = len(directories) > 1 and len(distinct_pairs) == len({label for _, label in distinct_pairs})
    if not is_subdivision and _has_label_header(tables):
        raise InputError(
            f"The labels in {tables[0].name} differ from the directories in {root.name}, and either may be the "
            f"classes. Choose with --layout table={tables[0].name} or --layout table={NONE}."
        )
    return False


def _agrees_with_directories(
    tables: Sequence[LabelTable], index: ImageIndex, pairs: Sequence[tuple[str | None, str]]
) -> bool:
    """Whether the (class directory, label) `pairs` use the directories' classes, or only label other images."""
    if not pairs:
        return any(table.role or table.part_column is not None for table in tables)
    classes = sorted({name for file in index.files if (name := get_class_directory(index, file))})
    names = map_labels(tables, [label for _, label in pairs], classes)
    labels = [names[label] for _, label in pairs if names[label]]
    if 2 * sum(label in classes for label in labels) > len(labels):
        return True
    are_codes = all(map(str.isdigit, labels)) and not all(map(str.isdigit, classes))
    is_pool = (index.is_in_pool(row.file) for table in tables for row in table.rows)
    return all(is_pool) and not are_codes and (_has_label_header(tables) or bool(tables[0].layout.label))


def _has_label_header(tables: Sequence[LabelTable]) -> bool:
    """Whether a header says that the selected column holds labels, and not some other attribute."""
    return any(columns.is_label_header(table.sheet.keys[column]) for table in tables for column in table.label_columns)


def get_class_directory(index: ImageIndex, file: str) -> str | None:
    """The name of the directory that `read_tree` would take for the class of `file`."""
    directories = index.list_directories(file)
    if not directories or any(map(is_pool_name, directories[:2])):
        return None
    name = directories[1] if len(directories) > 1 and index.get_role(directories[0]) else directories[0]
    return normalize_unicode(name)


def is_generic_name(name: str) -> bool:
    """Whether a directory's name is too generic for a class, as `images` or `batch_2` is."""
    return parse_role(name) is None and bool(_GENERIC_NAME.fullmatch(_strip_numbers(name)))


def _strip_numbers(name: str) -> str:
    return re.sub(r"[\W\d_]", "", name.lower())


def discover_tables(
    root: Path, index: ImageIndex, layout: Layout, max_depth: int, required: bool = True
) -> list[LabelTable]:
    """The tables that name images, from the shallowest level that has any.

    If there is none and one is `required`, the error says why a table in `root` was not usable.
    """
    errors: list[InputError] = []
    fallback: list[LabelTable] = []
    for depth in range(max_depth + 1):
        tables, unmatched, failures = [], [], {}
        for path in filter(_has_several_columns, _find_table_files(root, depth)):
            try:
                table = LabelTable(path, root, index, layout)
            except InputError as error:
                # Ignoring a malformed `test.csv` would replace the user's split.
                if find_table_role(path.relative_to(root).as_posix()):
                    raise
                failures[path] = error
                continue
            if tuple(table.sheet.header[:3]) == spreadsheet.PREDICTION_COLUMNS:
                continue
            if table.matched_column is None:
                unmatched.append(table)
            elif not columns.is_class_list(table.sheet, table.matched_column):
                tables.append(table)
        if tables:
            for path, failure in failures.items():
                logger.warning(f"{path.name} is not used: {failure}")
            # A `test.csv` whose files are all missing must be reported too.
            tables += [table for table in unmatched if table.role and table.sheet.header == tables[0].sheet.header]
            select_label_columns(tables, layout)
            return _drop_repeated_tables(root, tables)
        if depth == 0 and required:
            errors, fallback = list(failures.values()), unmatched[:1]
    if errors:
        raise errors[0]
    if fallback:
        select_label_columns(fallback, layout)
        return fallback
    return []


def _drop_repeated_tables(root: Path, tables: Sequence[LabelTable]) -> list[LabelTable]:
    """Tables of one part that label the same images are alternatives, unless they are identical."""
    labels = {table: {row.file: row.label for row in table.rows if row.label} for table in tables}
    repeated_tables = set()
    for first, second in combinations(tables, 2):
        are_two_parts = first.role and second.role and first.role != second.role
        if are_two_parts or labels[first].keys().isdisjoint(labels[second]):
            continue
        if [row[2:] for row in first.rows] != [row[2:] for row in second.rows]:
            raise InputError(
                f"{root} holds several tables: {', '.join(table.name for table in tables if labels[table])}. "
                "Choose with --layout table=FILE, repeated for each table to use."
            )
        repeated_tables.add(second)
    return [
        table
        for table in tables
        if table not in repeated_tables and (table.label_columns or table.role or table.part_column is not None)
    ]


def _find_table_files(directory: Path, depth: int) -> Iterator[Path]:
    """The tables exactly `depth` levels below `directory`."""
    for entry in list_entries(directory):
        if depth and entry.is_dir():
            yield from _find_table_files(Path(entry.path), depth - 1)
        elif not depth and _may_hold_labels(entry):
            yield Path(entry.path)


def _may_hold_labels(entry: os.DirEntry[str]) -> bool:
    """Not a workbook's lock file, a competition's placeholder labels, or what `harness predict` wrote.

    The tables of `harness suggest` are read separately.
    """
    name = entry.name.lower()
    if parse_round_number(name) is not None:
        return False
    if not name.endswith(csv_reader.SUFFIXES) or name.startswith("~$") or "submission" in name or not entry.is_file():
        return False
    with open(entry.path, "rb") as file:
        return not spreadsheet.is_predictions_file(file)


def _has_several_columns(path: Path) -> bool:
    """A list of ids or class names has no labels, and pandas would take one of its letters for the separator."""
    with path.open("rb") as file:
        return path.suffix.lower() not in csv_reader.SEPARATORS or bool(re.search(rb"[,;\t|]", file.read(1 << 16)))


def _read_class_directories(root: Path, index: ImageIndex) -> Listing:
    listing = read_tree(root, index.loose_pool_files)
    if len(listing.classes) == 1:
        directories = [os.path.dirname(str(sample.image)) for sample in listing.samples if sample.label is not None]
        inner_directory = Path(os.path.commonpath(directories))
        raise InputError(
            f"{root.name} has only one class, {listing.classes[0]!r}, with {len(directories)} images. "
            + (
                f"If the classes are in {inner_directory}, give that path."
                if has_class_directories(inner_directory)
                else ADD_LABELS_HINT
            )
        )
    return listing


def build_index(root: Path, layout: Layout) -> ImageIndex:
    directory = Path(os.path.normpath(root / expand_user(layout.images))) if layout.images else root
    if not directory.is_dir():
        raise InputError(f"--layout images={layout.images}: {directory} is not a directory.")
    return ImageIndex(directory)


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"--layout table=…: {path} does not exist.")
    return Path(os.path.normpath(path))


def _refuse_unused_layout(root: Path, layout: Layout) -> None:
    if layout.overrides_tables:
        raise InputError(f"--layout applies to tables of labels, and {root} has none.")
