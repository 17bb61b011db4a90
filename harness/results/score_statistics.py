"""The binned counts from which a record's calibration error and AUROC are recomputed."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
lazy import numpy as np

from harness.api.protocol import AUROC, ECE
from harness.api.settings import Config

CALIBRATION_BIN_COUNT = 15
ROC_BIN_COUNT = 20
CONFIDENCE_DECIMALS = 6

Count = Annotated[int, Field(ge=0, le=10**9)]
type OutlierScoreSource = Literal["max_probability", "outlier_scores"]


class Calibration(Config):
    """A reliability diagram of the test images."""

    bins: Annotated[
        list[tuple[Count, Count, float]], Field(min_length=CALIBRATION_BIN_COUNT, max_length=CALIBRATION_BIN_COUNT)
    ]
    """(image count, correct count, mean confidence) for equal intervals of confidence, each closed on the right."""
    matching: list[int] | None = Field(default=None, exclude_if=lambda matching: matching is None)
    """The class for which each output counts as correct, or −1. Absent if output `i` stands for class `i`."""

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        tolerance = 10**-CONFIDENCE_DECIMALS
        for index, (image_count, correct_count, confidence) in enumerate(self.bins):
            low, high = index / CALIBRATION_BIN_COUNT - tolerance, (index + 1) / CALIBRATION_BIN_COUNT + tolerance
            if correct_count > image_count or (image_count and not low <= confidence <= high):
                raise ValueError(f"bin {index} has an impossible correct count or mean confidence")
        if self.image_count == 0:
            raise ValueError("all bins are empty")
        return self

    @classmethod
    def from_predictions(
        cls, labels: np.ndarray, outputs: np.ndarray, confidence: np.ndarray, matching: np.ndarray
    ) -> Calibration:
        bin_indices = np.digitize(confidence, np.arange(1, CALIBRATION_BIN_COUNT) / CALIBRATION_BIN_COUNT, right=True)
        image_counts, correct_counts, confidence_sums = (
            np.bincount(bin_indices, weights, CALIBRATION_BIN_COUNT)
            for weights in (None, matching[outputs] == labels, confidence)
        )
        means = (confidence_sums / image_counts.clip(1)).round(CONFIDENCE_DECIMALS)
        columns = image_counts.astype(int).tolist(), correct_counts.astype(int).tolist(), means.tolist()
        return cls(
            bins=list(zip(*columns, strict=True)),
            matching=None if np.array_equal(matching, np.arange(len(matching))) else matching.tolist(),
        )

    @property
    def image_count(self) -> int:
        return sum(image_count for image_count, _, _ in self.bins)

    @property
    def correct_count(self) -> int:
        return sum(correct_count for _, correct_count, _ in self.bins)

    def compute_ece(self) -> float:
        """The top-label expected calibration error, in percent."""
        return 100 * sum(abs(correct - count * mean) for count, correct, mean in self.bins) / self.image_count


class OutlierDetection(Config):
    """A histogram of the outlier scores of the test images (the inliers) and of the outliers."""

    source: OutlierScoreSource
    bins: list[tuple[Count, Count, float]]
    """(inlier count, outlier count, U) for quantiles of the score, in ascending order.

    U is the bin's Mann-Whitney statistic, with which the AUROC is exact: the number of its (inlier, outlier) pairs in
    which the outlier has the higher score, where a tie counts half.
    """

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        if any(not 0 <= statistic <= inliers * outliers for inliers, outliers, statistic in self.bins):
            raise ValueError("a bin's U is not between 0 and its number of pairs")
        if self.inlier_count == 0 or self.outlier_count == 0:
            raise ValueError("the bins hold no inlier or no outlier")
        return self

    @classmethod
    def from_scores(cls, scores: np.ndarray, is_outlier: np.ndarray, source: OutlierScoreSource) -> OutlierDetection:
        # Equal scores have one rank, and therefore share a bin.
        bin_indices = np.searchsorted(np.sort(scores), scores) * ROC_BIN_COUNT // len(scores)
        bins = []
        for index in np.unique(bin_indices):
            inliers, outliers = (np.sort(scores[(bin_indices == index) & mask]) for mask in (~is_outlier, is_outlier))
            lower_counts = np.searchsorted(inliers, outliers, "left") + np.searchsorted(inliers, outliers, "right")
            bins.append((len(inliers), len(outliers), int(lower_counts.sum()) / 2))
        return cls(source=source, bins=bins)

    @property
    def inlier_count(self) -> int:
        return sum(inlier_count for inlier_count, _, _ in self.bins)

    @property
    def outlier_count(self) -> int:
        return sum(outlier_count for _, outlier_count, _ in self.bins)

    def compute_auroc(self) -> float:
        """The area under the ROC curve, in percent."""
        total, lower_inlier_count = 0.0, 0
        for inlier_count, outlier_count, statistic in self.bins:
            total += outlier_count * lower_inlier_count + statistic
            lower_inlier_count += inlier_count
        return 100 * total / (self.inlier_count * self.outlier_count)


def compute_binned_metrics(
    calibration: Calibration | None, outlier_detection: OutlierDetection | None
) -> dict[str, float]:
    metrics = {}
    if calibration:
        metrics[ECE] = calibration.compute_ece()
    if outlier_detection:
        metrics[AUROC] = outlier_detection.compute_auroc()
    return metrics
