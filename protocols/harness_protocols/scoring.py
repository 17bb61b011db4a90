"""Percentages from confusion matrices, whose rows are true classes and whose columns are outputs."""

from collections.abc import Mapping

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

import harness


def count_correct(confusion: np.ndarray) -> np.ndarray:
    """The number of correct predictions in each class."""
    diagonal = confusion.diagonal()
    return np.pad(diagonal, (0, len(confusion) - len(diagonal)))


def match_densely(confusion: np.ndarray) -> np.ndarray:
    """`harness.match_clusters`, by SciPy's dense solver, whose tie-breaking `gcd_seen` and `gcd_novel` depend on."""
    rows, columns = linear_sum_assignment(confusion, maximize=True)
    matching = np.full(confusion.shape[1], -1)
    matching[columns] = rows
    return matching


def count_matched_by_class(confusion: np.ndarray) -> np.ndarray:
    """`count_correct` under the one-to-one matching of outputs to classes that maximizes the total."""
    matching, counts = match_densely(confusion), np.zeros(len(confusion), np.int64)
    rows, columns = matching[matching >= 0], np.flatnonzero(matching >= 0)
    counts[rows] = confusion[rows, columns]
    return counts


def count_matched_total(confusion: np.ndarray) -> np.int64:
    """`count_matched_by_class(confusion).sum()`, without a dense copy of the matrix."""
    matching = harness.match_clusters(confusion)
    return confusion[matching[matching >= 0], np.flatnonzero(matching >= 0)].sum()


def compute_percentages(ratios: Mapping[str, tuple[np.ndarray | np.int64, np.ndarray]]) -> dict[str, float]:
    """Each metric from its (correct, total) counts. A metric whose total is 0 is omitted."""
    return {name: 100 * float(correct.sum() / total.sum()) for name, (correct, total) in ratios.items() if total.sum()}
