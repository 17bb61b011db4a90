"""Counting the settings that were scored on validation images, without reading any record."""

from pathlib import Path

from harness.results.record import Identity, Record
from harness.utils.files import hash_json, report_write_errors

DIRECTORY_NAME = ".tuning"


def track_tuning(record: Record, results_directory: Path, declared_count: int | None) -> Record:
    """Log a validation record's settings, or return a test record with its `tuning_trials` brought up to date."""
    marker_path = _get_marker_path(record, results_directory)
    if record.definition.validation:
        with report_write_errors(marker_path):
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            if not marker_path.exists():  # Another user's marker cannot be touched.
                marker_path.touch()
        return record
    marker_count = len(list(marker_path.parent.iterdir())) if marker_path.exists() else 0
    # A single validated setting was not chosen among others.
    counts = [record.tuning_trials, declared_count, marker_count if marker_count > 1 else None]
    return record.model_copy(update={"tuning_trials": max(filter(None, counts), default=None)})


def update_tuning(record: Record, results_directory: Path, declared_count: int | None) -> Record:
    """`track_tuning` for a record on disk, which is rewritten if its count has grown. Hold its run's lock."""
    updated_record = track_tuning(record, results_directory, declared_count)
    if updated_record.tuning_trials != record.tuning_trials:
        updated_record.write(results_directory)
    return updated_record


def _get_marker_path(identity: Identity, results_directory: Path) -> Path:
    """The same for every seed and code revision, and for a validation run and its test run."""
    definition = identity.definition.model_dump(mode="json", exclude={"validation"})
    search_key = hash_json([identity.protocol, identity.benchmark, definition, identity.method])
    return results_directory / DIRECTORY_NAME / search_key / hash_json(identity.settings)
