"""Linear classifiers with leave-one-out logits, and their weighted sum."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GAUSS_NEWTON_STEPS = 6
# Three weights need no more labels than this, and the fit is repeated in every round.
MAX_WEIGHT_FIT_LABEL_COUNT = 2000
# The standard deviation of the prior on the logarithm of each expert's weight.
LOG_WEIGHT_STD = 0.8
# Keeps the scatter matrix invertible when all images are equal.
MIN_PENALTY = 1e-6


class Expert(NamedTuple):
    """The classifier `features @ weight + bias`."""

    weight: Tensor
    bias: Tensor
    held_out: Tensor
    """The logits of each training image, had its own target been left out of the fit. Labeled images come first."""

    def scale_outputs(self, factors: Tensor) -> Expert:
        return Expert(*(part * factors for part in self))

    def pad_outputs(self, output_count: int, level: Tensor) -> Expert:
        """Append outputs whose logit is `level` for every image."""
        weight, bias, held_out = self.weight, self.bias - level, self.held_out - level
        return Expert(*(F.pad(part, (0, output_count - len(bias))) for part in (weight, bias, held_out)))


class RidgeRegression:
    """Weighted ridge regression on fixed features. They are whitened once, so each `fit` is two matrix products."""

    def __init__(self, features: Tensor, sample_weights: Tensor, strength: float) -> None:
        """The penalty is `strength` times an average image's contribution to the scatter matrix."""
        self.sample_weights = sample_weights[:, None] / sample_weights.sum()
        self.center = (self.sample_weights * features).sum(0)
        centered = features - self.center
        scatter = (self.sample_weights * centered).T @ centered
        penalty = strength * scatter.trace() / len(features) + MIN_PENALTY
        scatter.diagonal().add_(penalty)
        # With scatter = UᵀU, the whitened features are centered @ U⁻¹, and the solution is U⁻¹ whitenedᵀ targets.
        self.factor = torch.linalg.cholesky(scatter, upper=True)
        self.whitened = torch.linalg.solve_triangular(self.factor, centered, upper=True, left=False)
        # The coefficient of an image's own target in its prediction. The 1 is that of the intercept.
        self.leverage = self.sample_weights * (1 + self.whitened.square().sum(1, keepdim=True))

    def fit(self, targets: Tensor) -> Expert:
        """Predicts the targets minus their mean."""
        targets = targets - self.average(targets)
        coefficients = self.whitened.T @ (self.sample_weights * targets)
        held_out = (self.whitened @ coefficients - self.leverage * targets) / (1 - self.leverage).clamp(min=1e-6)
        weight = torch.linalg.solve_triangular(self.factor, coefficients, upper=True)
        return Expert(weight, -self.center @ weight, held_out)

    def average(self, targets: Tensor) -> Tensor:
        return (self.sample_weights * targets).sum(0)


def sum_experts(experts: Sequence[Expert], weights: Tensor) -> Expert:
    return Expert(*(torch.stack(parts, -1) @ weights for parts in zip(*experts, strict=True)))


def fit_expert_weights(logits: Tensor, labels: Tensor, sample_weights: Tensor, prior: Tensor) -> Tensor:
    """The weights that maximize the likelihood of `labels` under a log-normal prior whose median is `prior`.

    `logits` is `[labels, classes, experts]`, and the model is `softmax(logits @ weights)`.
    """
    rows = slice(None, None, 1 + len(labels) // MAX_WEIGHT_FIT_LABEL_COUNT)
    logits, labels, sample_weights = logits[rows], labels[rows], sample_weights[rows]
    margins = logits - logits[torch.arange(len(labels), device=labels.device), labels][:, None]
    log_ratios, prior_precision = torch.zeros_like(prior), LOG_WEIGHT_STD**-2
    for _ in range(GAUSS_NEWTON_STEPS):
        # The cross-entropy's gradient in the log-weights is the mean of `terms` under the softmax, and its
        # Gauss-Newton curvature is their covariance.
        terms = margins * prior * log_ratios.exp()
        probabilities = terms.sum(2, keepdim=True).softmax(1)
        means = (probabilities * terms).sum(1)
        deviations = terms - means[:, None]
        gradient = sample_weights @ means + prior_precision * log_ratios
        curvature = torch.einsum("nke,nkf->ef", sample_weights[:, None, None] * probabilities * deviations, deviations)
        curvature.diagonal().add_(prior_precision)
        step = torch.linalg.solve(curvature, gradient)
        log_ratios = log_ratios - step / step.abs().max().clamp(min=1)
    return prior * log_ratios.exp()
