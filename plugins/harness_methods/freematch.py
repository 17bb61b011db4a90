"""FreeMatch (Wang et al., ICLR 2023), as microsoft/Semi-supervised-learning has it.

It is FixMatch with thresholds that follow the network's own confidence, and a term for fairness between the classes.

Departures:
- Network, views and scoring are those of this package's FixMatch, with its departures. The authors' strong view always
  applies both of its operations and draws the cutout's size, and they report their best test.
- Photos get the labels-only ResNet-50 recipe, not the paper's for ImageNet.
- `short` and `quick` shrink the run, and `quick` lets the thresholds move sooner; records hold these settings.
"""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

import harness
from harness.kit import consistency, training
from harness.kit.backbones import Finetune


class FreeMatchConfig(consistency.ConsistencyConfig):
    threshold_decay: float = Field(0.999, ge=0, lt=1)
    """The decay of the EMAs behind the thresholds and the fairness term (λ in the paper)."""
    fairness_weight: NonNegativeFloat = 0.01


class Thresholds(nn.Module):
    """EMAs over the pool's weak views, which start as those of a uniform prediction."""

    confidence: Tensor
    """τ: the largest probability, and the global threshold."""
    probabilities: Tensor
    """p̃: each class's probability."""
    histogram: Tensor
    """h̃: each class's fraction of the pseudo-labels."""

    def __init__(self, num_classes: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("confidence", torch.tensor(1 / num_classes))
        self.register_buffer("probabilities", torch.full([num_classes], 1 / num_classes))
        self.register_buffer("histogram", torch.full([num_classes], 1 / num_classes))

    def update(self, probabilities: Tensor) -> None:
        self.confidence.lerp_(probabilities.amax(1).mean(), 1 - self.decay)
        self.probabilities.lerp_(probabilities.mean(0), 1 - self.decay)
        self.histogram.lerp_(encode_argmax(probabilities).mean(0), 1 - self.decay)

    def compute_class_thresholds(self) -> Tensor:
        return self.confidence * (self.probabilities / self.probabilities.max())


def encode_argmax(probabilities: Tensor) -> Tensor:
    """Each row's most probable class, one-hot."""
    return F.one_hot(probabilities.argmax(1), probabilities.shape[1]).to(probabilities.dtype)


def normalize_by_histogram(probabilities: Tensor, histogram: Tensor) -> Tensor:
    """SumNorm(p / h), with 0 for a class whose histogram entry is 0."""
    ratios = probabilities * histogram.reciprocal().nan_to_num(posinf=0)
    total = ratios.sum()
    return ratios / torch.where(total > 0, total, 1)


def compute_fairness_loss(strong_logits: Tensor, accepted: Tensor, thresholds: Thresholds) -> Tensor:
    """Minus the cross-entropy from the EMAs to the accepted strong views' mean; 0 if no view is accepted."""
    probabilities, mask = strong_logits.softmax(1), accepted[:, None]
    predicted = normalize_by_histogram((mask * probabilities).sum(0), (mask * encode_argmax(probabilities)).sum(0))
    target = normalize_by_histogram(thresholds.probabilities, thresholds.histogram)
    return accepted.any() * (target * (predicted + 1e-12).log()).sum()


class FreeMatchLoss(nn.Module):
    def __init__(self, config: FreeMatchConfig, num_classes: int) -> None:
        super().__init__()
        self.config = config
        self.thresholds = Thresholds(num_classes, config.threshold_decay)

    def forward(self, batch: consistency.Batch) -> training.Losses:
        probabilities = batch.weak_logits.detach().softmax(1)
        self.thresholds.update(probabilities)
        confidence, pseudo_labels = probabilities.max(1)
        thresholds = self.thresholds.compute_class_thresholds()[pseudo_labels]
        accepted = confidence >= thresholds
        losses = consistency.compute_pseudo_label_losses(batch, pseudo_labels, accepted, self.config.unlabeled_weight)
        fairness_loss = compute_fairness_loss(batch.strong_logits, accepted, self.thresholds)
        loss = losses["loss"] + self.config.fairness_weight * fairness_loss
        return losses | {"loss": loss, "fairness_loss": fairness_loss, "threshold": thresholds.mean()}


class FreeMatch(consistency.ConsistencyMethod):
    name = "freematch"
    Config = FreeMatchConfig
    presets = {
        **consistency.PRESETS,
        "quick": harness.Preset({"threshold_decay": 0.99}, base=consistency.PRESETS["quick"]),
    }

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        return super().get_backbone_settings(preset, finetune) | {"threshold_decay": 0.99}

    def build_loss(self, task: harness.Task, pool_size: int, feature_dim: int) -> nn.Module:
        loss = FreeMatchLoss(self.config, task.num_outputs)
        self.thresholds = loss.thresholds  # Saved models include the final thresholds.
        return loss
