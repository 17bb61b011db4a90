"""The open set: the pool also holds classes without labels, whose test images count only as outliers."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

import harness
from harness_protocols.label_budget import KnownClassBudget
from harness_protocols.ssl import Standard


class OpenSetConfig(KnownClassBudget):
    pool: Literal["all", "extra"] = "all"
    """`extra` excludes the training images from the pool, which then holds only the unlabeled part or `pool_data`."""


class OpenSet(harness.Protocol):
    name = "ossl"
    compare_tags = ("known_classes", "outliers")
    shown = ("auroc", "ece")
    Config = OpenSetConfig

    def split(self, catalog: harness.Catalog, seed: int) -> harness.Split:
        known = self.config.list_known_classes(catalog)
        if len(known) < 2:
            raise harness.InputError(f"ossl needs at least two known classes, got {len(known)}. Try --split known=2.")
        labeled, remaining = self.config.split_training_images(catalog, seed, known)
        test_labels = catalog.labels[catalog.test]
        is_known = np.isin(test_labels, known)
        return harness.Split(
            labeled=labeled,
            unlabeled=np.r_[remaining, catalog.extra] if self.config.pool == "all" else catalog.extra,
            test=catalog.test[is_known],
            known=known,
            outliers=catalog.test[~is_known & (test_labels >= 0)],
        )

    @classmethod
    def metrics(cls, confusions: Mapping[str, np.ndarray], split: harness.SplitSummary) -> dict[str, float]:
        return Standard.metrics(confusions, split)
