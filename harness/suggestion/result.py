"""The result of `harness suggest`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Suggestions:
    files: list[Path]
    """The images to label, as absolute paths in the table's order: the most useful first."""
    table: Path
    contact_sheet: Path
    label_counts: dict[str, int]
    """The number of training labels that each class had before this round."""
    unlabeled_count: int
    """The unlabeled images outside the test part."""
    sampled_count: int
    """How many of those were considered."""
    skipped_count: int
    """How many were not considered because their rows in earlier tables are empty."""
    replaces_table: bool
    """Whether `table` replaces an earlier one that had not been edited."""
