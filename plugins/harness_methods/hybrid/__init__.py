"""The harness's own method: class names, labels and the pool together, on frozen features.

It sums three linear classifiers: the zero-shot classifier, a ridge regression on the labels, and one on the labels and
the pool's soft pseudo-labels. Their weights maximize the leave-one-out likelihood of the labels. The sum relabels the
pool, the third classifier is refitted, and so on. One set of settings serves every protocol.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator

import harness
from harness.kit.backbones import (
    OPENAI_TEMPLATES,
    Backbone,
    FeatureHead,
    JoinConfig,
    PoolSizeConfig,
    QuantizationConfig,
    Templates,
    TemplatesConfig,
    build_joined_classifier,
    concatenate_features,
    encode_joined_images,
    has_text_encoder,
)
from harness_methods.hybrid.learner import Learner
from harness_methods.hybrid.version1 import HybridVersion1

QUICK = {"backbone": "dinov2-small@168", "text_backbone": "clip-b32", "join_features": True}
FULL = {"backbone": "dinov2-base@168", "text_backbone": "siglip2-base", "join_features": True}


class Config(QuantizationConfig, JoinConfig, TemplatesConfig, PoolSizeConfig):
    more_templates: Templates = OPENAI_TEMPLATES
    max_pool_size: int | None = Field(10_000, ge=1)
    use_names: bool = True
    use_labels: bool = True
    use_pool: bool = True
    use_class_count: bool = True
    """If false, the number of novel classes is estimated. That requires `use_names=false`."""
    ridge: float = Field(0.5, ge=1e-3)
    """The strength of both regressions' penalty."""
    rounds: int = Field(10, ge=1)
    """Of self-training. With novel classes, as many rounds with equal class sizes come first."""

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if not (self.use_names or self.use_labels):
            raise ValueError("use_names and use_labels cannot both be false")
        if self.use_names and not self.use_class_count:
            raise ValueError("use_class_count=false needs use_names=false, since the names give the class count")
        return self

    def list_backbones(self) -> list[str]:
        return super().list_backbones() if self.use_names or self.join_features else [self.backbone]


class Hybrid(harness.Method):
    name = "hybrid"
    version = "2"
    earlier_versions = (HybridVersion1,)
    uses_cached_features = True
    Config = Config
    presets = {"quick": QUICK, "short": FULL, "paper": FULL}

    @classmethod
    def resolve_preset(cls, preset: str, protocol: str, dataset: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """A `backbone` that the user chose encodes the names itself if it can."""
        values = cls.preset_settings(preset, protocol, dataset)
        if isinstance(backbone := overrides.get("backbone"), str) and has_text_encoder(backbone):
            del values["text_backbone"]
        return values

    @property
    def advantages(self) -> harness.Advantages:
        config = self.config
        return harness.Advantages(
            pretrained=True,
            class_names=config.use_names,
            novel_class_names=config.use_names,
            class_count=config.use_class_count,
            unlabeled=config.use_pool,
            auxiliary_models=config.auxiliary_models if config.use_names else (),
        )

    def fit(self, task: harness.Task) -> None:
        config, backbones = self.config, self._load_backbones(task.device)
        label_slice = slice(None if config.use_labels else 0)
        labels = task.labels[label_slice]
        image_sets = (task.labeled[label_slice], config.select_pool(task.unlabeled))
        features = torch.cat([encode_joined_images(backbones, images) for images in image_sets])
        learned_features = features
        if len(backbones) > 1 and not config.join_features:
            feature_dim = backbones[0].feature_dim
            learned_features = F.pad(features[:, :feature_dim], (0, features.shape[1] - feature_dim))

        learner = Learner(learned_features, labels, task.num_known, config.ridge)
        if config.use_names:
            text_features = config.encode_class_names(backbones[-1], task)
            learner.add_names(build_joined_classifier(backbones, text_features, features.shape[1]).T, features)
        self.weight, self.bias, _ = learner.fit(task.num_outputs if config.use_class_count else None, config.rounds)
        harness.note(labels_used=len(labels), pool_kept=learner.pool_size, class_count=len(self.bias))
        harness.note(**{f"{name}_weight": round(weight, 4) for name, weight in learner.weights.items()})

    def predict(self, images: harness.Images) -> torch.Tensor:
        return self.build_head(images.device).predict(images)

    def build_head(self, device: torch.device) -> FeatureHead:
        return FeatureHead(
            self._load_backbones(device), lambda *parts: concatenate_features(parts) @ self.weight + self.bias
        )

    def _load_backbones(self, device: torch.device) -> list[Backbone]:
        config = self.config
        return config.load_distinct_backbones(device) if config.use_names else config.load_feature_backbones(device)
