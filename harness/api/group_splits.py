"""Stratified splits that never divide a group of images.

Each function takes the labels and group ids of shuffled images, and visits groups in order of first appearance.
scikit-learn's `StratifiedGroupKFold` would allocate a dense matrix of groups by classes.
"""

from collections.abc import Iterator

import numpy as np


def select_holdout(labels: np.ndarray, groups: np.ndarray, target_counts: np.ndarray) -> np.ndarray:
    """A mask of whole groups with about `target_counts` images of each class. Every class keeps a training image."""
    class_counts, test_counts = np.bincount(labels), np.zeros_like(target_counts)
    mask = np.zeros(len(labels), bool)
    candidates = list(_iterate_groups(labels, groups))
    # The second pass gives test images to the classes whose groups all overshoot the target.
    for is_second_pass in (False, True):
        for member_indices, classes, counts in sorted(candidates, key=lambda group: is_second_pass * len(group[0])):
            current_counts, targets = test_counts[classes], target_counts[classes]
            if mask[member_indices[0]] or (current_counts + counts == class_counts[classes]).any():
                continue
            reduces_error = (counts * (2 * (targets - current_counts) - counts) / class_counts[classes]).sum() > 0
            if (current_counts == 0).any() if is_second_pass else reduces_error:
                mask[member_indices] = True
                test_counts[classes] += counts
    return mask


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int) -> np.ndarray:
    """Each image's fold. A group goes to the fold that has the fewest images of its classes."""
    class_counts = np.bincount(labels)
    fold_counts, fold_sizes = np.zeros((fold_count, len(class_counts)), np.int64), np.zeros(fold_count, np.int64)
    folds = np.empty(len(labels), np.int64)
    for member_indices, classes, counts in _iterate_groups(labels, groups):
        current_counts = fold_counts[:, classes]
        untrained_class_counts = (current_counts + counts == class_counts[classes]).sum(1)
        fold = np.lexsort([fold_sizes, current_counts @ (counts / class_counts[classes]), untrained_class_counts])[0]
        folds[member_indices] = fold
        fold_counts[fold, classes] += counts
        fold_sizes[fold] += len(member_indices)
    return folds


def rank_within_class(labels: np.ndarray) -> np.ndarray:
    """For every entry, the number of earlier entries with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def mark_first_in_group(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A mask of the first image of each class in each group."""
    mask = np.zeros(len(labels), bool)
    mask[np.unique(np.c_[labels, groups], axis=0, return_index=True)[1]] = True
    return mask


def mark_splittable(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A mask of the images whose group can be held out without removing a whole class from training."""
    group_counts = np.bincount(labels[mark_first_in_group(labels, groups)])
    return ~np.isin(groups, groups[group_counts[labels] == 1])


def _iterate_groups(labels: np.ndarray, groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each group's indices, its classes, and its image count in each of them."""
    indices_by_group: dict[int, list[int]] = {}
    for index, group in enumerate(groups.tolist()):
        indices_by_group.setdefault(group, []).append(index)
    for indices in indices_by_group.values():
        classes, counts = np.unique(labels[indices], return_counts=True)
        yield np.array(indices), classes, counts
