"""Clustering metrics from a confusion matrix. They equal scikit-learn's, whose import would slow every command."""

import numpy as np


def compute_clustering_metrics(confusion: np.ndarray) -> dict[str, float]:
    """Normalized mutual information (by the arithmetic mean) and the adjusted Rand index, in percent."""
    rows, columns = np.nonzero(confusion)
    cells = confusion[rows, columns]
    class_sizes, cluster_sizes = np.bincount(rows, cells), np.bincount(columns, cells)
    if len(cells) == np.count_nonzero(class_sizes) == np.count_nonzero(cluster_sizes):
        return {"nmi": 100.0, "ari": 100.0}  # Equal partitions, which include those where both formulas give 0 / 0.

    entropy_sum = _compute_entropy(class_sizes) + _compute_entropy(cluster_sizes)
    mutual_information = max(0.0, entropy_sum - _compute_entropy(cells))
    class_pairs, cluster_pairs = _count_pairs(class_sizes), _count_pairs(cluster_sizes)
    expected_pairs = class_pairs * cluster_pairs / _count_pairs(cells.sum(keepdims=True))
    return {
        "nmi": 100 * mutual_information / (entropy_sum / 2),
        "ari": 100 * (_count_pairs(cells) - expected_pairs) / ((class_pairs + cluster_pairs) / 2 - expected_pairs),
    }


def _compute_entropy(counts: np.ndarray) -> float:
    fractions = counts[counts > 0] / counts.sum()
    return -float(fractions @ np.log(fractions))


def _count_pairs(counts: np.ndarray) -> float:
    return float(counts @ (counts - 1.0)) / 2
