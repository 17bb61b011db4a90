"""Whether a record is consistent with its file name and with the counts that its metrics come from."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.api import registry
from harness.api.protocol import Protocol
from harness.results.record import Record, read_record
from harness.results.score_statistics import compute_binned_metrics
from harness.utils.errors import InputError
from harness.utils.logging import logger

METRIC_TOLERANCE = 1e-3
MAX_MATRIX_CELLS = 25_000_000


def read_verified_record(path: Path) -> Record:
    """Like `read_record`, but raises `InputError` for a record that was edited or copied over another."""
    record = read_record(path)
    if errors := [*find_file_name_errors(record, path), *_find_content_errors(record)]:
        raise InputError(f"{path.name} is ignored: {errors[0]}.")
    return record


def drop_edited_records(records: Iterable[Record]) -> Iterator[Record]:
    """Skip, with a warning, each record whose metrics contradict its counts."""
    for record in records:
        if error := next(_find_content_errors(record), None):
            logger.warning(f"{record.file_name} is ignored: {error}.")
        else:
            yield record


def _find_content_errors(record: Record) -> Iterator[str]:
    if not has_oversized_matrix(record) and (protocol := find_protocol(record)):
        return find_metric_errors(record, protocol, allow_missing=True)
    return _find_binned_metric_errors(record, allow_missing=True)


def find_file_name_errors(record: Record, path: Path) -> Iterator[str]:
    if path.name != record.file_name:
        yield f"its content belongs in {record.file_name}, so one of them was edited"


def has_oversized_matrix(record: Record) -> bool:
    return any(matrix.shape[0] * matrix.shape[1] > MAX_MATRIX_CELLS for matrix in record.confusions.values())


def find_metric_errors(record: Record, protocol: type[Protocol], *, allow_missing: bool = False) -> Iterator[str]:
    """With `allow_missing`, the record may lack metrics that the protocol has gained since."""
    matrices = {name: confusion.to_dense() for name, confusion in record.confusions.items()}
    for name, matrix in matrices.items():
        if matrix.sum(1).tolist() != record.split.per_class.get(
            "unlabeled" if name == "pool" and not record.definition.validation else "test"
        ):
            yield f"the {name} confusion matrix does not count each of the split's images once"
    try:
        metrics = protocol.metrics(matrices, record.split)
    except LookupError, ValueError:
        yield "its metrics cannot be recomputed from its confusion matrices"
        return
    # A run omits a value that is not finite.
    metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    binned_names = compute_binned_metrics(record.calibration, record.outlier_detection).keys()
    score_names = set(record.score_metrics) if protocol.has_score_metrics() else set()
    required_names = set() if allow_missing else metrics.keys() - set(protocol.added_metrics)
    # Neither list exempts a metric that the confusion matrices give.
    exempt_names = (binned_names | score_names) - metrics.keys()
    for name in sorted((record.metrics.keys() | required_names) - exempt_names):
        yield from _compare_metric(record, name, metrics.get(name), "confusion matrices")
    yield from _find_binned_metric_errors(record, allow_missing)
    for name in record.metrics:
        is_claimed, is_declared = name in record.lower_is_better, protocol.is_lower_better(name)
        if is_claimed != is_declared and (is_claimed or not allow_missing):
            yield f"{'lower' if is_declared else 'higher'} is better for {name}, but its lower_is_better says otherwise"


def _find_binned_metric_errors(record: Record, allow_missing: bool) -> Iterator[str]:
    calibration, outlier_detection = record.calibration, record.outlier_detection
    for name, value in compute_binned_metrics(calibration, outlier_detection).items():
        if name in record.metrics or not allow_missing:
            yield from _compare_metric(record, name, value, "bins")
    if outlier_detection and outlier_detection.inlier_count != record.split.counts["test"]:
        yield "its outlier_detection bins do not count each test image once"
    if calibration:
        cells = record.confusions["test"].cells if "test" in record.confusions else []
        matching = dict(enumerate(calibration.matching or ()))
        correct_count = sum(count for label, output, count in cells if matching.get(output, output) == label)
        if (calibration.image_count, calibration.correct_count) != (record.split.counts["test"], correct_count):
            yield "its calibration bins contradict its test confusion matrix"


def _compare_metric(record: Record, name: str, actual: float | None, source: str) -> Iterator[str]:
    claimed = record.metrics.get(name)
    if claimed is None or actual is None or abs(claimed - actual) > METRIC_TOLERANCE:
        yield f"{name} is {claimed}, but its {source} give {actual and round(actual, 4)}"


def find_protocol(record: Record) -> type[Protocol] | None:
    """The record's protocol, if it is installed in the version that computed the metrics."""
    try:
        protocol = registry.find_entry("protocols", record.protocol).load()
    except InputError:
        return None
    return protocol if str(protocol.version) == record.definition.protocol_version else None
