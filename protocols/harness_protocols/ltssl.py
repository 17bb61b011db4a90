"""Long tails: label counts fall geometrically from the first class to the last."""

from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from typing import Literal

import numpy as np
from pydantic import Field

import harness
from harness_protocols.label_budget import ImageCount, LabelBudget
from harness_protocols.scoring import compute_percentages, count_correct


class LongTailedConfig(LabelBudget):
    """`shots` is N₁, the first class's labels. With `share`, the data set's imbalance is preserved."""

    gamma: float | None = Field(None, ge=1)
    """γ, the ratio of the first class's label count to the last's. Default: 10, or `shots` if that is smaller."""
    pool: Literal["consistent", "uniform", "reversed", "extra"] = "consistent"
    """The pool's shape. `extra` is the data set's unlabeled part alone."""
    pool_head: ImageCount | None = None
    """M₁, the pool's largest class. Default: the largest that the remaining images allow."""


def compute_tail_counts(head_count: int, gamma: float, class_count: int) -> list[int]:
    """⌊head · γ^(−c / (C − 1))⌋ for each class c, the same on every machine."""
    counts, ratio, exponent = [], Fraction(str(gamma)), class_count - 1
    for label in range(class_count):
        value = head_count * gamma ** (-label / exponent)
        nearest = round(value)
        # Near an integer, rounding error can change the floor, so compare with exact arithmetic.
        is_near_integer = abs(value - nearest) < 1e-6
        counts.append(
            nearest - (nearest**exponent * ratio**label > head_count**exponent) if is_near_integer else int(value)
        )
    return counts


class LongTailed(harness.Protocol):
    name = "ltssl"
    compare_tags = ("known_classes", "imbalanced")
    shown = ("balanced_accuracy", "head", "middle", "tail", "ece")
    Config = LongTailedConfig

    def split(self, catalog: harness.Catalog, seed: int) -> harness.Split:
        config, classes = self.config, range(len(catalog.classes))
        if config.share:
            if config.gamma or config.pool_head or config.pool in ("uniform", "reversed"):
                raise harness.InputError(
                    "`share` preserves the data's imbalance, so `gamma`, `pool_head` and a pool shape do not apply."
                )
            labeled, remaining = config.split_training_images(catalog, seed, classes)
        else:
            labeled, remaining = self._sample_long_tail(catalog, seed)
        pool = catalog.extra if config.pool == "extra" else np.r_[remaining, catalog.extra]
        return harness.Split(labeled=labeled, unlabeled=pool, test=catalog.test, known=classes)

    def _sample_long_tail(self, catalog: harness.Catalog, seed: int) -> tuple[np.ndarray, np.ndarray]:
        config, indices_by_class = self.config, catalog.by_class(seed)
        gamma = config.gamma or min(10, config.shots)
        label_counts = compute_tail_counts(config.shots, gamma, len(indices_by_class))
        if label_counts[-1] == 0:
            raise harness.InputError(f"shots={config.shots} with gamma={gamma:g} leaves the last class no label.")
        class_splits = [catalog.take(indices_by_class[label], label, count) for label, count in enumerate(label_counts)]
        labeled, remaining = zip(*class_splits, strict=True)

        def compute_pool_counts(head_count: int) -> list[int]:
            counts = compute_tail_counts(head_count, 1 if config.pool == "uniform" else gamma, len(indices_by_class))
            return counts[::-1] if config.pool == "reversed" else counts

        def exceeds_remaining(head_count: int) -> bool:
            return any(
                count > len(indices) for count, indices in zip(compute_pool_counts(head_count), remaining, strict=True)
            )

        head_count = bisect_right(range(len(catalog.train) + 1), False, key=exceeds_remaining) - 1
        if config.pool_head:
            head_count = min(head_count, config.pool_head) if config.pool == "uniform" else config.pool_head
        pool = [
            catalog.take(indices, label, label_count + count)[0][label_count:]
            for label, (indices, label_count, count) in enumerate(
                zip(indices_by_class, label_counts, compute_pool_counts(head_count), strict=True)
            )
        ]
        return np.concatenate(labeled), np.concatenate(pool)

    @classmethod
    def metrics(cls, confusions: Mapping[str, np.ndarray], split: harness.SplitSummary) -> dict[str, float]:
        """Head, middle and tail are mean recalls over thirds of the classes, ranked by their label counts."""
        test = confusions["test"]
        has_test_images = test.sum(1) > 0
        recall = count_correct(test) / test.sum(1).clip(1)
        ranked = np.argsort(-np.array(split.per_class["labeled"]), kind="stable")
        group_size = max(1, len(ranked) // 3)
        groups = {"head": ranked[:group_size], "middle": ranked[group_size:-group_size], "tail": ranked[-group_size:]}
        return compute_percentages(
            {
                "accuracy": (count_correct(test), test),
                "balanced_accuracy": (recall, has_test_images),
                **{name: (recall[group], has_test_images[group]) for name, group in groups.items()},
            }
        )
