"""List in-memory data as the same images in class directories would be listed.

The images are read twice and never held together: once for the cache key, and again if the cache lacks that key.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from harness.api.dataset import Grouping, Listing, Sample
from harness.data.image_conversion import ImageSource, convert_image, encode_if_large
from harness.data.readers import hub
from harness.data.readers.containers import (
    EXPECTED_DATA,
    Container,
    Label,
    is_hugging_face_dataset,
    list_values,
    open_container,
)
from harness.data.readers.directory import find_first_role, is_pool_name, normalize_unicode
from harness.data.readers.group_columns import parse_group
from harness.data.readers.labels import merge_spellings
from harness.data.readers.layout import NONE
from harness.data.readers.parts import parse_role
from harness.data.readers.row_assignment import assign_rows
from harness.utils.errors import InputError
from harness.utils.files import hash_json
from harness.utils.logging import show_progress

# Reading this many images twice misses a random flip with probability 2 ** -32.
DETERMINISM_PROBE_COUNT = 32


def split_parts(data: Any) -> dict[str, tuple[str, Any]]:
    """The role and the content of each part, by the name that messages and reports give it."""
    if not isinstance(data, Mapping):
        return {"data": ("train", data)}
    parts = {}
    for key, content in data.items():
        if (role := find_first_role(str(key))) is None:
            raise InputError(f"data has the key {key!r}; expected the keys train, val, test and unlabeled.")
        if content is not None:
            parts[str(key)] = role, content
    if "train" not in {role for role, _ in parts.values()}:
        raise InputError(f"data has no train part; expected {EXPECTED_DATA}.")
    return parts


def iterate_sources(
    container: Container, name: str, channels_first: bool | None = None, count: int | None = None
) -> Iterator[tuple[ImageSource, Label]]:
    for index, (image, label) in enumerate(container.read(range(container.length)[:count])):
        yield convert_image(image, f"{name}[{index}]", channels_first), label


def check_deterministic(container: Container, name: str, channels_first: bool | None = None) -> None:
    """Detect a random transform early, from the first images."""
    if not container.may_be_random:
        return
    first, second = (
        iterate_sources(container, name, channels_first, DETERMINISM_PROBE_COUNT),
        iterate_sources(container, name, channels_first, DETERMINISM_PROBE_COUNT),
    )
    for index, ((source, label), (other_source, other_label)) in enumerate(zip(first, second, strict=True)):
        if (_hash_source(source), label) != (_hash_source(other_source), other_label):
            raise _build_nondeterminism_error(f"{name}[{index}]")


class Scan:
    """The labels of `data` and the hashes of its images, as they are now."""

    def __init__(self, data: Any, title: str, classes: Sequence[str] | None, channels_first: bool | None) -> None:
        self._title, self._channels_first, self._parts = title, channels_first, split_parts(data)
        self._containers = {
            name: open_container(content, name, labeled=role != "unlabeled", classes=classes)
            for name, (role, content) in self._parts.items()
        }
        for name, container in self._containers.items():
            check_deterministic(container, name, channels_first)
        self._row_names = [
            f"{name}[{index}]" for name, container in self._containers.items() for index in range(container.length)
        ]
        self.files: list[str] = []
        self._hashes: list[bytes] = []
        labels = []
        with show_progress(f"reading {title}", len(self._row_names)) as advance:
            for source, label in self._iterate_rows():
                self._hashes.append(_hash_source(source))
                labels.append(label)
                if isinstance(source, str):
                    self.files.append(source)
                advance(1)
        roles = [self._parts[name][0] for name, container in self._containers.items() for _ in range(container.length)]
        self._class_names = _name_classes(labels, roles)
        self._classes, self._assignments = assign_rows(title, roles, self._class_names)
        if len(self._classes) == 1 and None in self._class_names:
            raise InputError(
                f"At least two classes are needed, and {title} has only {self._classes[0]!r}. The label -1 means "
                "unlabeled: if it is a class, renumber the labels from 0."
            )

    def compute_cache_key(self) -> str:
        content_hash = hashlib.sha256(b"".join(self._hashes)).hexdigest()
        lengths = [(name, container.length) for name, container in self._containers.items()]
        return hash_json([content_hash, lengths, self._classes, self._assignments])

    def build_listing(self) -> Listing:
        samples = (
            Sample(encode_if_large(source), *assignment)
            for source, assignment in zip(self._iterate_verified_sources(), self._assignments, strict=True)
            if assignment
        )
        sample_names = [name for name, assignment in zip(self._row_names, self._assignments, strict=True) if assignment]
        return Listing(self._classes, samples, sample_names=sample_names)

    def list_group_members(self, groups: Any, column: str | None) -> tuple[str, list[tuple[int, str]]]:
        """The source of the groups, and pairs of a row index and its group. `column` is for Hugging Face data."""
        tables = [content for _, content in self._parts.values()]
        if groups is None and all(map(is_hugging_face_dataset, tables)):
            return hub.list_group_members(self._title, tables, self._class_names, column)
        if column not in (None, NONE):
            raise InputError(f"group={column!r} names a column of a Hugging Face Dataset. Pass values as groups=[...].")
        if groups is None or column == NONE:
            return "", []
        groups = groups if isinstance(groups, Mapping) else {"data": groups}
        if not groups.keys() <= self._containers.keys():
            raise InputError("groups must be one sequence if data is one part, or else a dict with the keys of data.")
        values: list[Any] = []
        for name, container in self._containers.items():
            part_values = groups.get(name, [None] * container.length)
            values += list_values(part_values, f"The groups of {name}", container.length)
        return "the argument groups", [
            (index, group) for index, value in enumerate(values) if (group := parse_group("groups", value))
        ]

    def build_grouping(self, source: str, members: Sequence[tuple[int, str]]) -> Grouping | None:
        return (
            Grouping(source, hub.pair_images_with_groups(self._iterate_verified_sources(), members)) if source else None
        )

    def _iterate_rows(self) -> Iterator[tuple[ImageSource, Label]]:
        for name, container in self._containers.items():
            yield from iterate_sources(container, name, self._channels_first)

    def _iterate_verified_sources(self) -> Iterator[ImageSource]:
        """An image that differs from the one that was hashed would be cached under the wrong key."""
        for name, expected_hash, (source, _) in zip(self._row_names, self._hashes, self._iterate_rows(), strict=True):
            if _hash_source(source) != expected_hash:
                raise _build_nondeterminism_error(name)
            yield source


def _name_classes(labels: Sequence[Label], roles: Sequence[str]) -> list[str | None]:
    """Each label's class, as a directory of that name would be read."""
    distinct_labels = {label for label in labels if label is not None}
    numbers = sorted(label for label in distinct_labels if isinstance(label, int))
    if strings := sorted(label for label in distinct_labels if isinstance(label, str) and not is_pool_name(label)):
        if numbers:
            raise InputError(
                f"Some labels are names, such as {strings[0]!r}, and others are integers, such as {numbers[0]}. Use "
                "one type, or name the integers with harness.Arrays(..., classes=[...])."
            )
        if len(strings) > 1 and "train" in (label_roles := set(map(parse_role, strings))) and None not in label_roles:
            raise InputError(
                f"The classes are {', '.join(strings)}, which are parts. Pass the directory's path as data, or one "
                "ImageFolder for each part."
            )
    names = {label: normalize_unicode(str(label)) for label in distinct_labels if not is_pool_name(str(label))}
    counts = Counter(dict.fromkeys(names.values(), 0))
    counts.update(names[label] for label, role in zip(labels, roles, strict=True) if label in names and role == "train")
    spellings = merge_spellings(counts)
    return [spellings[names[label]] if label in names else None for label in labels]


def _hash_source(source: ImageSource) -> bytes:
    if isinstance(source, np.ndarray):
        digest = hashlib.sha256(str(source.shape).encode())
        digest.update(source.data)
        return digest.digest()
    return hashlib.sha256(source if isinstance(source, bytes) else ascii(source).encode()).digest()


def _build_nondeterminism_error(name: str) -> InputError:
    return InputError(
        f"{name} differs between two reads, so the Dataset has a random transform. Pass it with transform=None: each "
        "method applies its own augmentation."
    )
