"""The open world: the pool and the test set also hold novel classes, which have no labels.

Papers score this in three ways. All of them are computed here, from one set of predictions.
"""

from collections.abc import Mapping

import numpy as np

import harness
from harness_protocols.clustering import compute_clustering_metrics
from harness_protocols.label_budget import KnownClassBudget
from harness_protocols.scoring import (
    compute_percentages,
    count_correct,
    count_matched_by_class,
    count_matched_total,
    match_densely,
)


class OpenWorldConfig(KnownClassBudget):
    score_pool: bool = False
    """Also predict the pool, which may be far larger than the test set."""


class OpenWorld(harness.Protocol):
    name = "owssl"
    compare_tags = ("novel_classes",)
    headline = "all"
    shown = ("all", "seen", "novel", "gcd_all", "nmi", "ari", "ece")
    added_metrics = ("nmi", "ari")
    Config = OpenWorldConfig

    def split(self, catalog: harness.Catalog, seed: int) -> harness.Split:
        known = self.config.list_known_classes(catalog)
        if not (novel := sorted(set(range(len(catalog.classes))) - set(known))):
            raise harness.InputError(f"owssl needs a novel class, but all {len(known)} classes are known.")
        labeled, remaining = self.config.split_training_images(catalog, seed, known)
        return harness.Split(
            labeled=labeled,
            unlabeled=np.r_[remaining, catalog.extra],
            test=catalog.test,
            known=known,
            novel=novel,
            score_pool=self.config.score_pool,
        )

    def named_predictions(self, scores: np.ndarray, labels: np.ndarray, num_known: int) -> dict[str, np.ndarray]:
        """Base-to-new: a known-class image is classified among known classes, and a novel one among novel classes."""
        base, new = scores[:, :num_known].argmax(1), num_known + scores[:, num_known:].argmax(1)
        return {"base_to_new": np.where(labels < num_known, base, new)}

    @classmethod
    def metrics(cls, confusions: Mapping[str, np.ndarray], split: harness.SplitSummary) -> dict[str, float]:
        test, num_known = confusions["test"], split.num_known
        seen, novel = count_correct(test)[:num_known], count_matched_total(test[num_known:, num_known:])
        ratios: dict[str, tuple[np.ndarray | np.int64, np.ndarray]] = {
            "all": (np.r_[seen, novel], test),
            "seen": (seen, test[:num_known]),
            "novel": (novel, test[num_known:]),
            # ORCA and OwMatch match any output to any class.
            "orca_all": (count_matched_total(test), test),
            "orca_novel": (count_matched_total(test[num_known:]), test[num_known:]),
        }
        if (pool := confusions.get("pool")) is not None:
            # GCD computes all three metrics from one matching.
            matched = count_matched_by_class(pool)
            ratios |= {
                "gcd_all": (matched, pool),
                "gcd_seen": (matched[:num_known], pool[:num_known]),
                "gcd_novel": (matched[num_known:], pool[num_known:]),
                "pool_seen": (count_correct(pool)[:num_known], pool[:num_known]),
            }
        if (base_to_new := confusions.get("base_to_new")) is not None:
            ratios |= {
                "named_all": (count_correct(test), test),
                "base": (count_correct(base_to_new)[:num_known], base_to_new[:num_known]),
                "new": (count_correct(base_to_new)[num_known:], base_to_new[num_known:]),
            }
        return compute_percentages(ratios) | compute_clustering_metrics(test)

    @classmethod
    def match_outputs(
        cls, confusions: Mapping[str, np.ndarray], split: harness.SplitSummary, headline: str
    ) -> np.ndarray:
        if headline.startswith("gcd_") and "pool" in confusions:
            return match_densely(confusions["pool"])
        if headline.startswith("orca_"):
            return harness.match_clusters(confusions["test"])
        if headline == "named_all":
            return np.arange(confusions["test"].shape[1])
        return super().match_outputs(confusions, split, headline)
