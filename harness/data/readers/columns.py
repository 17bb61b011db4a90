"""Find a table's header, and its columns of files, labels and parts."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.data.readers import csv_reader, directory, spreadsheet
from harness.data.readers.layout import NONE
from harness.data.readers.parts import ROLE_ALIASES, find_role, parse_role
from harness.utils.errors import InputError, build_unknown_name_error

# In order of preference. Headers are compared without their case, spaces and punctuation.
FILE_HEADERS = ("filepath", "imagepath", "path", "file", "filename", "image", "imagename", "img", "photo", "imageid")
LABEL_HEADERS = ("label", "labels", "class", "classname", "category")
# Without an order of preference: a table that has two of these is ambiguous.
OTHER_LABEL_HEADERS = re.compile(
    r"(?:label|class|category)(?:id|idx|index|name)|target|choices?|classes|classification|groundtruth|species|breed"
    r"|diagnosis|dx"
)
PART_HEADERS = ("split", "set", "subset", "part", "partition", "dataset", "datasplit", "usage", "phase", "stage")
GROUP_HEADERS = re.compile(
    r"(?:id|source)?(?:patient|subj(?:ect)?|participant|case|video|group|lesion)s?"
    r"(?:u?u?id|idx|index|no|nr|num|number|name|code|key|identifier|file|filename)?"
)
INDEX_HEADERS = re.compile(r"(?:unnamed\d+|index|idx|row|no|nr)?")
METADATA_HEADERS = re.compile(
    r".*(?:id|date|time|timestamp)|(?:created|updated)(?:at|by)|annotator|author|width|height|size|confidence|score"
    r"|notes?|comments?|caption|text|url|licen[cs]e|source|fold|" + GROUP_HEADERS.pattern
)
# Unlike `stage` or `phase`, these rarely name a property of the image.
NUMBERED_PART_HEADERS = ("set", "subset", "partition", "datasplit")
PART_NUMBER_SETS = ({"0", "1"}, {"1", "2"}, {"0", "1", "2"}, {"1", "2", "3"})
PART_ALIASES = ROLE_ALIASES | {"tr": "train", "trn": "train", "va": "val", "te": "test", "tst": "test"}
# `pandas.get_dummies` writes the class `cat` of the column `label` as `label_cat`.
_DUMMY_PREFIX = re.compile(rf"^(?:{'|'.join(LABEL_HEADERS)}|target)_(?=.)", re.IGNORECASE)
TRUE_VALUES = ("1", "1.0", "1,0", "true", "yes", "x")
FALSE_VALUES = ("0", "0.0", "0,0", "false", "no", "")
MAX_HEADER_ROW = 50
SAMPLE_ROW_COUNT = 200
MIN_UNIQUE_FRACTION = 0.75

FileFinder = Callable[[str], list[str]]


class Sheet:
    """A table's header, and the non-empty rows below it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        table = csv_reader.read_cells(path)
        if not any(map(any, table)):
            raise InputError(f"{path} is empty.")
        header_index = _find_header_index(table)
        self.header = table[header_index]
        self.keys = [normalize_header(cell) for cell in self.header]
        # JSON Lines has no header line.
        self._header_number = header_index + (0 if path.suffix.lower() == csv_reader.JSON_LINES else 1)
        self.rows = {
            number: [spreadsheet.unescape_cell(cell) for cell in row]
            for number, row in enumerate(table[header_index + 1 :], self._header_number + 1)
            if any(row) and row != self.header
        }

    def insert_header(self, file_column: int) -> None:
        """For a table that has no header: `header` becomes the first row, and the columns are numbered."""
        self.rows = {self._header_number: [spreadsheet.unescape_cell(cell) for cell in self.header], **self.rows}
        self.header = [f"column {number}" for number in range(1, len(self.header) + 1)]
        if len(self.header) == 2:
            self.header[1 - file_column] = "label"
        self.keys = [normalize_header(cell) for cell in self.header]

    def get_values(self, column: int) -> list[str]:
        return [row[column] for row in self.rows.values()]

    def get_column(self, name: str) -> int | None:
        """The column with this header, compared exactly and then normalized."""
        if name in self.header:
            return self.header.index(name)
        return self.keys.index(key) if (key := normalize_header(name)) and key in self.keys else None

    def require_column(self, name: str) -> int:
        if (column := self.get_column(name)) is None:
            raise build_unknown_name_error(f"column of {self.path.name}", name, filter(None, self.header))
        return column

    def format_columns(self, columns: Sequence[int]) -> str:
        names = [repr(self.header[column]) for column in columns]
        return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def find_file_in_header(sheet: Sheet, find_files: FileFinder) -> int | None:
    """The column whose header names an image, which shows that the table's first row is data."""
    if any(key in FILE_HEADERS or is_label_header(key) for key in sheet.keys):
        return None
    for column, cell in enumerate(sheet.header):
        if _has_image_suffix(cell):
            return column
    for column, cell in enumerate(sheet.header):
        values = sheet.get_values(column)[:SAMPLE_ROW_COUNT]
        if cell and _is_mostly_unique(values) and find_files(cell) and any(map(find_files, filter(None, values))):
            return column
    return None


def find_file_column(sheet: Sheet, find_files: FileFinder) -> int | None:
    """The column whose values name existing images, if any."""
    rows = list(sheet.rows.values())
    rows = rows[:: max(1, len(rows) // SAMPLE_ROW_COUNT)]

    def match_column(column: int) -> list[tuple[str, ...]]:
        return [tuple(find_files(row[column])) if row[column] else () for row in rows]

    def has_extensions(column: int) -> bool:
        return any(_has_image_suffix(row[column]) for row in rows)

    named_columns = [sheet.keys.index(key) for key in FILE_HEADERS if key in sheet.keys]
    for column in named_columns:
        if (has_extensions(column) or len(named_columns) == 1) and any(match_column(column)):
            return column
    # Row numbers and numeric labels also match files such as `0.png`. The former rank last; the latter repeat.
    matches = {
        column: match_column(column)
        for column, key in enumerate(sheet.keys)
        if has_extensions(column) or (key not in LABEL_HEADERS and _is_mostly_unique([row[column] for row in rows]))
    }
    counts = {column: len(set(files) - {()}) for column, files in matches.items()}
    ranks = {
        column: (has_extensions(column), column in named_columns, not INDEX_HEADERS.fullmatch(sheet.keys[column]))
        for column, count in counts.items()
        if 2 * count > max(counts.values())
    }
    best_columns = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if any(matches[column] != matches[best_columns[0]] for column in best_columns):
        raise InputError(
            f"Several columns of {sheet.path.name} name images: {sheet.format_columns(best_columns)}. "
            "Choose one with --layout file=COLUMN."
        )
    return best_columns[0] if best_columns else None


def find_part_column(sheet: Sheet, file_column: int) -> int | None:
    """A column with a part's header and some part names, or with part names alone."""
    if "split" in sheet.keys:
        return sheet.keys.index("split")
    matches = []
    for column, key in enumerate(sheet.keys):
        if column == file_column or key in LABEL_HEADERS or (parse_role(key) and _is_binary(sheet, column)):
            continue
        roles = {parse_part(key, value) for value in set(sheet.get_values(column)) if value}
        if roles & {"val", "test"} and (key in PART_HEADERS or ("train" in roles and None not in roles)):
            matches.append(column)
    if len(matches) > 1:
        raise InputError(
            f"Several columns of {sheet.path.name} name parts: {sheet.format_columns(matches)}. "
            f"Choose one with --layout part=COLUMN, or part={NONE}."
        )
    if matches:
        return matches[0]
    for column, key in enumerate(sheet.keys):
        if key in NUMBERED_PART_HEADERS and set(sheet.get_values(column)) in PART_NUMBER_SETS:
            raise InputError(
                f"The column {sheet.format_columns([column])} of {sheet.path.name} numbers its parts, so the test part "
                f"is unknown. Replace the numbers with train, val and test, or pass --layout part={NONE}."
            )
    return None


def parse_part(key: str, value: str) -> str | None:
    """The role of a cell in the column with the normalized header `key`, such as `split` or `isvalid`."""
    role = parse_role(key.removeprefix("is"))
    if role and value.lower() in TRUE_VALUES + FALSE_VALUES:
        return role if value.lower() in TRUE_VALUES else "test" if role == "train" else "train"
    is_part_header = key in PART_HEADERS
    return parse_role(value) or PART_ALIASES.get(value.lower()) or (find_role(value) if is_part_header else None)


def find_label_columns(sheet: Sheet, candidates: Sequence[int]) -> list[int]:
    """The column with a label's header, or one-hot columns; empty if there is neither."""
    for key in LABEL_HEADERS:
        if key in sheet.keys and sheet.keys.index(key) in candidates:
            # Among one-hot columns, `label` is the name of a class.
            is_one_hot = len(candidates) > 2 and _is_one_hot(sheet, candidates)
            return list(candidates) if is_one_hot else [sheet.keys.index(key)]
    candidates = _drop_index_columns(sheet, candidates)
    named_columns = [column for column in candidates if OTHER_LABEL_HEADERS.fullmatch(sheet.keys[column])]
    binary_columns = [column for column in candidates if _is_binary(sheet, column)]
    if len(binary_columns) >= 2 and set(named_columns) <= set(binary_columns):
        totals = {sum(row[column].lower() in TRUE_VALUES for column in binary_columns) for row in sheet.rows.values()}
        # Beside another plausible column, 0/1 columns may be flags, such as `is_blurry`.
        other_columns = set(_drop_metadata_columns(sheet, candidates)) - set(binary_columns)
        if totals == {1} or (max(totals, default=0) > 0 and not other_columns and not named_columns):
            return binary_columns
    if len(named_columns) > 1:
        raise _build_label_error(sheet, named_columns)
    return named_columns


def infer_label_column(sheet: Sheet, candidates: Sequence[int]) -> list[int]:
    """The only column that could hold labels, where no header says so."""
    candidates = [column for column in candidates if sheet.keys[column] and not sheet.keys[column].startswith("pred")]
    if len(candidates) <= 1:
        return candidates
    plausible = _drop_metadata_columns(sheet, _drop_index_columns(sheet, candidates))
    if len(plausible) != 1:
        raise _build_label_error(sheet, plausible or candidates)
    return plausible


def is_class_list(sheet: Sheet, file_column: int) -> bool:
    """Whether the sheet numbers classes (`0,cat`, `1,dog`), and matches `0.png` and `1.png` only by accident."""
    ids = sheet.get_values(file_column)
    is_enumeration = any(ids == [str(start + index) for index in range(len(ids))] for start in (0, 1))
    has_repeats = any(len(set(sheet.get_values(column))) < len(ids) for column in range(len(sheet.keys)))
    return is_enumeration and not has_repeats and sheet.keys[file_column] not in FILE_HEADERS


def is_label_header(key: str) -> bool:
    return key in LABEL_HEADERS or bool(OTHER_LABEL_HEADERS.fullmatch(key))


def read_label(sheet: Sheet, row_number: int, columns: Sequence[int]) -> str:
    row = sheet.rows[row_number]
    if len(columns) == 1:
        labels = csv_reader.parse_list(row[columns[0]])
    else:
        if invalid_columns := [column for column in columns if row[column].lower() not in TRUE_VALUES + FALSE_VALUES]:
            raise InputError(
                f"{sheet.path}, row {row_number}: expected 0 or 1 in {sheet.format_columns(invalid_columns)}."
            )
        labels = [sheet.header[column] for column in columns if row[column].lower() in TRUE_VALUES]
        if all(_DUMMY_PREFIX.match(sheet.header[column]) for column in columns):
            labels = [_DUMMY_PREFIX.sub("", label) for label in labels]
    if len(labels) > 1:
        raise InputError(
            f"{sheet.path}, row {row_number} has the labels {', '.join(map(repr, labels))}. Multi-label data is not "
            "supported: keep one label for each image, or choose a column with --layout label=COLUMN."
        )
    return directory.normalize_unicode(labels[0]) if labels else ""


def build_header_error(sheet: Sheet) -> InputError:
    subject = f"The first sheet of {sheet.path}" if sheet.path.suffix.lower() in csv_reader.WORKBOOKS else sheet.path
    return InputError(
        f"{subject} needs a header that names the columns `file` and `label`, with no title above it, "
        f"but it starts with {sheet.header[:8]}."
        + (f" {csv_reader.HEADER_COMMA_HINT}" if ";" in "".join(sheet.header) else "")
    )


def _build_label_error(sheet: Sheet, columns: Sequence[int]) -> InputError:
    return InputError(
        f"Cannot tell which column of {sheet.path.name} holds the labels: {sheet.format_columns(columns)}. "
        "Choose one with --layout label=COLUMN."
    )


def _find_header_index(table: Sequence[Sequence[str]]) -> int:
    """Above the first file name, the row with the most known headers; then the widest, since a title is narrow."""
    ranks: dict[int, tuple[int, int]] = {}
    for index, row in enumerate(table):
        if len(ranks) == MAX_HEADER_ROW or (ranks and any(map(_has_image_suffix, row))):
            break
        if any(row):
            keys = set(map(normalize_header, row))
            known_count = sum(not keys.isdisjoint(headers) for headers in (FILE_HEADERS, LABEL_HEADERS))
            ranks[index] = known_count, max(column for column, cell in enumerate(row) if cell)
            if known_count == 2:
                break
    return max(ranks, key=ranks.__getitem__)


def _is_mostly_unique(values: Sequence[str]) -> bool:
    return len(set(values) - {""}) > MIN_UNIQUE_FRACTION * sum(map(bool, values))


def _has_image_suffix(cell: str) -> bool:
    return cell.lower().endswith(directory.IMAGE_SUFFIXES)


def _is_binary(sheet: Sheet, column: int) -> bool:
    values = {value.lower() for value in sheet.get_values(column)}
    return values != {""} and values <= {*TRUE_VALUES, *FALSE_VALUES}


def _is_one_hot(sheet: Sheet, columns: Sequence[int]) -> bool:
    if not all(_is_binary(sheet, column) for column in columns):
        return False
    return all(sum(row[column].lower() in TRUE_VALUES for column in columns) == 1 for row in sheet.rows.values())


def _drop_index_columns(sheet: Sheet, columns: Sequence[int]) -> list[int]:
    return [
        column
        for column in columns
        if not INDEX_HEADERS.fullmatch(sheet.keys[column]) or (sheet.header[column] and _is_binary(sheet, column))
    ]


def _drop_metadata_columns(sheet: Sheet, columns: Sequence[int]) -> list[int]:
    """Also drops columns that cannot hold classes: those with one value, or with none repeated."""
    value_counts = {column: len(set(sheet.get_values(column))) for column in columns}
    return [
        column
        for column in columns
        if not METADATA_HEADERS.fullmatch(sheet.keys[column]) and 1 < value_counts[column] < len(sheet.rows)
    ]


def normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()
