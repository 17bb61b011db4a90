"""A trial is a run that also stores its per-image predictions, for paired intervals and the report."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from harness.comparison.time_budget import StepMonitor
from harness.results.record import Record
from harness.runner.probabilities import TopProbabilities
from harness.runner.run import Run
from harness.utils.files import write_atomically

POOL_SAMPLE_SIZE = 100


@dataclass(frozen=True, eq=False)
class Predictions:
    indices: np.ndarray
    outputs: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True, eq=False)
class Trial:
    record: Record
    seconds: float
    test: Predictions
    pool: Predictions
    """For a sample of the pool. Empty unless there are new classes."""
    test_probabilities: TopProbabilities
    """Uncalibrated, in the order of `test.indices`."""


def read_trial(run: Run) -> Trial | None:
    """The trial on disk, if the run has finished before."""
    if (record := next(run.read_records(), None)) is None:
        return None
    try:
        with np.load(_get_predictions_path(run)) as arrays:
            return _build_trial(run, record, arrays)
    except OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile:
        return None


def run_trial(run: Run, monitor: StepMonitor) -> Trial:
    with run.acquire_lock():
        if trial := read_trial(run):
            return trial
        image_sets = run.get_scored_images()
        if len(pool_indices := _get_pool_sample_indices(run)):
            image_sets["pool_sample"] = run.seed_split.loaded_benchmark.data.select_images(pool_indices, run.device)
        # Named predictions need a score matrix of images by classes, and no comparison reads them.
        result = run.execute(
            image_sets,
            run.configured_method.name,
            before_step=monitor,
            with_confidence=True,
            with_named_predictions=False,
        )
        top_scores = [result.top_scores[name] for name in ("test", "pool_sample") if name in image_sets]
        outputs = np.concatenate([top.outputs for top in top_scores])
        confidence = np.concatenate([top.confidence for top in top_scores if top.confidence is not None])
        arrays: dict[str, Any] = {
            "outputs": outputs,
            "confidence": confidence,
            "seconds": monitor.clock() - monitor.start_time,
        }
        probabilities = TopProbabilities.concatenate(result.test_converter.top_chunks)
        arrays |= {f"top_{name}": values for name, values in vars(probabilities).items()}
        with write_atomically(_get_predictions_path(run)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)
        record = run.write_record(result)
        run.remove_checkpoints()
    return _build_trial(run, record, arrays)


def _get_predictions_path(run: Run) -> Path:
    return run.results / f"{run.identity.key}.trial.npz"


def _get_pool_sample_indices(run: Run) -> np.ndarray:
    """The same for every run, also for one that does not train on the pool."""
    data, count = run.seed_split.loaded_benchmark.data, POOL_SAMPLE_SIZE if run.seed_split.split.novel else 0
    return data.catalog.shuffle_indices(data.unlabeled, "sample")[:count] if count else data.unlabeled[:0]


def _build_trial(run: Run, record: Record, arrays: Mapping[str, Any]) -> Trial:
    outputs, confidence = arrays["outputs"], arrays["confidence"]
    test_indices = run.seed_split.shuffled_indices["test"]
    test_count = len(test_indices)
    test = Predictions(test_indices, outputs[:test_count], confidence[:test_count])
    pool = Predictions(_get_pool_sample_indices(run), outputs[test_count:], confidence[test_count:])
    probabilities = TopProbabilities(*(arrays[f"top_{field.name}"] for field in fields(TopProbabilities)))
    # Only the record includes the time before an interruption.
    return Trial(record, max(float(arrays["seconds"]), record.seconds), test, pool, probabilities)
