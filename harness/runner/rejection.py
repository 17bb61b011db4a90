"""Rejecting images that show none of the classes, by their Mahalanobis distance from the training images."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from harness.api.group_splits import rank_within_class
from harness.api.images import Images
from harness.api.settings import Config
from harness.kit.backbones import Backbone, Quantization, get_quantization, load_backbone
from harness.kit.backbones.joining import encode_joined_images
from harness.runner.configured_method import ConfiguredMethod
from harness.runner.splits import SeedSplit
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import hardware
from harness.utils.errors import HarnessError, InputError
from harness.utils.logging import logger

# For a method without a backbone: features that were trained on a few labels do not separate unrelated images.
DEFAULT_BACKBONE = "dinov2-small@112"
# Such a method's images of up to this size are compared by their pixels.
MAX_PIXEL_FEATURE_SIZE = 16
MAX_REFERENCE_COUNT = 512
# The threshold is this many upper semideviations above the median distance of held-out training images.
DEVIATION_COUNT = 2.25
# From this many groups, that margin is at most the farthest image's, which a new one exceeds about 1 time in 30.
MIN_GROUP_COUNT_FOR_MAXIMUM = 30
# A few labels may underestimate the margin, so it is at least this fraction of the way to random patterns.
MIN_PATTERN_FRACTION = 0.4


class FeatureSpace(Config):
    backbones: tuple[str, ...]
    """Their features are joined. Without any, the features are the pixels."""
    quantization: Quantization = "none"
    weights: dict[str, str | None] = Field(default_factory=dict)
    """The backbones' hashes at the time of the fit."""

    def load_backbones(self, device: torch.device) -> list[Backbone]:
        with RunMetadata(check_weights=self._check_weights, logs_warnings=False).activate():
            return [load_backbone(name, device, quantization=self.quantization) for name in self.backbones]

    def encode_images(self, images: Images) -> Tensor:
        """float32 `[len(images), D]` on the images' device."""
        if not self.backbones:
            return images.pixels().flatten(1) / 255
        return encode_joined_images(self.load_backbones(images.device), images)

    def _check_weights(self, name: str, sha256: str | None) -> None:
        if sha256 not in self.weights.values():
            raise InputError(
                f"The weights {name} (SHA-256 {sha256}) are not those that the model's rejection was fitted with. "
                "Restore that file, or pass --always-classify."
            )


@dataclass(frozen=True, eq=False)
class Rejector:
    feature_space: FeatureSpace
    center: Tensor
    """`[D]`: the mean feature of the training images."""
    projection: Tensor
    """`[D, R]`: their principal directions, each scaled by the root of the fraction of distance that it discounts."""
    threshold: float

    def compute_distances(self, features: Tensor) -> Tensor:
        """`[N]` squared Mahalanobis distances, under a covariance that is shrunk towards the identity."""
        centered = features - self.center
        return centered.square().sum(1) - (centered @ self.projection).square().sum(1)

    def mark_rejected(self, images: Images) -> Tensor:
        return self.compute_distances(self.feature_space.encode_images(images)) > self.threshold


def fit_rejector(configured_method: ConfiguredMethod, seed_split: SeedSplit, device: torch.device) -> Rejector | None:
    """From the labeled images, and the pool if it holds novel classes. `None` if they do not cover the classes."""
    data, labeled = seed_split.loaded_benchmark.data, _sample_labeled(seed_split)
    pool = seed_split.shuffled_indices["unlabeled"][: MAX_REFERENCE_COUNT if seed_split.split.novel else 0]
    if len(np.unique(data.catalog.get_groups(labeled))) < 2 or (seed_split.split.novel and len(pool) == 0):
        return None
    indices = np.r_[labeled, pool]
    images = data.select_images(indices, device)
    try:
        feature_space = _select_feature_space(configured_method, images)
    except HarnessError as error:
        # A method that is trained from scratch must work offline.
        logger.warning(f"The saved model cannot reject unrelated images, which needs {DEFAULT_BACKBONE}: {error}")
        return None
    with hardware.configure_device(device):
        features = feature_space.encode_images(images)
        pattern_features = feature_space.encode_images(_generate_patterns(images.size).to(device))
    return fit_to_features(feature_space, features, data.catalog.get_groups(indices), len(labeled), pattern_features)


def fit_to_features(
    feature_space: FeatureSpace, features: Tensor, groups: np.ndarray, labeled_count: int, pattern_features: Tensor
) -> Rejector:
    """The first `labeled_count` images set the threshold. The others are dropped if they would be rejected."""
    while True:
        center, projection, distances = _fit_covariance(features.to("cpu", torch.float64), groups)
        rejector = Rejector(feature_space, center.to(features), projection.to(features), math.inf)
        pattern_distances = rejector.compute_distances(pattern_features).cpu()
        threshold = _choose_threshold(distances[:labeled_count], groups[:labeled_count], pattern_distances)
        keep_mask = (distances <= threshold) | (torch.arange(len(features)) < labeled_count)
        if keep_mask.all():
            return replace(rejector, threshold=threshold)
        features, groups = features[keep_mask], groups[keep_mask.numpy()]


def _fit_covariance(features: Tensor, groups: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """`Rejector.center`, `Rejector.projection`, and each image's distance when its group is left out.

    Up to a constant, the distance is the predictive variance of ridge regression with an intercept, so leaving out a
    group has a closed form.
    """
    image_count, center = len(features), features.mean(0)
    centered = features - center
    ridge = centered.square().sum(1).mean().clamp(min=1e-6)
    variances, vectors = torch.linalg.eigh(centered @ centered.T)
    whitening = vectors / (variances + ridge).sqrt()
    precision = whitening @ whitening.T - 1 / (image_count * ridge)
    distances = features.new_empty(image_count)
    for group in np.unique(groups):
        rows = torch.from_numpy(np.flatnonzero(groups == group))
        distances[rows] = torch.linalg.inv(precision[rows][:, rows]).diagonal()
    projection = centered.T @ whitening[:, -features.shape[1] :]
    return center, projection, distances - ridge * (1 + 1 / image_count)


def _choose_threshold(distances: Tensor, groups: np.ndarray, pattern_distances: Tensor) -> float:
    median = distances.quantile(0.5)
    semideviation = (2 * (distances - median).clamp(min=0).square().sum() / (len(distances) - 1)).sqrt()
    margin = float(DEVIATION_COUNT * semideviation)
    if len(np.unique(groups)) >= MIN_GROUP_COUNT_FOR_MAXIMUM:
        # Distances between unit features are bounded, so broad classes have a shorter tail than the deviation implies.
        margin = min(margin, float(distances.max() - median))
    return float(median) + max(margin, MIN_PATTERN_FRACTION * float(pattern_distances.quantile(0.5) - median))


def _sample_labeled(seed_split: SeedSplit) -> np.ndarray:
    """Up to `MAX_REFERENCE_COUNT` labeled images, spread evenly over the classes."""
    indices = seed_split.shuffled_indices["labeled"]
    ranks = rank_within_class(seed_split.given_labels[indices])
    return indices[np.argsort(ranks, kind="stable")[:MAX_REFERENCE_COUNT]]


def _select_feature_space(configured_method: ConfiguredMethod, images: Images) -> FeatureSpace:
    config = configured_method.config
    names, quantization = (
        config.list_backbones() if configured_method.advantages.pretrained else [],
        get_quantization(config),
    )
    if not names and images.size > MAX_PIXEL_FEATURE_SIZE:
        names, quantization = [DEFAULT_BACKBONE], "int8" if hardware.is_int8_faster(images.device) else "none"
    with RunMetadata(logs_warnings=False).activate() as metadata:
        for name in names:
            load_backbone(name, images.device, quantization=quantization)
    return FeatureSpace(backbones=tuple(names), quantization=quantization, weights=metadata.weights)


def _generate_patterns(size: int) -> Images:
    """Grids of random colors. They give the distance of an unrelated image, whose scale depends on the backbone."""
    generator = torch.Generator().manual_seed(0)
    patterns = [
        F.interpolate(torch.randint(256, (2, 3, grid_size, grid_size), generator=generator).float(), size, mode=mode)
        for grid_size in (4, 16)
        for mode in ("nearest", "bilinear")
    ]
    return Images.from_tensor(torch.cat(patterns).byte())
