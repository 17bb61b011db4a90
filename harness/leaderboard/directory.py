"""A leaderboard's directory."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.results.record import Record, read_records
from harness.utils.errors import InputError


@dataclass(frozen=True)
class LeaderboardDirectory:
    """Contains `results/` and optionally `reproduced/` and `published.toml`, or else the records themselves."""

    root: Path

    def __post_init__(self) -> None:
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a directory. Pass a directory of records as --results.")

    @property
    def results(self) -> Path:
        return self.root / "results" if (self.root / "results").is_dir() else self.root

    @property
    def is_published(self) -> bool:
        """A plain directory of records is a user's own results, which may have any seeds and plugins."""
        return self.results != self.root

    @property
    def reproduced(self) -> Path:
        """Reruns by the maintainers' workflow. A submission that modifies this directory is rejected."""
        return self.root / "reproduced"

    def find_rerun(self, record: Record) -> Record | None:
        """The earliest rerun of this method version, these settings and this split."""
        return self._reruns.get((record.row_key, record.split.fingerprint)) if self._reruns else None

    @cached_property
    def _reruns(self) -> dict[tuple[str, str], Record]:
        latest_first = sorted(read_records(self.reproduced), key=lambda record: record.finished, reverse=True)
        return {(record.row_key, record.split.fingerprint): record for record in latest_first}
