"""Build a `Listing` from tables of labels, alone or on top of class directories."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.api.dataset import Listing, Part, Sample, Skipped
from harness.data.readers.directory import (
    IMAGE_SUFFIXES,
    check_class_count,
    list_entries,
    read_tree,
    skip_unsupported_heic,
)
from harness.data.readers.label_table import LabelTable, Row, find_directory_role
from harness.data.readers.labels import normalize_labels
from harness.data.readers.layout import NONE
from harness.utils.errors import InputError
from harness.utils.logging import logger

MAX_LISTED_ROWS = 50


def build_listing(tables: Sequence[LabelTable], *, whole_directory: bool, skip_missing: bool) -> Listing:
    """With `whole_directory`, images without a row are unlabeled; otherwise they are skipped."""
    source = ", ".join(table.name for table in tables if table.label_columns) or tables[0].name
    rows = [row for table in tables if table.label_columns for row in table.rows]
    names = map_labels(tables, [row.label for row in rows])
    classes = sorted(set(names.values()) - {""})
    check_class_count(tables[0].sheet.path, len(classes))
    if not classes:
        raise InputError(f"No row of {source} has a label.")
    rows, part_source = _assign_roles(tables, [row._replace(label=names[row.label]) for row in rows])
    log_choices(tables, names, part_source)

    skipped = _check_missing(rows, skip_missing)
    skipped += skip_unsupported_heic([[row.file for row in rows if row.exists]])
    unlisted = _find_unlisted(tables[0], rows, source, whole_directory)
    if not whole_directory:
        skipped += [Skipped(file, f"has no row in {source}") for file in unlisted]
        unlisted = []
    skipped += skip_unsupported_heic([unlisted])

    skipped_paths = {item.path for item in skipped}
    rows = [row for row in rows if row.file not in skipped_paths]
    test_role = _select_test_role(rows)
    labeled = [(row.file, row.label, _get_part(row.role, test_role)) for row in rows if row.label]
    return assemble_listing(source, classes, labeled, [row.file for row in rows if not row.label] + unlisted, skipped)


def merge_with_tree(root: Path, tables: Sequence[LabelTable]) -> Listing:
    """Class directories, with the tables' labels for other images, and their parts if the tree has no test part."""
    rows = [row for table in tables for row in table.rows]
    tree = read_tree(root, {row.file for row in rows if row.label} | tables[0].index.loose_pool_files)
    names = map_labels(tables, [row.label for row in rows], tree.classes)
    rows = [row._replace(label=names[row.label]) for row in rows]
    source = ", ".join(table.name for table in tables)
    log_choices(tables, names, "", f"the directories in {root.name} and ")
    skipped = [*tree.skipped, *_check_missing([row for row in rows if row.label], skip=True)]
    skipped += skip_unsupported_heic([[row.file for row in rows if row.label and row.exists]])
    skipped_paths = {item.path for item in skipped}
    rows = [row for row in rows if row.exists and row.file not in skipped_paths]

    samples = list(tree.samples)
    labels = {str(sample.image): tree.classes[sample.label] for sample in samples if sample.label is not None}
    parts: dict[str, Part] = {str(sample.image): sample.part for sample in samples if sample.label is not None}
    has_test_part = "test" in parts.values()
    rows = [row._replace(role=row.role or find_directory_role(tables[0].index, row.file, row.label)) for row in rows]
    test_role = _select_test_role([row._replace(label=labels.get(row.file, row.label)) for row in rows])
    conflicts = {}
    for row in rows:
        if row.label and labels.setdefault(row.file, row.label) != row.label:
            reason = f"is labeled both {labels[row.file]!r} and {row.label!r} (row {row.number} of {row.table})"
            conflicts[row.file] = Skipped(row.file, reason)
        if row.file not in parts or (row.role and not has_test_part):
            parts[row.file] = _get_part(row.role, "test" if has_test_part else test_role)
    log_skipped(list(conflicts.values()))
    labeled = [(file, label, parts[file]) for file, label in labels.items() if file not in conflicts]
    if all(part == "test" for _, _, part in labeled):
        labeled = [(file, label, "train") for file, label, _ in labeled]
    unlabeled = [str(sample.image) for sample in samples if sample.image not in labels]
    classes = sorted({*tree.classes, *(label for _, label, _ in labeled)})
    check_class_count(root, len(classes))
    return assemble_listing(source, classes, labeled, unlabeled, [*skipped, *conflicts.values()])


def map_labels(tables: Sequence[LabelTable], labels: Sequence[str], classes: Sequence[str] = ()) -> dict[str, str]:
    """Each label's class, spelled as in `classes` if it is one of them; "" for an unlabeled image."""
    if tables[0].layout.exact_labels:
        return {label: label for label in labels}
    names = normalize_labels([*labels, *classes])
    class_by_name = {names[name]: name for name in classes if names[name]}
    return {
        label: label if label in classes else class_by_name.get(names[label], names[label]) for label in set(labels)
    }


def _assign_roles(tables: Sequence[LabelTable], rows: Sequence[Row]) -> tuple[list[Row], str]:
    """Fill in roles from tables without labels, then from directories. Also returns where they came from."""
    first = tables[0]
    if first.layout.part == NONE:
        return list(rows), ""
    listed_roles = {row.file: row.role for table in tables if not table.label_columns for row in table.rows}
    # A single `train.csv` may name images in both `train/` and `val/`.
    is_single_table = len(tables) == 1 and first.part_column is None
    assigned = []
    for row in rows:
        directory_role = find_directory_role(first.index, row.file, row.label)
        role = (
            (directory_role or row.role)
            if is_single_table
            else (row.role or listed_roles.get(row.file) or directory_role)
        )
        assigned.append(row._replace(role=role or "train", label="" if role == "unlabeled" else row.label))
    roles = {row.role for row in assigned if row.label}
    if any(table.part_column is not None for table in tables):
        return assigned, ""
    if "train" not in roles:
        if is_single_table and "/" not in first.name:
            return [row._replace(role="train") for row in assigned], ""
        raise InputError(
            f"{', '.join(table.name for table in tables)} labels only held-out images: train/ is missing. "
            f"Add it, or pass --layout part={NONE}."
        )
    by_table = not is_single_table and any(table.role for table in tables)
    return assigned, "" if len(roles) == 1 else "the tables' paths" if by_table else "the images' directories"


def _select_test_role(rows: Sequence[Row]) -> str:
    return "test" if any(row.role == "test" and row.label for row in rows) else "val"


def _get_part(role: str | None, test_role: str) -> Part:
    return "test" if role == test_role else "train"


def assemble_listing(
    source: str,
    classes: Sequence[str],
    labeled: Sequence[tuple[str, str, Part]],
    unlabeled: Sequence[str],
    skipped: Sequence[Skipped],
) -> Listing:
    train_classes = {label for _, label, part in labeled if part == "train"}
    if missing_classes := [name for name in classes if name not in train_classes]:
        counts = Counter(label for _, label, _ in labeled)
        description = ", ".join(f"{name!r} ({counts[name]} images)" for name in missing_classes)
        raise InputError(f"In {source}, training has 0 images of the class {description}.")
    indices = {name: index for index, name in enumerate(classes)}
    samples = [Sample(file, indices[label], part) for file, label, part in labeled]
    return Listing(classes, samples + [Sample(file, None, "unlabeled") for file in unlabeled], skipped=skipped)


def log_choices(tables: Sequence[LabelTable], names: Mapping[str, str], part_source: str, prefix: str = "") -> None:
    by_columns: dict[str, list[str]] = {}
    for table in tables:
        by_columns.setdefault(table.describe_columns(), []).append(table.name)
    choices = [f"{', '.join(table_names)}: {description}" for description, table_names in by_columns.items()]
    if part_source:
        choices.append(f"parts from {part_source}")
    changes = [
        f"{label!r} as {repr(name) if name else 'unlabeled'}"
        for label, name in sorted(names.items(), key=lambda item: (bool(item[1]), item[0]))
        if label != name
    ]
    if changes:
        choices.append(", ".join(changes[:8]) + (", …" if len(changes) > 8 else ""))
    logger.info(f"Reading {prefix}{'; '.join(choices)}. --layout overrides this.")


def _check_missing(rows: Sequence[Row], skip: bool) -> list[Skipped]:
    missing = [Skipped(row.file, f"(row {row.number} of {row.table}) does not exist") for row in rows if not row.exists]
    if missing and (not skip or len(missing) == len(rows)):
        hint = (
            "These rows match no image by path, name or stem. Correct them, give the images' directory with "
            "--layout images=DIRECTORY, or pass --skip-unreadable:"
        )
        raise InputError("\n  ".join([hint, *_format_skipped(missing)]))
    log_skipped(missing)
    return missing


def log_skipped(skipped: Sequence[Skipped]) -> None:
    for line in _format_skipped(skipped):
        logger.warning(f"Skipped: {line}")


def _format_skipped(skipped: Sequence[Skipped]) -> list[str]:
    lines = [str(item) for item in skipped[:MAX_LISTED_ROWS]]
    return [*lines, f"and {len(skipped) - len(lines)} more"] if len(skipped) > len(lines) else lines


def _find_unlisted(table: LabelTable, rows: Sequence[Row], source: str, whole_directory: bool) -> list[str]:
    """Images without a row: anywhere in the data directory, or else only beside those that have one."""
    listed = {row.file for row in rows}
    if whole_directory:
        files = [file for file in table.index.files if file not in listed]
    else:
        directories = filter(os.path.isdir, sorted({os.path.dirname(file) for file in listed}))
        siblings = (entry.path for directory in directories for entry in list_entries(directory))
        files = [file for file in siblings if file.lower().endswith(IMAGE_SUFFIXES) and file not in listed]
    if files and whole_directory:
        logger.info(f"{len(files)} images have no row in {source}, so they count as unlabeled.")
    elif files:
        logger.warning(
            f"{len(files)} images, such as {files[0]}, have no row in {source} and are skipped. "
            "A row with an empty label makes an image unlabeled."
        )
    return files
