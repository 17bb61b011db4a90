"""Confidence intervals whose sampling unit is the image, or its group (a patient, a video, copies of one image).

An image's `correctness` is the fraction of repeats that classified it correctly. Repeats score the same images again,
so they do not increase the sample size. With `classes`, an interval is for the mean of the class means.
"""

from statistics import NormalDist

import numpy as np

from harness.api.settings import Config

ERROR_RATE = 0.05
Z = NormalDist().inv_cdf(1 - ERROR_RATE / 2)


class Interval(Config):
    """In percent, or in percentage points for a difference."""

    value: float
    low: float
    high: float

    @classmethod
    def from_fractions(cls, value: float, low: float, high: float) -> Interval:
        return cls(value=round(100 * value, 4), low=round(100 * low, 4), high=round(100 * high, 4))

    def format_score(self) -> str:
        return f"{self.value:.1f} ({self.low:.1f} to {self.high:.1f})"

    def format_difference(self) -> str:
        return f"{self.value:+.1f} ({self.low:+.1f} to {self.high:+.1f})"


def estimate_score(
    correctness: np.ndarray,
    classes: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    mean: float | None = None,
) -> Interval:
    """Wilson's interval for the mean of `correctness`, or around a corrected `mean`, at the effective sample size.

    Unequal classes reduce that size to Kish's, or below it if the errors are in the small classes. They also make the
    score more discrete, so half of the excess weight is added at both ends as a continuity correction.
    """
    weights = compute_weights(len(correctness), classes)
    mean, sample_size = float(weights @ correctness if mean is None else mean), 1 / (weights @ weights)
    if classes is not None:
        _, class_indices, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
        # Laplace smoothing, so that a small class without errors has a nonzero variance.
        recalls = (np.bincount(class_indices, correctness) + 1) / (class_sizes + 2)
        variance = (recalls * (1 - recalls) / class_sizes).sum() / len(class_sizes) ** 2
        sample_size = min(sample_size, recalls.mean() * (1 - recalls.mean()) / variance)
    correction = (weights.max() - 1 / len(weights)) / 2

    group_means, group_weights = _average_by_group(correctness, weights, groups)
    if len(group_weights) < len(weights):
        sample_size = min(sample_size, _estimate_clustered_sample_size(group_means, group_weights))
        # Without a correction, simulated coverage drops to 89% if one group is much larger than the others.
        correction = max(correction, (group_weights.max() - 1 / len(group_weights)) / 4)
    low = _compute_wilson_bound(mean - correction, sample_size, -Z)
    return Interval.from_fractions(mean, low, _compute_wilson_bound(mean + correction, sample_size, Z))


def estimate_difference(
    first: np.ndarray,
    second: np.ndarray,
    classes: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    comparison_count: int = 1,
) -> Interval:
    """The paired interval for the correctness `first` minus `second`, on the same images.

    It is Bonett and Price's adjusted Wald interval, weighted and over groups: one pseudo-observation favors `first`
    and one favors `second`. For `comparison_count` above 2, a one-sided Bonferroni correction widens it, so that the
    truly best method is declared worse than another with a probability of at most `ERROR_RATE`.
    """
    differences, weights = _average_by_group(first - second, compute_weights(len(first), classes), groups)
    center, standard_error = _estimate_smoothed_mean(differences, weights, (1, -1))
    margin = max(Z, NormalDist().inv_cdf(1 - ERROR_RATE / comparison_count)) * standard_error
    mean = float(weights @ differences)
    return Interval.from_fractions(mean, max(-1, min(mean, center - margin)), min(1, max(mean, center + margin)))


def _estimate_clustered_sample_size(group_means: np.ndarray, group_weights: np.ndarray) -> float:
    """The number of independent images whose mean has the cluster-robust variance of these groups.

    One entirely correct and one entirely wrong pseudo-group keep a few similar groups from counting as independent
    images. The lower limit, Kish's effective number of groups, is the case of perfect correlation within groups.
    """
    group_count = 1 / (group_weights @ group_weights)
    mean, standard_error = _estimate_smoothed_mean(group_means, group_weights, (1, 0))
    return max(group_count, mean * (1 - mean) / standard_error**2 * group_count / (group_count + 2))


def _estimate_smoothed_mean(
    values: np.ndarray, weights: np.ndarray, pseudo_values: tuple[float, float]
) -> tuple[float, float]:
    """The weighted mean and its standard error, after adding `pseudo_values` with the largest weight."""
    values, weights = np.r_[values, pseudo_values], np.r_[weights, weights.max(), weights.max()]
    weights = weights / weights.sum()
    mean = float(weights @ values)
    return mean, float(np.linalg.norm(weights * (values - mean)))


def _average_by_group(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and the total weight of every group."""
    if groups is None:
        return values, weights
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_weights = np.bincount(group_indices, weights)
    return np.bincount(group_indices, weights * values) / group_weights, group_weights


def _compute_wilson_bound(mean: float, sample_size: float, z: float) -> float:
    mean = min(1, max(0, mean))
    margin = z * (sample_size * mean * (1 - mean) + z**2 / 4) ** 0.5
    return max(0, (sample_size * mean + z**2 / 2 + margin) / (sample_size + z**2))


def compute_weights(image_count: int, classes: np.ndarray | None) -> np.ndarray:
    if classes is None:
        return np.full(image_count, 1 / image_count)
    _, class_indices, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    return 1 / (len(class_sizes) * class_sizes[class_indices])
