"""Scoring how well a fitted method separates outliers from the test images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from harness.api.images import Images
from harness.api.method import Method
from harness.results.score_statistics import OutlierDetection
from harness.runner.batch_independence import RELATIVE_TOLERANCE, check_batch_independence
from harness.runner.failures import convert_system_exit
from harness.runner.probabilities import ProbabilityConverter
from harness.runner.scoring import TopScores, score_in_chunks
from harness.runner.splits import SeedSplit
from harness.training_loop.run_metadata import get_run_metadata
from harness.utils.errors import HarnessError

# Bounds the additional encoding. It covers all outliers in the test parts of the shipped benchmarks.
MAX_OUTLIER_COUNT = 2500


def select_outliers(seed_split: SeedSplit) -> np.ndarray:
    """The catalog indices of the outliers to score: the same for every method, whatever the seed."""
    loaded_benchmark = seed_split.loaded_benchmark
    data, outliers = loaded_benchmark.data, np.asarray(seed_split.split.outliers, np.int64)
    if np.isin(data.catalog.labels[outliers], [*seed_split.split.known, *seed_split.split.novel]).any():
        raise HarnessError(f"{loaded_benchmark.protocol.name} gave outliers of a known or novel class.")
    if len(outliers) == 0 and loaded_benchmark.benchmark.pool_data_is_foreign:
        pool_data = np.arange(len(data.stores[0].ids), len(data.catalog.ids))
        # Validation gets the other half, so that tuning never reads the outliers that are reported.
        test_half, validation_half = np.array_split(data.catalog.shuffle_indices(pool_data, "outlier halves"), 2)
        outliers = validation_half if loaded_benchmark.definition.validation else test_half
    return data.catalog.shuffle_indices(outliers, "outliers")[:MAX_OUTLIER_COUNT]


@dataclass(frozen=True, eq=False)
class OutlierScorer:
    method: Method
    predict: Callable[[Images], np.ndarray]
    output_count: int
    test_images: Images
    test_scores: TopScores
    test_converter: ProbabilityConverter

    def score_outliers(self, outliers: Images) -> OutlierDetection | None:
        """A failure is a warning, so that the run's other metrics are still recorded."""
        metadata = get_run_metadata()
        try:
            # What the method logs here is not recorded.
            with replace(metadata, notes={}, curves={}, initial_values={}, pictures={}).activate():
                if callable(getattr(self.method, "outlier_scores", None)):
                    return self._score_with_hook(outliers)
                return None if self.test_converter.error else self._score_with_predict(outliers)
        except Exception as error:
            metadata.add_warning(f"No auroc: scoring the outliers failed with {type(error).__name__}: {error}")
            return None

    def _score_with_predict(self, outliers: Images) -> OutlierDetection:
        converter = ProbabilityConverter(self.method, outliers.device, is_required=True)
        outlier_scores, _ = score_in_chunks(
            self.predict,
            outliers,
            self.output_count,
            keep_scores=False,
            compute_confidence=converter.compute_confidence,
        )
        assert self.test_scores.confidence is not None
        assert outlier_scores.confidence is not None
        scores = -np.concatenate([self.test_scores.confidence, outlier_scores.confidence])
        is_outlier = np.arange(len(scores)) >= len(self.test_images)
        return OutlierDetection.from_scores(scores, is_outlier, "max_probability")

    def _score_with_hook(self, outliers: Images) -> OutlierDetection:
        images = self.test_images + outliers
        # Ordered by content hash, so that neither a batch nor an index reveals which images are outliers.
        order = np.lexsort(images.ids.T)
        call_hook = partial(_call_outlier_scores, self.method)
        _, scores = score_in_chunks(call_hook, images[order], self.output_count, keep_scores=True)
        assert scores is not None
        check_batch_independence(call_hook, images[order], RELATIVE_TOLERANCE)
        return OutlierDetection.from_scores(scores[:, 0], order >= len(self.test_images), "outlier_scores")


def _call_outlier_scores(method: Method, images: Images) -> np.ndarray:
    """The validated scores, as a matrix with one column."""
    with convert_system_exit(f"{method.name}.outlier_scores"):
        scores = torch.as_tensor(method.outlier_scores(images))  # type: ignore[attr-defined]
    if scores.shape != (len(images),) or not scores.isfinite().all():
        raise HarnessError(
            f"{method.name}.outlier_scores must return finite values of shape [{len(images)}], "
            f"got the shape {list(scores.shape)}"
        )
    return scores.detach().to("cpu", torch.float64).numpy()[:, None]
