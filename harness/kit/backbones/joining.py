"""Joined features: the unit features of two models, concatenated and scaled back to unit length."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor

from harness.api.images import Images
from harness.api.settings import added_setting
from harness.kit.backbones.config import TextBackboneConfig
from harness.kit.pretrained.backbone import Backbone


def concatenate_features(parts: Sequence[Tensor]) -> Tensor:
    """Unit `[N, sum of D]` from each model's unit `[N, D]`."""
    return parts[0] if len(parts) == 1 else torch.cat([*parts], 1) / math.sqrt(len(parts))


def encode_joined_images(backbones: Sequence[Backbone], images: Images) -> Tensor:
    """The joined features of `images`, through the feature cache."""
    return concatenate_features([backbone.image_features(images) for backbone in backbones])


def build_joined_classifier(backbones: Sequence[Backbone], text_features: Tensor, feature_dim: int) -> Tensor:
    """`[K, feature_dim]` weights whose products with the joined features are the last backbone's zero-shot logits."""
    scale = backbones[-1].scale * math.sqrt(len(backbones))
    return F.pad(scale * text_features, (feature_dim - text_features.shape[1], 0))


class JoinConfig(TextBackboneConfig):
    """For a method whose image features are `backbone`'s alone by default."""

    join_features: bool = added_setting(False)
    """Concatenate the image features of `backbone` and `text_backbone`, if they are two models."""

    @model_validator(mode="after")
    def _omit_join_of_one_model(self) -> Self:
        """Equal runs must give the same record."""
        if self.join_features and not self.has_separate_text_backbone:
            object.__setattr__(self, "join_features", False)
        return self

    @property
    def auxiliary_models(self) -> tuple[str, ...]:
        """A joined model is a backbone, and tables list it as one."""
        return () if self.join_features else super().auxiliary_models

    def load_feature_backbones(self, device: torch.device) -> list[Backbone]:
        """The models whose features are joined: `backbone`, and with `join_features` the text backbone."""
        return self.load_distinct_backbones(device) if self.join_features else [self.load_backbone(device)]
