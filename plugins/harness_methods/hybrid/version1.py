"""Prediction with the saved models of version 1: a linear classifier plus a nearest-neighbor vote."""

import torch
import torch.nn.functional as F
from torch import Tensor

import harness
from harness.kit.backbones import FeatureHead, QuantizationConfig, TextBackboneConfig, concatenate_features
from harness.kit.neighbours import nearest

# The size of the rarest class at which the vote's weight is halved.
HALF_WEIGHT_IMAGE_COUNT = 200


class Config(QuantizationConfig, TextBackboneConfig):
    use_names: bool
    neighbours: int
    vote_weight: float


class HybridVersion1(harness.Method):
    name = "hybrid"
    Config = Config
    weight: Tensor
    bias: Tensor
    voters: dict[str, Tensor] | None

    def fit(self, task: harness.Task) -> None:
        raise harness.InputError("Version 1 of hybrid can only predict. Fit the current version instead.")

    def predict(self, images: harness.Images) -> Tensor:
        return self.build_head(images.device).predict(images)

    def build_head(self, device: torch.device) -> FeatureHead:
        config = self.config
        backbones = config.load_distinct_backbones(device) if config.use_names else [config.load_backbone(device)]
        return FeatureHead(backbones, lambda *parts: self._compute_logits(concatenate_features(parts)))

    def _compute_logits(self, features: Tensor) -> Tensor:
        logits = features @ self.weight + self.bias
        if not (voters := self.voters):
            return logits
        sizes = F.one_hot(voters["classes"], len(self.bias)).sum(0).to(features)
        directions = F.normalize(features - voters["centre"], dim=1)
        classes = voters["classes"][nearest(directions, voters["directions"], count=self.config.neighbours).indices]
        votes = F.normalize(torch.zeros_like(logits).scatter_add(1, classes, 1 / sizes[classes]), p=1, dim=1)
        return logits + self.config.vote_weight * votes * sizes.min() / (sizes.min() + HALF_WEIGHT_IMAGE_COUNT)
