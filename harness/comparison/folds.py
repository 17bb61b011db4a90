"""The splits of a comparison: repeated stratified cross-validation, or the user's test set."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from harness.api.declarations import IMBALANCED
from harness.api.group_splits import assign_folds, mark_first_in_group, mark_splittable, rank_within_class
from harness.api.protocol import Split
from harness.comparison.image_selection import ImageSelection
from harness.runner.splits import LoadedBenchmark, SeedSplit
from harness.utils.errors import InputError

# Small, so that a method that takes a minute per run can score every labeled image.
MAX_FOLD_COUNT = 3
MAX_REPEAT_COUNT = 3
TARGET_PREDICTION_COUNT = 1000
MAX_HALVING_COUNT = 4
# A class never loses its last label, so a halving may remove almost none. One that retains more than this is skipped.
MAX_RETAINED_FRACTION = 0.9
IMBALANCE_RATIO = 2


class Fold(NamedTuple):
    repeat: int
    part: int
    halving_count: int = 0
    """How many times the labels of every class are halved, for the learning curve."""
    with_pool: bool = True
    """Whether the method gets the unlabeled images."""
    with_shots: bool = True
    """False ignores `shots`, as the refit does."""


class Folds:
    """All methods get the same splits. A held-out group is in neither the labeled set nor the pool of its fold."""

    def __init__(
        self, loaded_benchmark: LoadedBenchmark, selection: ImageSelection, num_known: int, shots: int | None
    ) -> None:
        self.loaded_benchmark, self.selection = loaded_benchmark, selection
        self.num_known, self.shots = num_known, shots
        self.catalog = loaded_benchmark.data.catalog
        self.labels = self.catalog.labels
        if len(selection.test):
            self.scored_indices, self.fold_count = selection.test, 1
        else:
            # A class's only group cannot be held out. An ungrouped image is a group of one.
            labels, groups = self.labels[selection.train], self.catalog.get_groups(selection.train)
            is_scored = mark_splittable(labels, groups)
            if not is_scored.any():
                raise InputError("The sampled images have too few groups for cross-validation. Increase --time.")
            self.scored_indices = selection.train[is_scored]
            group_counts = np.bincount(labels[is_scored & mark_first_in_group(labels, groups)])
            self.fold_count = min(MAX_FOLD_COUNT, int(np.median(group_counts[group_counts > 0])))
        required_repeats = math.ceil(TARGET_PREDICTION_COUNT / len(self.scored_indices))
        self.repeat_count = MAX_REPEAT_COUNT if shots else min(MAX_REPEAT_COUNT, required_repeats)
        self._splits: dict[Fold, SeedSplit] = {}
        self._partitions: dict[int, list[np.ndarray]] = {}

    @cached_property
    def uses_balanced_accuracy(self) -> bool:
        class_sizes = np.unique(self.labels[self.scored_indices], return_counts=True)[1]
        is_imbalanced = bool(class_sizes.max() >= IMBALANCE_RATIO * class_sizes.min())
        return is_imbalanced or IMBALANCED in self.loaded_benchmark.protocol.compare_tags

    @property
    def has_new_classes(self) -> bool:
        return len(self.catalog.classes) > self.num_known

    @property
    def has_pool(self) -> bool:
        return any(len(self.create_split(fold).split.unlabeled) for fold in self.list_folds())

    @cached_property
    def halving_counts(self) -> list[int]:
        """The values of `Fold.halving_count` above 0 that the learning curve uses."""
        sizes = [len(self.create_split(Fold(0, 0, count)).split.labeled) for count in range(MAX_HALVING_COUNT + 1)]
        return list(
            takewhile(lambda count: sizes[count] <= MAX_RETAINED_FRACTION * sizes[count - 1], range(1, len(sizes)))
        )

    def set_pool(self, pool: np.ndarray) -> None:
        """Call it before any run on a fold `with_pool`."""
        self.selection = replace(self.selection, pool=pool)
        self._splits = {fold: split for fold, split in self._splits.items() if not fold.with_pool}

    def list_folds(
        self, repeat: int = 0, halving_count: int = 0, with_pool: bool = True, with_shots: bool = True
    ) -> list[Fold]:
        """One round of cross-validation, which scores every image once."""
        return [Fold(repeat, part, halving_count, with_pool, with_shots) for part in range(self.fold_count)]

    def create_split(self, fold: Fold) -> SeedSplit:
        if fold not in self._splits:
            self._splits[fold] = self._build_seed_split(fold.repeat, *self._assign_roles(fold))
        return self._splits[fold]

    def create_refit_split(self, labeled: np.ndarray, with_pool: bool, shots: int | None) -> SeedSplit:
        """A split without test images, for the saved model. Labeled images beyond `shots` per class join the pool."""
        labeled = self.catalog.shuffle_indices(labeled, "draw 0")
        keep_mask = rank_within_class(self.labels[labeled]) < (shots or len(labeled))
        pool = np.r_[labeled[~keep_mask], self.selection.pool]
        return self._build_seed_split(0, labeled[keep_mask], pool if with_pool else pool[:0], labeled[:0])

    def count_labels(self, folds: Sequence[Fold]) -> float:
        """The mean number of training labels."""
        return float(np.mean([len(self.create_split(fold).split.labeled) for fold in folds]))

    def _assign_roles(self, fold: Fold) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The labeled, pool and test indices."""
        test = self.selection.test
        if len(test) == 0:
            if fold.repeat not in self._partitions:
                self._partitions[fold.repeat] = self._partition_images(fold.repeat)
            test = self._partitions[fold.repeat][fold.part]
        train = self.catalog.shuffle_indices(np.setdiff1d(self.selection.train, test), f"draw {fold.repeat}")
        labels, shots = self.labels[train], self.shots if fold.with_shots else None
        ranks, label_limits = rank_within_class(labels), np.bincount(labels).clip(max=shots or len(train))[labels]
        pool = np.r_[train[ranks >= label_limits], self.catalog.exclude_groups(self.selection.pool, test)]
        return train[ranks < label_limits / 2**fold.halving_count], pool if fold.with_pool else pool[:0], test

    def _partition_images(self, repeat: int) -> list[np.ndarray]:
        order = self.catalog.shuffle_indices(self.scored_indices, f"folds {repeat}")
        if self.catalog.has_groups(order):
            parts = assign_folds(self.labels[order], self.catalog.get_groups(order), self.fold_count)
            return [order[parts == part] for part in range(self.fold_count)]
        order = order[np.argsort(self.labels[order], kind="stable")]
        return [order[part :: self.fold_count] for part in range(self.fold_count)]

    def _build_seed_split(self, seed: int, labeled: np.ndarray, pool: np.ndarray, test: np.ndarray) -> SeedSplit:
        known, novel = range(self.num_known), range(self.num_known, len(self.catalog.classes))
        return SeedSplit(
            self.loaded_benchmark, seed, Split(labeled=labeled, unlabeled=pool, test=test, known=known, novel=novel)
        )
