"""The result of classifying one image."""

from typing import NamedTuple, Self


class _NameAndConfidence(NamedTuple):
    name: str | None
    """The class, `unnamed cluster 1` and so on, or `None` if the image shows none of the classes."""
    confidence: float
    """The probability that `nearest_class` is correct, given that the image shows one of the classes."""


class Prediction(_NameAndConfidence):
    """Unpacks and compares as `(name, confidence)`."""

    nearest_class: str
    """The most probable class. It equals `name` unless the image is rejected."""
    probabilities: dict[str, float] | None
    """The probability of each class, if requested."""

    def __new__(
        cls, name: str | None, confidence: float, nearest_class: str = "", probabilities: dict[str, float] | None = None
    ) -> Self:
        prediction = super().__new__(cls, name, confidence)
        prediction.nearest_class, prediction.probabilities = nearest_class, probabilities
        return prediction

    def __repr__(self) -> str:
        return f"Prediction(name={self.name!r}, confidence={self.confidence!r}, nearest_class={self.nearest_class!r})"
