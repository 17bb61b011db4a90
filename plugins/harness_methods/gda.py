"""GDA (Wang et al., 2024, "A Hard-to-Beat Baseline for Training-free CLIP-based Adaptation").

Gaussians with one covariance give a linear classifier, which is added to CLIP's zero-shot logits with a weight α.
Departures from the reference code:

- α is cross-validated on the labels, not chosen on a validation set. So is a temperature, which changes no prediction.
- Each labeled image is encoded once, unaugmented. `views=10` gives the reference's ten random crops.
- With one feature a class, where the reference's classifier is zero, the scatter between classes is the covariance.
- Its base-to-new variant scores known and novel classes apart. Here the zero-shot classifier divides the probability
  between the two. The known classes keep the shrunk covariance, and the novel ones' α is rescaled to match.
"""

from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field

import harness
from harness.kit import augment
from harness.kit.backbones import (
    Backbone,
    FeatureHead,
    JoinConfig,
    QuantizationConfig,
    TemplatesConfig,
    concatenate_features,
    encode_joined_images,
)

# The reference's powers of ten, and three steps between each two.
MIXING_WEIGHTS = [10 ** (quarter / 4) for quarter in range(-16, 9)]
INVERSE_TEMPERATURES = [10 ** (eighth / 8) for eighth in range(-24, 3)]
UNVALIDATED_WEIGHT = 0.01
# More held-out images than this would cost time and change little.
MAX_HELD_OUT_COUNT = 2000
CROP_AREA = (0.5, 1.0)
CROP_BATCH_SIZE = 256

Linear = tuple[torch.Tensor, torch.Tensor]


class Config(QuantizationConfig, TemplatesConfig, JoinConfig):
    mixing_weight: float | None = Field(None, ge=0)
    """α. By default it is cross-validated."""
    folds: int = Field(5, ge=2)
    views: int | None = Field(None, ge=1)
    """Use this many random crops of each labeled image instead of the image. They are encoded again in every run."""
    neighbours: int = Field(64, ge=2)
    """How many of the nearest labeled features estimate a novel class's distribution."""
    text_copies: int = Field(16, ge=0)
    """How many times a novel class's text feature counts in its mean."""


def estimate_precision(residuals: torch.Tensor) -> torch.Tensor:
    """Kubokawa and Srivastava's estimate, D·((N − 1)Σ + tr(Σ)·I)⁻¹, in float64."""
    count, feature_dim = residuals.shape
    scatter = (residuals.T @ residuals).double()
    scatter.diagonal().add_((scatter.trace() / max(count - 1, 1)).clamp(min=1e-8))
    return feature_dim * torch.linalg.inv(scatter)


def compute_discriminant(means: torch.Tensor, precision: torch.Tensor) -> Linear:
    """Bayes' rule for equally likely classes. Centering the means adds a constant per image, and keeps logits small."""
    center = means.double().mean(0)
    weight = (means - center) @ precision
    return weight.float(), -(weight * (means + center)).sum(1).float() / 2


def fit_known_classifier(features: torch.Tensor, labels: torch.Tensor, class_count: int) -> Linear:
    one_hot = F.one_hot(labels, class_count).float()
    means = one_hot.T @ features / one_hot.sum(0).clamp(min=1)[:, None]
    centers = means[labels] if len(labels) > class_count else features.mean(0)
    return compute_discriminant(means, estimate_precision(features - centers))


def fit_novel_classifier(features: torch.Tensor, texts: torch.Tensor, config: Config) -> Linear:
    """From the labeled features nearest to each novel class's text, with their scatter about that text."""
    count = min(config.neighbours, len(features))
    nearest_features = features[(texts @ features.T).topk(count).indices]
    means = (nearest_features.sum(1) + config.text_copies * texts) / (count + config.text_copies)
    precision = sum(
        estimate_precision(class_neighbors - text)
        for class_neighbors, text in zip(nearest_features, texts, strict=True)
    )
    return compute_discriminant(means, torch.as_tensor(precision) / len(texts))


def compute_held_out_logits(
    views: torch.Tensor, labels: torch.Tensor, class_count: int, folds: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices of held-out images, and the logits of their first view under a fit without them.

    `views` is `[V, N, D]`. Folds are stratified: leave-one-out would bias each fit against the held-out image's class.
    """
    one_hot = F.one_hot(labels, class_count)
    ranks = one_hot.cumsum(0).gather(1, labels[:, None])[:, 0] - 1
    can_hold_out = one_hot.sum(0)[labels] > 1
    indices, logits = [], []
    for fold in range(folds):
        is_held_out = can_hold_out & (ranks % folds == fold)
        scored_indices = (is_held_out & (ranks < max(folds, MAX_HELD_OUT_COUNT // class_count))).nonzero()[:, 0]
        if len(scored_indices):
            classifier = fit_known_classifier(
                views[:, ~is_held_out].flatten(0, 1), labels[~is_held_out].repeat(len(views)), class_count
            )
            indices.append(scored_indices)
            # The best α is roughly proportional to the label count, so rescale from the fold's count to the total.
            train_count = int((~is_held_out).sum())
            logits.append(
                F.linear(views[0, scored_indices], *classifier)
                * (train_count / len(labels) if train_count > class_count else 1)
            )
    return (torch.cat(indices), torch.cat(logits)) if indices else (labels[:0], views.new_empty(0, class_count))


def select_mixing_weight(
    zero_shot: torch.Tensor, gaussian: torch.Tensor, labels: torch.Tensor, weights: list[float]
) -> tuple[float, float]:
    """The α among `weights`, and the inverse temperature, that maximize the class-balanced held-out likelihood."""
    sample_weights = 1 / labels.bincount()[labels]
    inverse_temperatures = zero_shot.new_tensor(INVERSE_TEMPERATURES)[:, None, None]
    rows, uniform_probability = torch.arange(len(labels), device=labels.device), 1 / zero_shot.shape[1]
    # Mixing in a uniform distribution bounds each image's loss.
    smoothing = 1 / (len(labels) + 2)

    def compute_loss(weight: float) -> torch.Tensor:
        likelihoods = (inverse_temperatures * (zero_shot + weight * gaussian)).softmax(2)[:, rows, labels]
        return -((1 - smoothing) * likelihoods + smoothing * uniform_probability).log() @ sample_weights

    losses = torch.stack([compute_loss(weight) for weight in weights])
    row, column = divmod(int(losses.argmin()), len(INVERSE_TEMPERATURES))
    return weights[row], INVERSE_TEMPERATURES[column]


def cross_validate(
    views: torch.Tensor, zero_shot: torch.Tensor, labels: torch.Tensor, config: Config
) -> tuple[float, float]:
    """α and the inverse temperature, from the labeled images' features and their zero-shot logits."""
    indices, gaussian = compute_held_out_logits(views, labels, zero_shot.shape[1], config.folds)
    fixed_weight = config.mixing_weight
    if len(indices) == 0:
        return UNVALIDATED_WEIGHT if fixed_weight is None else fixed_weight, 1.0
    weights = MIXING_WEIGHTS if fixed_weight is None else [fixed_weight]
    return select_mixing_weight(zero_shot[indices], gaussian, labels[indices], weights)


class Gda(harness.Method):
    name = "gda"
    uses_cached_features = True
    Config = Config
    presets = {"paper": {"views": 10}, "short": {}, "quick": {}}

    @property
    def advantages(self) -> harness.Advantages:
        return harness.Advantages(
            pretrained=True,
            class_names=True,
            novel_class_names=True,
            unlabeled=False,
            auxiliary_models=self.config.auxiliary_models,
        )

    def fit(self, task: harness.Task) -> None:
        config, num_known = self.config, task.num_known
        backbone, text_backbone = config.load_backbones(task.device)
        self.class_features = config.encode_class_names(text_backbone, task)
        views = self._encode_views(task, config.load_feature_backbones(task.device))
        text_views = views if text_backbone is backbone else text_backbone.image_features(task.labeled)[None]
        zero_shot = text_backbone.logits(text_views[0], self.class_features[:num_known])

        self.known = fit_known_classifier(views.flatten(0, 1), task.labels.repeat(len(views)), num_known)
        self.mixing_weight, self.sharpness = cross_validate(views, zero_shot, task.labels, config)
        harness.note(mixing_weight=self.mixing_weight)

        self.novel = None
        if task.num_outputs > num_known:
            # Novel classes average text and image features, so they stay in the text backbone's space, with its own α.
            features, weight = text_views.flatten(0, 1), self.mixing_weight
            if text_backbone is not backbone:
                weight, _ = cross_validate(text_views, zero_shot, task.labels, config)
            self.novel = fit_novel_classifier(features, self.class_features[num_known:], config)
            # The reference's α multiplies Σ⁻¹, of which the shrunk precision of N features is about D/N.
            self.novel_weight = weight * min(1, features.shape[1] / len(features))

    def predict(self, images: harness.Images) -> torch.Tensor:
        return self.build_head(images.device).predict(images)

    def build_head(self, device: torch.device) -> FeatureHead:
        backbone, text_backbone = self.config.load_backbones(device)
        return FeatureHead([backbone, text_backbone], partial(self._compute_scores, text_backbone))

    def _compute_scores(
        self, text_backbone: Backbone, features: torch.Tensor, text_space_features: torch.Tensor
    ) -> torch.Tensor:
        if self.config.join_features:
            features = concatenate_features([features, text_space_features])
        zero_shot, num_known = text_backbone.logits(text_space_features, self.class_features), len(self.known[0])
        scores = self.sharpness * (zero_shot[:, :num_known] + self.mixing_weight * F.linear(features, *self.known))
        if self.novel is None:
            return scores.log_softmax(1)
        novel_scores = zero_shot[:, num_known:] + self.novel_weight * F.linear(text_space_features, *self.novel)
        log_priors = [part.logsumexp(1, keepdim=True) for part in zero_shot.log_softmax(1).tensor_split([num_known], 1)]
        return torch.cat([scores.log_softmax(1) + log_priors[0], novel_scores.log_softmax(1) + log_priors[1]], 1)

    def _encode_views(self, task: harness.Task, backbones: list[Backbone]) -> torch.Tensor:
        """The labeled images' features, as `[views, images, D]`."""
        if self.config.views is None:
            return encode_joined_images(backbones, task.labeled)[None]
        pixels, shapes = task.labeled.uncropped()
        crop_size = max(backbone.size for backbone in backbones)

        def sample_crops(batch: torch.Tensor) -> torch.Tensor:
            return augment.resized_crop(
                pixels[batch], crop_size, area=CROP_AREA, shapes=shapes[batch], mirror=task.mirror
            )

        indices = torch.arange(len(task.labeled), device=task.device).repeat(self.config.views)
        if len(backbones) == 1:
            features = backbones[0].view_features(sample_crops, indices)
        else:  # Both models must encode the same crops.
            batches = map(sample_crops, indices.split(CROP_BATCH_SIZE))
            features = torch.cat(
                [concatenate_features([backbone.encode_images(crops) for backbone in backbones]) for crops in batches]
            )
        return features.unflatten(0, (self.config.views, -1))
