"""Find the columns of a user's tables that name groups of images, such as `patient_id`."""

import re
from collections.abc import Iterable, Sequence

from harness.api.dataset import Grouping, Listing
from harness.data.readers.columns import GROUP_HEADERS
from harness.data.readers.label_table import LabelTable
from harness.data.readers.layout import NONE, SUBDIRECTORIES, Layout

AMBIGUOUS_HEADERS = re.compile(r"(?:group|subject|case)s?(?:name)?")
MISSING_VALUES = frozenset({"", "nan", "na", "n/a", "<na>", "#n/a", "none", "null", "unknown", "-", "?", "-1"})


def read_group_columns(tables: Sequence[LabelTable], layout: Layout, listing: Listing) -> Grouping | None:
    """Several columns all apply: two images that share a value in any of them are in one group."""
    if layout.group in (NONE, SUBDIRECTORIES) or not tables:
        return None
    if layout.group and all(table.sheet.get_column(layout.group) is None for table in tables):
        tables[0].sheet.require_column(layout.group)
    labels = {str(sample.image): sample.label for sample in listing.samples}
    headers: dict[str, str] = {}
    cells: dict[str, list[tuple[str, str]]] = {}
    for table in tables:
        for column in find_group_columns(table, layout):
            key = table.sheet.keys[column]
            headers.setdefault(key, table.sheet.header[column])
            rows = (row for row in table.rows if row.file in labels)
            cells.setdefault(key, []).extend((row.file, table.sheet.rows[row.number][column]) for row in rows)
    keys = [
        key
        for key in cells
        if layout.group or is_group_column(key, [(labels[file], cell) for file, cell in cells[key]])
    ]
    members = [(file, group) for key in keys for file, cell in cells[key] if (group := parse_group(key, cell))]
    return Grouping(describe_group_columns([headers[key] for key in keys]), members) if keys else None


def find_group_columns(table: LabelTable, layout: Layout) -> list[int]:
    if layout.group:
        return [column for column in [table.sheet.get_column(layout.group)] if column is not None]
    candidates = [column for column in table.other_columns if column not in table.label_columns]
    return [column for column in candidates if GROUP_HEADERS.fullmatch(table.sheet.keys[column])]


def describe_group_columns(headers: Sequence[str]) -> str:
    return f"the column{'s' * (len(headers) > 1)} {' and '.join(map(repr, headers))}"


def parse_group(key: str, cell: object) -> str | None:
    """The group that a cell names in the column with the normalized header `key`."""
    # pandas writes `7.0` for `7` in a column that has an empty cell.
    value = re.sub(r"^(-?\d+)\.0$", r"\1", str(cell)).casefold()
    return None if value in MISSING_VALUES else f"{key}={value}"


def is_group_column(key: str, cells: Iterable[tuple[object, object]]) -> bool:
    """Whether a column with a group's header does name groups, given each row's label and cell.

    A column headed only `group`, `subject` or `case` may repeat the label, or name a category of classes.
    """
    pairs = {(label, group) for label, cell in cells if label is not None and (group := parse_group(key, cell))}
    return len(pairs) > (len({label for label, _ in pairs}) if AMBIGUOUS_HEADERS.fullmatch(key) else 0)
