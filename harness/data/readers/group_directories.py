"""Groups that are named by subdirectories, such as one for each patient."""

import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from harness.api.dataset import Grouping, Listing
from harness.data.readers.directory import normalize_unicode
from harness.data.readers.layout import SUBDIRECTORIES
from harness.data.readers.parts import parse_role
from harness.utils.errors import InputError


def group_by_subdirectory(root: Path, listing: Listing) -> Grouping:
    """A file's group is the first directory in its path that is not a part, its class, or common to all files."""
    samples = list(listing.samples)
    paths = [list(Path(os.path.relpath(str(sample.image), root)).parts[:-1]) for sample in samples]
    labeled = [
        (path, _find_class_index(path, listing.classes[sample.label]))
        for sample, path in zip(samples, paths, strict=True)
        if sample.label is not None
    ]
    # Without class directories, the patient `1` may still have the label `1`.
    if sum(index is not None for _, index in labeled) > 0.9 * len(labeled):
        for path, index in labeled:
            if index is not None:
                del path[index]
    paths = [[normalize_unicode(name) for name in path if parse_role(name) is None] for path in paths]
    levels = zip(*filter(None, paths), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    members = [(sample.image, path[depth]) for sample, path in zip(samples, paths, strict=True) if len(path) > depth]
    if not members:
        raise InputError(f"--group {SUBDIRECTORIES} expects paths such as CLASS/GROUP/image.jpg; {root} has none.")
    return Grouping("the sub-directories", members)


def _find_class_index(directories: Sequence[str], class_name: str) -> int | None:
    names = [normalize_unicode(name).casefold() for name in directories]
    return names.index(class_name.casefold()) if class_name.casefold() in names else None
