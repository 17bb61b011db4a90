"""Label budgets, and the classes that receive labels."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

import harness

ImageCount = Annotated[int, Field(gt=0, le=10**9)]


class LabelBudget(harness.Config):
    shots: ImageCount | None = None
    """Labels in each class."""
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Instead of `shots`: the fraction of each class that is labeled, rounded down."""

    @model_validator(mode="after")
    def _validate_single_budget(self) -> Self:
        if (self.shots is None) == (self.share is None):
            raise ValueError("set exactly one of `shots` and `share`")
        return self

    def split_training_images(
        self, catalog: harness.Catalog, seed: int, classes: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the labeled images of `classes`, and those of all other training images."""
        indices_by_class, count_or_fraction = catalog.by_class(seed), self.shots or self.share or 0
        labeled = np.concatenate(
            [catalog.take(indices_by_class[label], label, count_or_fraction)[0] for label in classes]
        )
        return labeled, np.setdiff1d(catalog.train, labeled)


class KnownClassBudget(LabelBudget):
    known: PositiveInt | Annotated[list[NonNegativeInt | str], Field(min_length=1)] | None = None
    """The classes that have labels: the first N, or a list of indices or names. Default: the first half."""

    def list_known_classes(self, catalog: harness.Catalog) -> list[int]:
        class_count = len(catalog.classes)
        if not isinstance(self.known, list):
            requested: Sequence[int | str] = range(min(self.known or (class_count + 1) // 2, class_count + 1))
        else:
            requested = self.known
        labels = [catalog.classes.index(item) if item in catalog.classes else item for item in requested]
        for label in labels:
            if isinstance(label, str) or label >= class_count:
                raise harness.InputError(f"known={self.known}, but the {class_count} classes do not include {label!r}.")
        return sorted({int(label) for label in labels})
