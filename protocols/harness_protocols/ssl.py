"""The standard setting: a few labels in every class, and a pool of the same classes."""

from collections.abc import Mapping

import numpy as np

import harness
from harness_protocols.label_budget import LabelBudget
from harness_protocols.scoring import compute_percentages, count_correct


class Standard(harness.Protocol):
    name = "ssl"
    shown = ("ece",)
    Config = LabelBudget

    def split(self, catalog: harness.Catalog, seed: int) -> harness.Split:
        classes = range(len(catalog.classes))
        labeled, remaining = self.config.split_training_images(catalog, seed, classes)
        return harness.Split(
            labeled=labeled, unlabeled=np.r_[remaining, catalog.extra], test=catalog.test, known=classes
        )

    @classmethod
    def metrics(cls, confusions: Mapping[str, np.ndarray], split: harness.SplitSummary) -> dict[str, float]:
        return compute_percentages({"accuracy": (count_correct(confusions["test"]), confusions["test"])})
