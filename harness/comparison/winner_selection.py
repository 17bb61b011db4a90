"""The choice of the winner, and the score to expect from its saved model.

`correctness` is `[candidates, images]`: the fraction of repeats in which a candidate classified an image correctly.
"""

import math

import numpy as np

from harness.comparison import intervals
from harness.comparison.intervals import Interval

# A few labels cannot tell good candidates apart, so the preferred ones start ahead by this many images.
HEAD_START_IMAGE_COUNT = 2.5
BOOTSTRAP_COUNT = 500
# The error rate is modeled as `label_count ** -exponent`. The prior counts as much as this many misclassified images.
PRIOR_EXPONENT, PRIOR_ERROR_COUNT = 0.45, 30
# Between one halving and the next doubling, the curve flattens by this factor.
EXPONENT_DECAY = 0.8
MAX_LABEL_RATIO = 4


def select_winner(
    correctness: np.ndarray, is_preferred: np.ndarray, classes: np.ndarray | None, groups: np.ndarray
) -> int:
    """The row with the highest score, after the head start."""
    scores = correctness @ intervals.compute_weights(len(groups), classes)
    return int(np.argmax(scores.round(9) + _compute_head_starts(is_preferred, groups)))


def estimate_selection_bias(
    correctness: np.ndarray, is_preferred: np.ndarray, classes: np.ndarray | None, groups: np.ndarray
) -> float:
    """The fraction by which the winner's score is too high for having been selected on the images that scored it.

    This is bootstrap bias-corrected cross-validation (Tsamardinos et al., 2018) over groups: a winner is selected on
    each resample, and scored on the groups that the resample lacks.
    """
    weights, group_indices = intervals.compute_weights(len(groups), classes), np.unique(groups, return_inverse=True)[1]
    group_weights = np.bincount(group_indices, weights)
    group_totals = np.stack([np.bincount(group_indices, weights * row) for row in correctness])
    winner, head_starts = (
        select_winner(correctness, is_preferred, classes, groups),
        _compute_head_starts(is_preferred, groups),
    )
    generator, group_count, gaps = np.random.default_rng(0), len(group_weights), []
    for _ in range(BOOTSTRAP_COUNT):
        counts = np.bincount(generator.integers(group_count, size=group_count), minlength=group_count)
        if (is_held_out := counts == 0).any():
            selected = np.argmax(group_totals @ counts / (group_weights @ counts) + head_starts)
            gaps.append((group_totals[winner] - group_totals[selected]) @ is_held_out / (group_weights @ is_held_out))
    return float(np.mean(gaps)) if gaps else 0


def estimate_error_exponent(half_error: float, full_error: float, label_ratio: float, sample_size: int) -> float:
    """The exponent beyond `full_error`, from the error rates at two label counts whose ratio is `label_ratio`."""
    half_count, full_count = half_error * sample_size + 0.5, full_error * sample_size + 0.5
    exponent = EXPONENT_DECAY * math.log(half_count / full_count) / math.log(label_ratio)
    weight = half_count / (half_count + PRIOR_ERROR_COUNT)
    return max(0, weight * exponent + (1 - weight) * PRIOR_EXPONENT)


def estimate_expected_score(
    correctness: np.ndarray,
    classes: np.ndarray | None,
    groups: np.ndarray,
    selection_bias: float,
    label_ratio: float,
    exponent: float,
) -> Interval:
    """The score of one row, without `selection_bias`, and extrapolated to `label_ratio` times as many labels.

    The exponent is uncertain, so the interval covers 0.5 to 1.5 times its value.
    """
    score = correctness @ intervals.compute_weights(len(correctness), classes)
    error, factor = min(1, max(0, 1 - score + selection_bias)), min(label_ratio, MAX_LABEL_RATIO) ** -exponent
    estimates = [
        intervals.estimate_score(correctness, classes, groups, mean=max(0, 1 - error * factor**power))
        for power in (0.5, 1, 1.5)
    ]
    low, high = min(estimate.low for estimate in estimates), max(estimate.high for estimate in estimates)
    return Interval(value=estimates[1].value, low=low, high=high)


def _compute_head_starts(is_preferred: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return is_preferred * HEAD_START_IMAGE_COUNT / len(np.unique(groups))
