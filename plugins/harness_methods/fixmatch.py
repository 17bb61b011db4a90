"""FixMatch (Sohn et al., NeurIPS 2020), with the network and RandAugment of kekmodel's PyTorch port.

Departures:
- The EMA weights are scored once, after the last step; the paper reports the median of its last 20 tests.
- Pixels are normalized by the statistics of the task's own training images, not by fixed constants.
- Training uses mixed precision where the hardware supports it.
- Photos are made square and augmented like small images; the paper's ImageNet run takes random resized
  crops, and has a batch of 1,024 where `paper` has 64 with the learning rate scaled to match.
- `short` and `quick` shrink the run, and `short_run` changes the EMA decay and the batch-norm momentum.
"""

from typing import Any

from pydantic import Field
from torch import nn

import harness
from harness.kit import consistency, training
from harness.kit.backbones import Finetune


class FixMatchConfig(consistency.ConsistencyConfig):
    threshold: float = Field(0.95, ge=0, le=1)
    """The confidence from which a pseudo-label is accepted (τ in the paper)."""


class FixMatchLoss(nn.Module):
    def __init__(self, config: FixMatchConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, batch: consistency.Batch) -> training.Losses:
        confidence, pseudo_labels = batch.weak_logits.detach().softmax(1).max(1)
        accepted = confidence >= self.config.threshold
        return consistency.compute_pseudo_label_losses(batch, pseudo_labels, accepted, self.config.unlabeled_weight)


_IMAGENET = {"unlabeled_ratio": 5, "unlabeled_weight": 10, "threshold": 0.7}


class FixMatch(consistency.ConsistencyMethod):
    name = "fixmatch"
    Config = FixMatchConfig
    presets = {
        **consistency.PRESETS,
        "paper": harness.Preset(
            base=consistency.PRESETS["paper"], datasets=dict.fromkeys(consistency.IMAGENETS, _IMAGENET)
        ),
    }

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        return super().get_backbone_settings(preset, finetune) | {"threshold": 0.8}

    def build_loss(self, task: harness.Task, pool_size: int, feature_dim: int) -> nn.Module:
        return FixMatchLoss(self.config)
