"""Temperature scaling (Guo et al., 2017) with label smoothing, fitted to a few held-out predictions."""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from harness.api.settings import Config
from harness.runner.probabilities import TOP_OUTPUT_COUNT, TopProbabilities

MAX_PREDICTION_COUNT = 3000
# The prior of the log-scale is centered where the median gap between the top two logits is this value.
PRIOR_MARGIN, PRIOR_STD = 2.0, 1.5
# Its peak at scale 1 preserves a method that is calibrated already, which a fit to 30 labels would make worse.
IDENTITY_HEIGHT, IDENTITY_STD = 20.0, 0.2
# In the prior, no smoothing counts as much as this many of the other values.
ZERO_SMOOTHING_WEIGHT = 8
SMOOTHING_VALUES = (0, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# A model with more labels is more accurate than its logits show. These are the powers of the label ratio by which its
# temperature and smoothing are divided.
TEMPERATURE_EXPONENT, SMOOTHING_EXPONENT = 0.3, 0.4
MAX_LABEL_RATIO = 4


class Calibration(Config):
    """It never changes the most probable class."""

    temperature: float = Field(gt=0)
    smoothing: float = Field(ge=0, lt=1)
    """The weight of the uniform distribution. Unlike the temperature, it also softens probabilities of 0 and 1."""

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """`[N, K]` from logits or log-probabilities."""
        return (1 - self.smoothing) * (logits / self.temperature).softmax(1) + self.smoothing / logits.shape[1]

    def compute_confidence(self, predictions: TopProbabilities) -> np.ndarray:
        """The calibrated probability of each image's top output."""
        logits, output_counts = _stack_logits(predictions) / self.temperature, torch.tensor(predictions.output_counts)
        top = (logits[:, 0] - _compute_log_total(logits, output_counts)).exp()
        return ((1 - self.smoothing) * top + self.smoothing / output_counts).numpy()


def fit_calibration(
    predictions: TopProbabilities, labels: np.ndarray, sample_size: int, label_ratio: float = 1
) -> Calibration:
    """The posterior mean on a grid, given held-out `predictions` of `sample_size` independent images or groups.

    `label_ratio` is the number of labels of the model to calibrate, over that of the models that made `predictions`.
    """
    rows = slice(None, None, math.ceil(len(labels) / MAX_PREDICTION_COUNT))
    logits = _stack_logits(predictions)[rows]
    label_logits = torch.tensor(predictions.get_log_probability(labels)[rows], dtype=torch.float64)
    output_counts = torch.tensor(predictions.output_counts[rows], dtype=torch.float64)
    is_correct = torch.tensor((predictions.outputs[:, 0] == labels)[rows])
    sample_size = min(sample_size, len(logits))

    margins = logits[:, 0] - logits[:, 1]
    margins = margins[margins.isfinite() & (margins > 0)]
    offsets = torch.linspace(-4 * PRIOR_STD, 4 * PRIOR_STD, 161, dtype=torch.float64)
    log_scales = offsets + (math.log(PRIOR_MARGIN / margins.median()) if len(margins) else 0)
    smoothing = torch.tensor(SMOOTHING_VALUES, dtype=torch.float64)
    log_posterior = sample_size * torch.stack(
        [
            _compute_log_likelihood(
                scale * logits, scale * label_logits, output_counts, is_correct, smoothing, sample_size
            )
            for scale in log_scales.exp()
        ]
    )

    log_ratio = math.log(min(max(label_ratio, 1), MAX_LABEL_RATIO))
    log_scales = log_scales + TEMPERATURE_EXPONENT * log_ratio
    identity_peak = IDENTITY_HEIGHT * (-((log_scales / IDENTITY_STD) ** 2) / 2).exp()
    log_posterior += (identity_peak.log1p() - (offsets / PRIOR_STD) ** 2 / 2)[:, None]
    log_posterior[:, 0] += math.log(ZERO_SMOOTHING_WEIGHT)
    posterior = log_posterior.flatten().softmax(0).view_as(log_posterior)
    return Calibration(
        temperature=math.exp(-posterior.sum(1) @ log_scales),
        smoothing=float(posterior.sum(0) @ smoothing) * math.exp(-SMOOTHING_EXPONENT * log_ratio),
    )


def _stack_logits(predictions: TopProbabilities) -> Tensor:
    """Those of the top outputs, and a last column that stands for each of the others."""
    return torch.tensor(np.c_[predictions.log_probabilities, predictions.tail_log_probability], dtype=torch.float64)


def _compute_log_total(logits: Tensor, output_counts: Tensor) -> Tensor:
    """The logarithm of the softmax's denominator, for logits from `_stack_logits`."""
    tail = logits[:, -1] + (output_counts - TOP_OUTPUT_COUNT).clamp(min=0).log()
    return logits[:, :-1].logsumexp(1).logaddexp(tail)


def _compute_log_likelihood(
    logits: Tensor, label_logits: Tensor, output_counts: Tensor, is_correct: Tensor, smoothing: Tensor, sample_size: int
) -> Tensor:
    """For each `smoothing` value.

    It averages the likelihood of the label, which has less variance, with that of the top output being correct, which
    is what the confidence states.
    """
    log_total = _compute_log_total(logits, output_counts)
    top, label = (
        torch.lerp((values - log_total).exp(), 1 / output_counts, smoothing[:, None]).clamp(1e-12, 1 - 1e-12)
        for values in (logits[:, 0], label_logits)
    )
    observed = (label.log() + torch.where(is_correct, top, 1 - top).log()) / 2
    # As in Platt scaling, half an image has the opposite outcome, so that folds without errors do not yield certainty.
    opposite_fraction = 0.5 / (sample_size + 1)
    return torch.lerp(observed, torch.where(is_correct, 1 - top, top).log(), opposite_fraction).mean(1)
