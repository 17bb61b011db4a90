"""A split that is scored on images held out of the training part, in place of the test part."""

from collections import Counter
from dataclasses import replace

import numpy as np

from harness.api.catalog import Catalog
from harness.api.protocol import Split
from harness.data.groups import label_components
from harness.utils.errors import InputError

MIN_FRACTION, MAX_FRACTION = 0.1, 0.25
PREFERRED_CLASS_SIZE = 25


def create_validation_split(catalog: Catalog, split: Split, seed: int, *, is_balanced: bool) -> Split:
    """`split` with the same labeled images, and with held-out training images as its `test` and `outliers`.

    The result does not depend on the images of `catalog.test`. With `is_balanced`, every class gets the same count.
    """
    if np.isin(split.labeled, catalog.test).any():
        raise InputError("--validate cannot be used: the protocol labels images of the test part.")
    groups, pool = _merge_groups_and_copies(catalog), split.unlabeled[~np.isin(split.unlabeled, catalog.test)]
    # A protocol may take its own test images from the training part.
    reserved = np.r_[split.labeled, np.setdiff1d(np.r_[split.test, split.outliers], catalog.test)].astype(np.int64)
    candidates = catalog.train[~np.isin(groups[catalog.train], groups[reserved])]
    candidates = catalog.shuffle_indices(candidates, f"validation {seed}")
    candidates = candidates[np.argsort(np.isin(groups[candidates], groups[pool]), kind="stable")]
    class_sizes = np.bincount(catalog.labels[catalog.train], minlength=len(catalog.classes))
    target_counts = _compute_target_counts(class_sizes, is_balanced)
    selected_groups = _select_groups(catalog.labels, groups, candidates, pool, target_counts.tolist())
    held_out = candidates[np.isin(groups[candidates], selected_groups)]

    scored_classes = [*split.known, *split.novel]
    for label in np.setdiff1d(scored_classes, catalog.labels[held_out]):
        raise InputError(_describe_missing_class(catalog, split, candidates, label))
    is_scored = np.isin(catalog.labels[held_out], scored_classes)
    return replace(
        split,
        unlabeled=pool[~np.isin(groups[pool], selected_groups)],
        test=held_out[is_scored],
        outliers=held_out[~is_scored] if len(split.outliers) else held_out[:0],
        score_pool=False,  # The pool's hidden labels belong to the final score.
    )


def _compute_target_counts(class_sizes: np.ndarray, is_balanced: bool) -> np.ndarray:
    """One fraction of every class, so that the class distribution is that of the training part."""
    mean_size = class_sizes[class_sizes > 0].mean()
    fraction = np.clip(PREFERRED_CLASS_SIZE / mean_size, MIN_FRACTION, MAX_FRACTION)
    sizes = np.full(len(class_sizes), mean_size) if is_balanced else class_sizes
    return np.rint(fraction * sizes).astype(np.int64).clip(min=1)


def _merge_groups_and_copies(catalog: Catalog) -> np.ndarray:
    """Group ids that also join identical images, which the catalog of a curated data set does not."""
    indices = np.r_[catalog.train, catalog.extra]
    pairs = []
    for keys in (catalog.ids[indices].view("V16").ravel(), catalog.get_groups(indices)):
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        pairs.append(np.c_[indices, indices[first_indices[inverse]]])
    return label_components(len(catalog.ids), np.concatenate(pairs))


def _select_groups(
    labels: np.ndarray, groups: np.ndarray, candidates: np.ndarray, pool: np.ndarray, target_counts: list[int]
) -> list[int]:
    """Groups of `candidates`, in their order, with about `target_counts` images of each class."""
    candidate_labels = _list_labels_by_group(labels[candidates], groups[candidates])
    pool = pool[labels[pool] >= 0]
    pool_labels, pool_sizes = _list_labels_by_group(labels[pool], groups[pool]), Counter(labels[pool].tolist())
    held_out_counts, removed_counts = Counter[int](), Counter[int]()
    selected_groups: list[int] = []

    def select_group(group: int, max_pool_fraction: float) -> None:
        removed = Counter(pool_labels.get(group, ()))
        if all(
            (total := removed_counts[label] + count) < pool_sizes[label]
            and total <= max_pool_fraction * pool_sizes[label]
            for label, count in removed.items()
        ):
            selected_groups.append(group)
            held_out_counts.update(candidate_labels.pop(group))
            removed_counts.update(removed)

    for group, members in list(candidate_labels.items()):
        if any(held_out_counts[label] < target_counts[label] for label in members):
            error_reduction = sum(
                count * (2 * (target_counts[label] - held_out_counts[label]) - count) / target_counts[label]
                for label, count in Counter(members).items()
            )
            if error_reduction > 0:
                select_group(group, max_pool_fraction=0.5)
    # A class whose groups are all too large gets the smallest one.
    for group, members in sorted(candidate_labels.items(), key=lambda item: len(item[1])):
        if not all(held_out_counts[label] for label in members):
            select_group(group, max_pool_fraction=1)
    return selected_groups


def _list_labels_by_group(labels: np.ndarray, groups: np.ndarray) -> dict[int, list[int]]:
    labels_by_group: dict[int, list[int]] = {}
    for label, group in zip(labels.tolist(), groups.tolist(), strict=True):
        labels_by_group.setdefault(group, []).append(label)
    return labels_by_group


def _describe_missing_class(catalog: Catalog, split: Split, candidates: np.ndarray, label: int) -> str:
    train_count, labeled_count, candidate_count = (
        np.sum(catalog.labels[indices] == label) for indices in (catalog.train, split.labeled, candidates)
    )
    reasons = [f"{labeled_count} are labeled"]
    if (grouped_count := train_count - labeled_count - candidate_count) > 0:
        reasons.append(f"{grouped_count} share a group with a labeled image")
    if candidate_count:
        reasons.append("holding out any other would leave a class without pool images")
    return (
        f"--validate cannot hold out an image of class {catalog.classes[label]!r}: of its {train_count} training "
        f"images, {', and '.join(reasons)}. Use fewer labels (--shots), or add images."
    )
