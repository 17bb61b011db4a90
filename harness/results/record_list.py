"""The list of records that the Python API returns."""

from pathlib import Path

from harness.results import record
lazy from harness.results import rendering
lazy from harness.results.record_checks import drop_edited_records


class RecordList(list[record.Record]):
    """A list that displays as ranked tables in a notebook."""

    def _repr_html_(self) -> str | None:
        records = drop_edited_records(item for item in self if isinstance(item, record.Record))
        return rendering.render_html_tables(records) or None


def read_records(folder: str | Path) -> RecordList:
    """Read every record in the directory `folder`. A corrupt one is skipped with a warning."""
    return RecordList(record.read_records(folder))
