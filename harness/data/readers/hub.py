"""Hugging Face image data sets, by name or as Parquet files."""

import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import batched, chain
from pathlib import Path
from typing import Any

lazy import datasets
lazy from huggingface_hub.errors import LocalEntryNotFoundError

from harness.api.dataset import Grouping, Listing, Sample
from harness.data.readers.columns import GROUP_HEADERS, normalize_header
from harness.data.readers.directory import find_first_role, normalize_unicode
from harness.data.readers.group_columns import describe_group_columns, is_group_column, parse_group
from harness.data.readers.layout import NONE
from harness.data.readers.row_assignment import assign_rows
from harness.utils.errors import InputError, build_unknown_name_error, report_download_failure
from harness.utils.files import get_user_cache_directory, report_write_errors
from harness.utils.logging import logger

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


def read_hub(repository: str, config: str | None, group: str | None = None) -> Listing:
    _require_hub_extra()
    with report_download_failure(
        f"hf:{repository}", "Download its Parquet files manually and give their directory to --data."
    ):
        try:
            splits = datasets.load_dataset(repository, config)
        except (FileNotFoundError, ValueError, RuntimeError) as error:
            if connection_error := _find_connection_error(error):
                raise connection_error from None
            raise InputError(f"Cannot load hf:{repository}: {_format_single_line(error)}") from None
    return _build_listing(
        f"hf:{repository}", [(name, find_first_role(name), table) for name, table in splits.items()], group
    )


def _find_connection_error(error: BaseException | None) -> BaseException | None:
    """`datasets` reports a dropped connection as a missing data set, with the Hub's error only in `__context__`."""
    while error is not None and not isinstance(error, LocalEntryNotFoundError):
        error = error.__context__
    return error


def list_parquet_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    files = path.rglob("*.parquet")
    return sorted(file for file in files if not any(part[0] == "." for part in file.relative_to(path).parts))


def read_parquet(path: Path, group: str | None = None) -> Listing:
    """A file's part is named in its path, as in `test-00000.parquet` or `test/0.parquet`. Otherwise it is `train`."""
    _require_hub_extra()
    tables, cache_directory = [], str(get_user_cache_directory("parquet"))
    for file in list_parquet_files(path):
        role = find_first_role(str(file.relative_to(path))) or "train"
        try:
            with report_write_errors(Path(cache_directory)):
                table = datasets.Dataset.from_parquet(glob.escape(str(file)), split=role, cache_dir=cache_directory)
        except (ValueError, datasets.exceptions.DatasetsError) as error:
            raise InputError(
                f"{file} cannot be read as Parquet: {_format_single_line(error.__cause__ or error)}"
            ) from None
        tables.append((file.name, role, table))
    return _build_listing(str(path), tables, group)


def _require_hub_extra() -> None:
    if not find_spec("datasets"):
        raise InputError(
            "Hugging Face and Parquet data need the extra `hub`. In the harness's source directory, "
            "run: pip install '.[hub]'"
        )


def _build_listing(title: str, tables: Sequence[tuple[str, str | None, Any]], group: str | None) -> Listing:
    """As for a directory: classes are sorted by name, and validation images are the default test part."""
    if unknown_splits := [name for name, role, _ in tables if role is None]:
        logger.warning(f"These splits of {title} have no known role and are skipped: {', '.join(unknown_splits)}.")
    used_tables = [table for _, role, table in tables if role]
    roles = [role for _, role, table in tables if role for _ in range(len(table))]
    class_names = [
        name
        for _, role, table in tables
        if role
        for name in ([None] * len(table) if role == "unlabeled" else _read_labels(title, table))
    ]

    def iterate_all_images() -> Iterator[Any]:
        return chain.from_iterable([iterate_images(title, table) for table in used_tables])

    images = iterate_all_images()
    classes, assignments = assign_rows(title, roles, class_names)
    samples = (Sample(image, *assignment) for image, assignment in zip(images, assignments, strict=True) if assignment)
    source, members = list_group_members(title, used_tables, class_names, group)
    grouping = Grouping(source, pair_images_with_groups(iterate_all_images(), members)) if source else None
    return Listing(classes, samples, grouping=grouping)


def list_group_members(
    title: str, tables: Sequence[Any], row_labels: Sequence[str | None], group: str | None
) -> tuple[str, list[tuple[int, str]]]:
    """The source of the groups, empty without any, and pairs of a row index and its group.

    `group` is a column, `none`, or `None` to choose the columns by their headers.
    """
    if group == NONE:
        return "", []
    headers = list(dict.fromkeys(header for table in tables for header in table.features))
    keys = {header: normalize_header(header) for header in headers}
    if group and normalize_header(group) not in keys.values():
        raise build_unknown_name_error(f"column of {title}", group, headers)
    columns: dict[str, list[object]] = {}
    for header, key in keys.items():
        if key == normalize_header(group) if group else GROUP_HEADERS.fullmatch(key):
            if not all(
                isinstance(table.features.get(header), datasets.Value | datasets.ClassLabel | None) for table in tables
            ):
                continue
            cells = [
                cell
                for table in tables
                for cell in (_read_column(table, header) if header in table.features else [None] * len(table))
            ]
            if group or is_group_column(key, zip(row_labels, cells, strict=True)):
                columns[header] = cells
    members = [
        (index, name)
        for header, cells in columns.items()
        for index, cell in enumerate(cells)
        if (name := parse_group(keys[header], cell))
    ]
    return describe_group_columns(list(columns)) if columns else "", members


def pair_images_with_groups[T](images: Iterable[T], members: Iterable[tuple[int, str]]) -> Iterator[tuple[T, str]]:
    """`members` with each row index replaced by its image. `images` is read once, in order."""
    groups_by_row: dict[int, list[str]] = {}
    for index, group in members:
        groups_by_row.setdefault(index, []).append(group)
    return ((image, group) for index, image in enumerate(images) for group in groups_by_row.get(index, ()))


def iterate_images(title: str, table: Any, indices: Sequence[int] | None = None) -> Iterator[Any]:
    """Undecoded, so that an image gets the id that it has as a file.

    `indices` selects rows of a table in memory, whose image column may also hold arrays or paths.
    """
    columns = [
        name
        for name, feature in table.features.items()
        if isinstance(feature, datasets.Image) or (isinstance(feature, Mapping) and "bytes" in feature)
    ]
    other_columns = [] if indices is None else [name for name in IMAGE_COLUMNS if name in table.features]
    column = _select_column(title, table, "image", columns or other_columns, IMAGE_COLUMNS)
    rows = table.select_columns(column).with_format("arrow" if columns else "numpy")
    batches = (rows[list(batch)][column] for batch in batched(range(len(table)) if indices is None else indices, 32))  # noqa: B911
    if not columns:
        return chain.from_iterable(batches)
    return (_read_image_cell(cell or {}) for batch in batches for cell in batch.to_pylist())


def _read_image_cell(cell: Mapping[str, Any]) -> str | bytes:
    path = cell.get("path") or ""
    # `datasets` may delete the file later, so read its bytes.
    return cell.get("bytes") or (Path(path).read_bytes() if Path(path).is_file() else path or b"")


def _read_column(table: Any, column: str) -> list[Any]:
    """Unlike `table.data`, this follows the row order that `shuffle`, `select` and `filter` leave."""
    return table.select_columns(column).with_format("arrow")[:][column].to_pylist()


def read_label_column(title: str, table: Any) -> tuple[list[Any], list[str] | None]:
    """The values, and the class names if it is a `ClassLabel`."""
    class_label_columns = [name for name, feature in table.features.items() if isinstance(feature, datasets.ClassLabel)]
    column = _select_column(
        title,
        table,
        "label",
        class_label_columns or [name for name in LABEL_COLUMNS if name in table.features],
        LABEL_COLUMNS,
    )
    values = _read_column(table, column)
    if not all(isinstance(value, int | str | None) for value in values):
        raise InputError(f"The column {column!r} of {title} must hold one class name or number for each image.")
    return values, getattr(table.features[column], "names", None)


def _read_labels(title: str, table: Any) -> list[str | None]:
    values, names = read_label_column(title, table)
    return [
        None if value in (None, -1, "") else normalize_unicode(names[value] if names else str(value))
        for value in values
    ]


def _select_column(title: str, table: Any, kind: str, columns: Sequence[str], default_names: Sequence[str]) -> str:
    matches = columns if len(columns) == 1 else [name for name in default_names if name in columns]
    if not matches:
        raise InputError(f"Cannot tell which column of {title} is the {kind}: {', '.join(table.features)}.")
    return matches[0]


def _format_single_line(error: BaseException) -> str:
    return " ".join(str(error).split())
