"""From a run's predictions to the metrics of its record, and the counts that they are recomputed from."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.api.protocol import AUROC, ECE
from harness.results.record import Confusion
from harness.results.score_statistics import Calibration, compute_binned_metrics
from harness.runner.execution import RunResult
from harness.runner.scoring import concatenate_chunks
from harness.runner.splits import SeedSplit
from harness.utils.errors import HarnessError


def compute_metric_fields(
    seed_split: SeedSplit, result: RunResult, confusions: Mapping[str, Confusion]
) -> dict[str, Any]:
    """The fields of a `Record` that hold or describe its metrics. Adds a warning for each metric that is omitted."""
    protocol, headline = seed_split.loaded_benchmark.protocol, seed_split.loaded_benchmark.headline
    matrices = {name: confusion.to_dense() for name, confusion in confusions.items()}
    labels = seed_split.labels[seed_split.shuffled_indices["test"]]
    confusion_metrics = protocol.metrics(matrices, seed_split.summary)
    score_metrics = _compute_score_metrics(seed_split, result, labels) if protocol.has_score_metrics() else {}
    protocol_metrics = {**confusion_metrics, **score_metrics, **confusion_metrics}

    # A protocol's own metric replaces the harness's of that name.
    calibration = None if ECE in protocol_metrics else _measure_calibration(seed_split, result, matrices, labels)
    outlier_detection = None if AUROC in protocol_metrics else result.outlier_detection
    metrics = {}
    for name, value in (protocol_metrics | compute_binned_metrics(calibration, outlier_detection)).items():
        if math.isfinite(value):
            metrics[name] = round(float(value), 4)
        else:
            result.metadata.add_warning(f"No {name}: its value is {value}.")
    if headline not in metrics:
        raise HarnessError(f"{protocol.name} gave no finite metric named {headline!r}")
    return {
        "headline": headline,
        "metrics": metrics,
        "lower_is_better": [name for name in metrics if protocol.is_lower_better(name)],
        "score_metrics": [name for name in metrics if name in score_metrics and name not in confusion_metrics],
        "calibration": calibration,
        "outlier_detection": outlier_detection,
    }


def _compute_score_metrics(seed_split: SeedSplit, result: RunResult, labels: np.ndarray) -> dict[str, float]:
    protocol, converter = seed_split.loaded_benchmark.protocol, result.test_converter
    probabilities = None if converter.error else concatenate_chunks(converter.chunks, 0)
    try:
        return protocol.compute_score_metrics(result.scores["test"], probabilities, labels.copy())
    except Exception as error:
        if probabilities is not None:
            raise
        result.metadata.add_warning(
            f"{protocol.name}.compute_score_metrics failed with {type(error).__name__}, "
            f"after `probabilities` failed with {converter.error}"
        )
        return {}


def _measure_calibration(
    seed_split: SeedSplit, result: RunResult, matrices: Mapping[str, np.ndarray], labels: np.ndarray
) -> Calibration | None:
    converter, top_scores = result.test_converter, result.top_scores["test"]
    assert top_scores.confidence is not None
    if converter.error:
        result.metadata.add_warning(f"No {ECE} or default {AUROC}: `probabilities` failed with {converter.error}")
        return None
    loaded_benchmark = seed_split.loaded_benchmark
    matching = loaded_benchmark.protocol.match_outputs(matrices, seed_split.summary, loaded_benchmark.headline)
    return Calibration.from_predictions(labels, top_scores.outputs, top_scores.confidence, matching)
