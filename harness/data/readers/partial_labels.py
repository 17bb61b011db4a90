"""Read a directory that is being labeled with `harness suggest`. It may have any number of labels, or none."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.api.dataset import Grouping, Listing, Part, Sample, Skipped
from harness.data.readers import columns, label_sources, table_listing
from harness.data.readers.directory import check_class_count, has_class_directories, skip_unsupported_heic
from harness.data.readers.group_columns import find_group_columns, read_group_columns
from harness.data.readers.image_index import ImageIndex
from harness.data.readers.label_table import LabelTable, find_directory_role
from harness.data.readers.labels import fold_label
from harness.data.readers.layout import NONE, Layout
from harness.data.readers.parts import GENERIC_WORD
from harness.data.readers.suggestion_tables import SuggestionTable, find_suggestion_tables, list_round_files
from harness.utils.errors import InputError
from harness.utils.logging import logger

HELD_OUT_ROLES = ("val", "test")
# Dates such as `2024` and `2024-06 Rome`, cameras' directories such as `100CANON`, and names such as `day 2`.
_BATCH_NAME = re.compile(
    r"(?:19|20)\d\d(?:\d{4})?(?:[\W_].*)?|dcim|[1-9]\d\d[a-z_]\w{4}"
    rf"|(?:(?:{GENERIC_WORD}|batch|day|week|month|year|session|shoot|run|cam|camera|roll|scan|site|raw|misc"
    r"|more|sub|nested|upload|download|import|export)s?[\W_]*)+(?<=\D)\d*",
    re.IGNORECASE,
)

type Labels = dict[str, tuple[str, Part]]
"""The class name and the part, by file."""


@dataclass(frozen=True)
class PartialLabels:
    root: Path
    labeled: Labels
    unlabeled: list[str]
    held_out: set[str]
    """The files of `unlabeled` that belong to a test or validation part."""
    skipped: list[Skipped]
    grouping: Grouping | None
    tables: list[SuggestionTable]
    class_directories: list[str]
    """The names of the directories that were read as classes."""

    def build_listing(self) -> Listing:
        """Raises `InputError` unless every class has a training image."""
        source = ", ".join(table.name for table in self.tables)
        if not any(part == "train" for _, part in self.labeled.values()):
            raise InputError(
                f"No row of {source} has a label. Fill in the column `label`, and save the table in {self.root} "
                "under the same name, as CSV or .xlsx."
            )
        check_class_count(self.root, len(classes := sorted({name for name, _ in self.labeled.values()})))
        labeled = [(file, name, part) for file, (name, part) in self.labeled.items()]
        listing = table_listing.assemble_listing(source, classes, labeled, self.unlabeled, self.skipped)
        return replace(listing, grouping=self.grouping)


def read_partial_labels(
    root: Path, layout: Layout, skip_missing: bool, ignore_directories: bool = False
) -> PartialLabels:
    """The labels of class directories and tables, then those of the suggestion tables. Other images are unlabeled."""
    index = label_sources.build_index(root, layout)
    tables = _read_suggestion_tables(root, index, layout)
    directories = {file: _get_training_directory(index, file) for file in index.files}
    index.loose_pool_files = {file for file, name in directories.items() if name is None}
    names = sorted({name for name in directories.values() if name})
    class_directories = names if not ignore_directories and _are_classes(root, index, names, tables) else []
    own_tables: list[LabelTable] = []
    group_tables: list[LabelTable] = [table for table in tables if find_group_columns(table, layout)]
    if (class_directories and has_class_directories(root)) or (layout.table and list(layout.table) != [NONE]):
        base = label_sources.read_directory(root, index, layout, skip_missing)
    else:
        own_tables = _find_label_tables(root, index, layout)
        if any(row.label for table in own_tables for row in table.rows):
            base = table_listing.build_listing(own_tables, whole_directory=True, skip_missing=skip_missing)
        else:
            base = _list_directories(root, index, directories if class_directories else {})
        group_tables += own_tables or label_sources.find_group_tables(root, index, layout)

    # Another table's labels may override the directories.
    class_keys = set(map(fold_label, base.classes))
    class_directories = [name for name in class_directories if fold_label(name) in class_keys]

    labeled = {
        str(item.image): (base.classes[item.label], item.part) for item in base.samples if item.label is not None
    }
    skipped = [*base.skipped, *_add_table_labels(labeled, tables)]
    skipped_files = {item.path for item in skipped}
    files = dict.fromkeys([*(str(sample.image) for sample in base.samples), *index.files])
    unlabeled = [file for file in files if file not in labeled and file not in skipped_files]
    skipped += skip_unsupported_heic([unlabeled])
    held_out = {row.file for table in own_tables for row in table.rows if row.role in HELD_OUT_ROLES}
    held_out |= {file for file in unlabeled if find_directory_role(index, file) in HELD_OUT_ROLES}
    grouping = read_group_columns(group_tables, layout, create_listing(labeled, unlabeled))
    if grouping and base.grouping:
        grouping = Grouping(base.grouping.source, [*base.grouping.members, *grouping.members])
    return PartialLabels(
        root, labeled, unlabeled, held_out, skipped, grouping or base.grouping, tables, class_directories
    )


def _read_suggestion_tables(root: Path, index: ImageIndex, layout: Layout) -> list[SuggestionTable]:
    tables = [SuggestionTable(path, index, layout) for path in find_suggestion_tables(root)]
    filled_paths = {table.sheet.path for table in tables if table.rows}
    for paths in list_round_files(root).values():
        for path in paths:
            if path.suffix.lower() == ".numbers" and filled_paths.isdisjoint(paths):
                logger.warning(f"{path.name} cannot be read. In Numbers, export it to {root} as CSV or Excel.")
    return tables


def _get_training_directory(index: ImageIndex, file: str) -> str | None:
    """The directory that would be the class of `file`, unless `file` is loose or in the pool or the test part."""
    name = label_sources.get_class_directory(index, file)
    if name is None or index.get_role(name) or index.get_role(index.list_directories(file)[0]) in HELD_OUT_ROLES:
        return None
    return name


def _are_classes(root: Path, index: ImageIndex, names: Sequence[str], tables: Sequence[SuggestionTable]) -> bool:
    """Whether the directories `names` are classes, and not only storage for unlabeled images."""
    # Only unlabeled images are suggested, so the tables record an earlier call's decision.
    for table in tables:
        if name := next(filter(None, (_get_training_directory(index, file) for file in table.suggested_files)), None):
            logger.info(f"No directory in {root.name} is read as a class, since {table.name} lists images in {name}/.")
            return False
    if not names:
        return False
    has_pool = any(map(index.is_in_pool, index.files))
    if has_class_directories(root):
        return has_pool or not _are_batch_names(names)
    labels = {fold_label(row.label) for table in tables for row in table.rows}
    return fold_label(names[0]) in labels or (has_pool and not _are_batch_names(names))


def _are_batch_names(names: Sequence[str]) -> bool:
    return all(label_sources.is_generic_name(name) or _BATCH_NAME.fullmatch(name) for name in names)


def _find_label_tables(root: Path, index: ImageIndex, layout: Layout) -> list[LabelTable]:
    """The user's other tables. Beside unlabeled images, a table may well hold only metadata."""
    if layout.table:
        return []
    has_layout = layout.overrides_tables
    try:
        tables = label_sources.discover_tables(root, index, layout, label_sources.MAX_TABLE_DEPTH, required=has_layout)
    except InputError as error:
        if has_layout:
            raise
        logger.warning(f"A table in {root.name} is not used: {error}")
        return []
    keys = [table.sheet.keys[column] for table in tables for column in table.label_columns]
    is_metadata = all(columns.METADATA_HEADERS.fullmatch(key) and not columns.is_label_header(key) for key in keys)
    return [] if keys and is_metadata and not layout.label else tables


def _list_directories(root: Path, index: ImageIndex, training_classes: dict[str, str | None]) -> Listing:
    """Every image, for a directory with fewer than two training classes. A test part may have classes already."""
    test_directories = {
        name
        for name in {"".join(index.list_directories(file)[:1]) for file in index.files}
        if index.get_role(name) in HELD_OUT_ROLES and has_class_directories(root / name)
    }
    has_test_role = any(index.get_role(name) == "test" for name in test_directories)
    files = list(index.files)
    skipped = skip_unsupported_heic([files])
    labeled: Labels = {}
    for file in files:
        directories = index.list_directories(file)
        if name := training_classes.get(file):
            labeled[file] = name, "train"
        elif len(directories) > 1 and directories[0] in test_directories and not _are_batch_names(directories[1:2]):
            is_test = index.get_role(directories[0]) == "test" or not has_test_role
            if name := label_sources.get_class_directory(index, file):
                labeled[file] = name, "test" if is_test else "train"
    return replace(create_listing(labeled, [file for file in files if file not in labeled]), skipped=skipped)


def create_listing(labeled: Labels, unlabeled: Iterable[str]) -> Listing:
    """A listing with any number of classes, which need not have training images."""
    indices = {name: index for index, name in enumerate(sorted({name for name, _ in labeled.values()}))}
    samples = [Sample(file, indices[name], part) for file, (name, part) in labeled.items()]
    return Listing(list(indices), samples + [Sample(file, None, "unlabeled") for file in unlabeled])


def _add_table_labels(labeled: Labels, tables: Sequence[SuggestionTable]) -> list[Skipped]:
    """Add the rows of `tables` to `labeled`. Returns the files that are missing or have conflicting labels."""
    if not (tables := [table for table in tables if table.rows]):
        return []
    rows = [row for table in tables for row in table.rows]
    names = table_listing.map_labels(
        tables, [row.label for row in rows], sorted({name for name, _ in labeled.values()})
    )
    table_listing.log_choices(tables, names, "")
    conflicts = {}
    for row in rows:
        if row.exists and (name := names[row.label]) and labeled.setdefault(row.file, (name, "train"))[0] != name:
            reason = f"is labeled both {labeled[row.file][0]!r} and {name!r} (row {row.number} of {row.table})"
            conflicts[row.file] = Skipped(row.file, reason)
    for file in conflicts:
        del labeled[file]
    table_listing.log_skipped(list(conflicts.values()))
    missing = [Skipped(row.file, f"(row {row.number} of {row.table}) does not exist") for row in rows if not row.exists]
    table_listing.log_skipped(missing)
    return [*conflicts.values(), *missing]
