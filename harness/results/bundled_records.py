"""The leaderboard's records and quoted figures that ship with this installation."""

from functools import cache
from pathlib import Path

from harness.results import published
from harness.results.record import Record, read_records


@cache
def read_bundled_records() -> list[Record]:
    return read_records(_get_bundled_path("results", ""))


def read_bundled_quoted_results() -> list[published.QuotedResult]:
    return published.read_quoted_results(_get_bundled_path(published.FILE_NAME, published.FILE_NAME))


def _get_bundled_path(checkout_name: str, wheel_name: str) -> Path:
    """A wheel installs the files beside the package; an editable installation reads the checkout's."""
    root = Path(__file__).parents[2]
    is_checkout = (root / "protocols" / "harness_protocols").is_dir()
    return root / "leaderboard" / checkout_name if is_checkout else root / "harness_leaderboard" / wheel_name
