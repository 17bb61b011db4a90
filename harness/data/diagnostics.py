"""Skipped files, duplicates and groups of a data set. Methods have no access to these."""

from dataclasses import dataclass
from typing import NamedTuple

from harness.api.dataset import Skipped
from harness.utils.logging import logger

MAX_LISTED_CONFLICTS = 50


class Duplicate(NamedTuple):
    """Copies of one image, as catalog indices."""

    retained_index: int
    dropped_indices: tuple[int, ...]


class Conflict(NamedTuple):
    """Copies of one image with different labels. Identical ones are all excluded."""

    indices: tuple[int, ...]
    classes: tuple[str, ...]
    paths: tuple[str, ...]


@dataclass(frozen=True)
class Diagnostics:
    skipped: tuple[Skipped, ...] = ()
    """Files that are not in the catalog: corrupt, HEIC without its plugin, or outside any class directory."""
    duplicates: tuple[Duplicate, ...] = ()
    conflicts: tuple[Conflict, ...] = ()
    near_duplicate_count: int = 0
    """Resized or re-encoded copies, not counting the first of each image. They are retained, as one group."""
    near_conflicts: tuple[Conflict, ...] = ()
    """Near-duplicates with different labels. They are retained, since the small difference may decide the label."""
    group_source: str | None = None
    group_count: int = 0
    """The number of groups from `group_source`."""
    test_overlap_count: int = 0
    """Training and unlabeled images that are excluded because they share a group with the given test part."""

    @property
    def duplicate_count(self) -> int:
        return sum(len(duplicate.dropped_indices) for duplicate in self.duplicates)

    @property
    def dropped_indices(self) -> list[int]:
        """The catalog indices that are in no part."""
        indices = [index for duplicate in self.duplicates for index in duplicate.dropped_indices]
        return indices + [index for conflict in self.conflicts for index in conflict.indices]

    def log_duplicates(self) -> None:
        for conflict in self.conflicts:
            classes, paths = " and ".join(map(repr, conflict.classes)), ", ".join(filter(None, conflict.paths))
            logger.warning(f"One image is labeled both {classes}, so every copy is excluded: {paths}")
        if self.duplicates:
            logger.warning(f"{self.duplicate_count} duplicate images are excluded; one copy of each is retained.")
        for conflict in self.near_conflicts[:MAX_LISTED_CONFLICTS]:
            classes, paths = " and ".join(map(repr, conflict.classes)), ", ".join(filter(None, conflict.paths))
            logger.warning(f"Near-duplicates are labeled both {classes}; check their labels: {paths}")
        if len(self.near_conflicts) > MAX_LISTED_CONFLICTS:
            logger.warning(f"In all, {len(self.near_conflicts):,} sets of near-duplicates have conflicting labels.")

    def describe_groups(self) -> list[str]:
        sentences = []
        if self.group_source:
            sentences.append(
                f"{self.group_count:,} groups come from {self.group_source}; no split divides a group. "
                "--group overrides this."
            )
        if self.near_duplicate_count:
            sentences.append(
                f"{self.near_duplicate_count:,} images are resized or re-encoded copies of others; no split "
                "separates copies."
            )
        if self.test_overlap_count:
            sentences.append(
                f"{self.test_overlap_count:,} training or unlabeled images are excluded, because the test part has "
                "a copy of them or an image of their group."
            )
        return sentences
