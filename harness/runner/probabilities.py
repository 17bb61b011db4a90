"""Converting a method's scores to probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

from harness.api.method import Method
from harness.runner.failures import convert_system_exit
from harness.utils.errors import HarnessError

TOP_OUTPUT_COUNT = 32
# Probabilities that were computed in bf16 miss a sum of 1 by this much.
_SUM_TOLERANCE = 0.01


def mark_distributions(scores: torch.Tensor) -> torch.Tensor:
    """bool `[N]`: the rows that are probabilities already."""
    return (scores.amin(1) >= 0) & ((scores.sum(1) - 1).abs() <= _SUM_TOLERANCE)


def convert_to_probabilities(method: Method, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The probabilities, and their logarithms without underflow, in float64 on the CPU.

    Scores are read as logits, unless a row is a distribution already. A method whose scores are neither defines
    `probabilities(scores)`.
    """
    if convert := getattr(method, "probabilities", None):
        scores = convert(scores).detach()
    values = scores.to("cpu", torch.float64)
    if not values.amax(1).isfinite().all():
        raise HarnessError(f"{method.name} gave NaN or infinite scores; expected finite ones")
    totals = values.sum(1, keepdim=True)
    is_distribution = mark_distributions(values)
    probabilities, log_probabilities = values.softmax(1), values.log_softmax(1)
    probabilities[is_distribution] = values[is_distribution] / totals[is_distribution]
    log_probabilities[is_distribution] = probabilities[is_distribution].log()
    return probabilities, log_probabilities


@dataclass(frozen=True, eq=False)
class TopProbabilities:
    """Each image's most probable outputs, so that memory does not grow with the number of classes."""

    outputs: np.ndarray
    """int32 `[N, TOP_OUTPUT_COUNT]`, most probable first. Padded with -1 if there are fewer outputs."""
    log_probabilities: np.ndarray
    """float32, of the same shape. A probability of zero and the padding are -inf."""
    tail_log_probability: np.ndarray
    """float32 `[N]`: the logarithm of the mean probability of the remaining outputs."""
    output_counts: np.ndarray
    """int32 `[N]`."""

    @classmethod
    def from_log_probabilities(cls, values: torch.Tensor) -> TopProbabilities:
        image_count, output_count = values.shape
        top_values, outputs = values.topk(min(TOP_OUTPUT_COUNT, output_count))
        tail = values.scatter(1, outputs, -math.inf).logsumexp(1) - math.log(max(1, output_count - TOP_OUTPUT_COUNT))
        padding = (0, TOP_OUTPUT_COUNT - outputs.shape[1])
        return cls(
            F.pad(outputs, padding, value=-1).int().numpy(),
            F.pad(top_values, padding, value=-math.inf).float().numpy(),
            tail.float().numpy(),
            np.full(image_count, output_count, np.int32),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[TopProbabilities]) -> TopProbabilities:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def get_log_probability(self, outputs: np.ndarray) -> np.ndarray:
        """Of one output per image, such as its label. An output outside the top gets `tail_log_probability`."""
        top_values = np.where(self.outputs == outputs[:, None], self.log_probabilities, -np.inf).max(1)
        return np.maximum(top_values, self.tail_log_probability)


@dataclass(eq=False)
class ProbabilityConverter:
    """Converts the scores of one image set, chunk by chunk."""

    method: Method
    device: torch.device
    is_required: bool = False
    """Whether a failure of the method's `probabilities` is raised. Otherwise it is stored in `error`."""
    keep_chunks: bool = False
    keep_top_chunks: bool = False
    chunks: list[np.ndarray] = field(default_factory=list)
    top_chunks: list[TopProbabilities] = field(default_factory=list)
    error: str | None = None

    def compute_confidence(self, scores: np.ndarray) -> np.ndarray:
        """The probability of each image's predicted output, or NaN after a failure."""
        try:
            probabilities, log_probabilities = self._convert_scores(scores)
        except Exception as error:
            if self.is_required:
                raise
            self.error = f"{type(error).__name__}: {error}"
            return np.full(len(scores), np.nan)
        if self.keep_chunks:
            self.chunks.append(probabilities)
        if self.keep_top_chunks:
            self.top_chunks.append(TopProbabilities.from_log_probabilities(log_probabilities))
        return probabilities[np.arange(len(scores)), scores.argmax(1)]

    def _convert_scores(self, scores: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        with convert_system_exit(f"{self.method.name}.probabilities"):
            probabilities, log_probabilities = convert_to_probabilities(
                self.method, torch.tensor(scores, device=self.device)
            )
        if probabilities.shape != scores.shape:
            raise HarnessError(
                f"{self.method.name}.probabilities returned the shape {list(probabilities.shape)}; "
                f"expected {list(scores.shape)}"
            )
        return probabilities.numpy(), log_probabilities
