"""Give each row of a data set without directories the label and the part that class directories would give it."""

from collections.abc import Sequence

from harness.api.dataset import Part
from harness.data.readers.directory import MAX_CLASSES
from harness.data.readers.parts import ROLES
from harness.utils.errors import InputError
from harness.utils.logging import logger


def assign_rows(
    title: str, roles: Sequence[str], class_names: Sequence[str | None]
) -> tuple[list[str], list[tuple[int | None, Part] | None]]:
    """The classes, sorted by name, and each row's label and part, or `None` for a test image without a label.

    Validation images are the test part, unless there are labeled test images.
    """
    classes_by_role: dict[str, set[str]] = {role: set() for role in ROLES.values()}
    for role, name in zip(roles, class_names, strict=True):
        if name is not None:
            classes_by_role[role].add(name)
    if not 0 < len(classes_by_role["train"]) <= MAX_CLASSES:
        raise InputError(
            f"The training part of {title} has {len(classes_by_role['train']):,} classes, not 2 to {MAX_CLASSES:,}."
        )
    if unknown_classes := sorted((classes_by_role["test"] | classes_by_role["val"]) - classes_by_role["train"]):
        raise InputError(f"{title} has 0 training images of the class {', '.join(map(repr, unknown_classes))}.")
    test_role = "test" if classes_by_role["test"] else "val"
    labels = {name: label for label, name in enumerate(sorted(classes_by_role["train"]))}
    assignments: list[tuple[int | None, Part] | None] = []
    for role, name in zip(roles, class_names, strict=True):
        if name is not None:
            assignments.append((labels[name], "test" if role == test_role else "train"))
        else:
            assignments.append(None if role in ("test", test_role) else (None, "unlabeled"))
    if skipped_count := assignments.count(None):
        logger.warning(f"{skipped_count} test images of {title} have no label and are skipped.")
    return list(labels), assignments
