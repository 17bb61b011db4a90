"""The contract for protocols: they split the data and score the predictions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from harness.api import settings
from harness.api.declarations import DEFAULT_SORT_ORDER, KNOWN_CLASSES
from harness.api.matching import match_clusters
lazy from harness.api.catalog import Catalog

Role = Literal["labeled", "unlabeled", "test"]
# The metrics that the harness adds under every protocol.
ECE, AUROC = "ece", "auroc"


class SplitSummary(settings.Config):
    fingerprint: str
    """Covers each image's content, label and role, and the class order."""
    data_fingerprint: str
    """Covers all images of the catalog, so it is the same for every seed."""
    counts: dict[Role, NonNegativeInt]
    classes: list[str]
    """Known classes, then novel ones, then any that only the pool holds."""
    num_known: PositiveInt
    per_class: dict[Role, list[NonNegativeInt]]
    left_out: NonNegativeInt
    """Images that have no role."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Split:
    """Indices into a catalog, in any order: the harness shuffles them."""

    labeled: np.ndarray
    unlabeled: np.ndarray
    test: np.ndarray
    known: Sequence[int]
    """The classes that have labels. They become outputs 0, 1, 2 …"""
    novel: Sequence[int] = ()
    """Classes without labels that the method should discover. They become the next outputs."""
    score_pool: bool = False
    outliers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Images of no known or novel class, which are scored for outlier detection only. Not in the fingerprint."""
    labels: np.ndarray | None = None
    """The class that a method is given for each index of `labeled`, if not the true one."""


class Protocol(ABC):
    name: ClassVar[str]
    version: ClassVar[str] = "1"
    """Increment it when the metrics or a default change, to invalidate finished runs."""
    headline: ClassVar[str] = "accuracy"
    """The metric that ranks rows."""
    shown: ClassVar[tuple[str, ...]] = ()
    """Other metrics that tables show. Records hold them all."""
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """The metrics, such as an error rate, for which a lower value ranks higher."""
    added_metrics: ClassVar[tuple[str, ...]] = ()
    """Those of `metrics` that earlier records of this `version` lack. Such records stay valid on the leaderboard."""
    default_benchmark: ClassVar[str] = "digits"
    compare_tags: ClassVar[tuple[str, ...]] = (KNOWN_CLASSES,)
    """What the data contains. `compare` runs the methods that declare one of these tags, or the protocol's name."""
    sort_order: ClassVar[int] = DEFAULT_SORT_ORDER
    """Ascending order on the leaderboard. The first suitable protocol is the default of `compare`."""
    Config: ClassVar[type[Any]] = settings.Config
    """What a benchmark sets. `--shots` sets the field `shots`."""
    config: Any

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def split(self, catalog: Catalog, seed: int) -> Split:
        """A pure function of its arguments and `self.config`. Sample with `catalog.by_class`, not a generator."""

    def named_predictions(self, scores: np.ndarray, labels: np.ndarray, num_known: int) -> dict[str, np.ndarray]:
        """Additional predictions from the test scores of a method that has all class names. Each gets a matrix."""
        return {}

    @classmethod
    @abstractmethod
    def metrics(cls, confusions: Mapping[str, np.ndarray], split: SplitSummary) -> dict[str, float]:
        """Finite values, from counts `[true class, output]` alone, so that anyone can recompute them from a record.

        The matrices are `test`, `pool` if the pool is scored, and those of `named_predictions`.
        """

    def compute_score_metrics(
        self, scores: np.ndarray, probabilities: np.ndarray | None, labels: np.ndarray
    ) -> dict[str, float]:
        """Further metrics, from the test images' `[N, outputs]` scores and `[N]` true classes, numbered as outputs.

        `probabilities` is `None` if the method's conversion failed. Both matrices are only built if this is overridden.
        """
        return {}

    @classmethod
    def match_outputs(cls, confusions: Mapping[str, np.ndarray], split: SplitSummary, headline: str) -> np.ndarray:
        """The class for which each output counts as correct in the calibration error, or −1.

        By default a known class has its own output, and the other outputs are matched one-to-one to the other classes.
        """
        novel = match_clusters(confusions["test"][split.num_known :, split.num_known :])
        return np.r_[np.arange(split.num_known), np.where(novel < 0, -1, novel + split.num_known)]

    @classmethod
    def has_score_metrics(cls) -> bool:
        return cls.compute_score_metrics is not Protocol.compute_score_metrics

    @classmethod
    def is_lower_better(cls, metric: str) -> bool:
        return metric == ECE or metric in cls.lower_is_better
