"""Select the images that best cover the pool: MaxHerding (arXiv:2407.12212), weighted by uncertainty in later rounds.

The weighting follows UHerding (arXiv:2412.20644), with margin ranks instead of calibrated margins and a fixed kernel.
"""

import heapq

import numpy as np
lazy from scipy.stats import rankdata
lazy from sklearn.linear_model import Ridge

KERNEL_BLOCK_SIZE = 1024
# With fewer labels per class, the weighting lowers accuracy.
MIN_LABELS_PER_CLASS_FOR_UNCERTAINTY = 3
RIDGE_PENALTY = 0.3


def select_by_coverage(pool: np.ndarray, labeled: np.ndarray, labels: np.ndarray, count: int) -> list[int]:
    """Up to `count` indices into `pool`, best first. `pool` and `labeled` are float32 features `[N, D]`.

    An image's coverage is its greatest kernel value to a labeled or selected image. Each step selects the image that
    adds most to the pool's weighted coverage. Time and memory are quadratic in `len(pool)`.
    """
    pool, labeled = np.split(_center_features(np.r_[pool, labeled]), [len(pool)])
    weights = _compute_uncertainty(pool, labeled, labels)
    kernel = _compute_kernel(pool, pool)
    coverage = np.zeros(len(pool), np.float32)
    for start in range(0, len(labeled), KERNEL_BLOCK_SIZE):
        coverage = np.maximum(coverage, _compute_kernel(labeled[start : start + KERNEL_BLOCK_SIZE], pool).max(0))

    # Gains only decrease, so a stale gain is an upper bound, and only the top of the heap needs recomputing.
    heap = [(-np.inf, index) for index in range(len(pool))]
    selected: list[int] = []
    while heap and len(selected) < count:
        _, index = heapq.heappop(heap)
        entry = (-float(np.maximum(kernel[index] - coverage, 0) @ weights), index)
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            selected.append(index)
            coverage = np.maximum(coverage, kernel[index])
    return selected


def _center_features(features: np.ndarray) -> np.ndarray:
    """Unit vectors without the mean, which dominates the features of a narrow domain such as one family of birds."""
    centered = features - features.mean(0)
    return centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(min=1e-6)


def _compute_uncertainty(pool: np.ndarray, labeled: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Weights in (0, 1]: the rank of each pool image's margin under a ridge classifier, 1 for the smallest."""
    classes = np.unique(labels)
    if len(classes) < 2 or len(labels) < MIN_LABELS_PER_CLASS_FOR_UNCERTAINTY * len(classes):
        return np.ones(len(pool), np.float32)
    scores = Ridge(RIDGE_PENALTY).fit(labeled, (labels[:, None] == classes).astype(np.float32)).predict(pool)
    second_scores, top_scores = np.partition(scores, -2)[:, -2:].T
    return (rankdata(second_scores - top_scores) / len(pool)).astype(np.float32)


def _compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """exp(-‖x - y‖²) for unit vectors, computed in place."""
    kernel = first @ second.T
    kernel -= 1
    kernel *= 2
    return np.exp(kernel, out=kernel)
