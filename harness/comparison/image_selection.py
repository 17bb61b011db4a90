"""The images of a comparison by role, and the order in which labeled ones are sampled."""

from dataclasses import dataclass

import numpy as np

from harness.api.catalog import Catalog
from harness.api.group_splits import mark_first_in_group, rank_within_class
from harness.data.loaded_dataset import LoadedDataset


@dataclass(frozen=True, eq=False)
class ImageSelection:
    """Indices into the catalog. `test` is the user's test set, and is empty if there is none."""

    train: np.ndarray
    test: np.ndarray
    pool: np.ndarray

    @classmethod
    def from_dataset(cls, data: LoadedDataset) -> ImageSelection:
        catalog = data.catalog
        if data.held_out:
            return cls(np.union1d(catalog.train, catalog.test), catalog.test[:0], data.unlabeled)
        return cls(catalog.train, catalog.test, catalog.extra)

    @property
    def labeled(self) -> np.ndarray:
        return np.r_[self.train, self.test]

    def intersect_indices(self, indices: np.ndarray) -> ImageSelection:
        return ImageSelection(*(np.intersect1d(part, indices) for part in (self.train, self.test, self.pool)))

    def sort_labeled(self, catalog: Catalog, min_per_class: int) -> tuple[np.ndarray, int]:
        """An order whose every prefix is a stratified random sample, and the length of the shortest usable prefix.

        That prefix has `min_per_class` training images and one test image per class. Longer ones preserve the class
        proportions.
        """
        priorities, orders = [], []
        for part, min_count in ((self.train, min_per_class), (self.test, 1)):
            order = catalog.shuffle_indices(part, "sample")
            # Distinct groups come first, so that the shortest prefix can be split into folds.
            is_first = mark_first_in_group(catalog.labels[order], catalog.get_groups(order))
            orders.append(order := np.r_[order[is_first], order[~is_first]])
            labels = catalog.labels[order]
            ranks = rank_within_class(labels)
            priorities.append(np.where(ranks < min_count, -1, ranks / np.bincount(labels)[labels] * len(order)))
        priority = np.concatenate(priorities)
        return np.concatenate(orders)[np.argsort(priority, kind="stable")], int((priority < 0).sum())
