"""TransCLIP (Zanella, Gérin and Ben Ayed, 2024): a Gaussian mixture on the pool, tied to CLIP's text and to a graph.

This is the few-shot variant. Departures from the reference code:

- It transduces over the unlabeled pool, never the test set. A test image gets one assignment update against the result.
- γ follows from the number of labels. The reference goes through four values, each from where the last ended, and
  picks one on validation labels.
- The graph is the paper's. With labels, the reference orders its rows unlike the assignments, so that images get the
  votes of others' neighbours, and it passes over each labeled image's nearest neighbour.
- A class without labels starts from its most confident images, as in the zero-shot variant.
"""

from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field

import harness
from harness.kit.backbones import (
    Backbone,
    FeatureHead,
    JoinConfig,
    PoolSizeConfig,
    QuantizationConfig,
    TemplatesConfig,
    concatenate_features,
    encode_joined_images,
)
from harness.kit.neighbours import nearest

# The reference divides the log-likelihood by this, and multiplies γ by it.
TEMPERATURE = 50
CONFIDENT_IMAGE_COUNT = 8
MIN_VARIANCE = 1e-7


class Config(QuantizationConfig, PoolSizeConfig, TemplatesConfig, JoinConfig):
    label_weight: float | None = Field(None, ge=0)
    """γ. At 0.02, the labeled images together weigh as much as the pool. By default it follows their number."""
    text_weight: float = Field(0.5, ge=0)
    """λ, the power of the zero-shot probabilities."""
    neighbours: int = Field(3, ge=1)
    iterations: int = Field(10, ge=0)
    assignment_iterations: int = Field(5, ge=1)


def get_default_label_weight(label_count: int, class_count: int) -> float:
    """0.002 times the labels per class, within the range that the reference searches."""
    return min(0.002 * label_count / class_count, 0.2)


def compute_log_likelihoods(features: torch.Tensor, means: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
    """`[N, K]` under one diagonal covariance, without the term that an image has in common for all classes."""
    center = means.mean(0)  # Any center gives the same differences; this one minimizes cancellation error.
    directions = (means - center) / variance
    return F.linear(features, directions, -(directions * (means + center)).sum(1) / 2)


def build_graph(
    pool: torch.Tensor, labeled: torch.Tensor, targets: torch.Tensor, count: int
) -> tuple[torch.Tensor, ...]:
    """The pool's symmetric adjacency matrix as a sparse `[N, N]`, and the votes `[N, K]` of the labeled images."""

    def build_adjacency(cosines: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(len(indices), device=pool.device).repeat_interleave(indices.shape[1])
        coordinates, weights = torch.stack([rows, indices.flatten()]), cosines.flatten() / (2 * count)
        return torch.sparse_coo_tensor(coordinates, weights, (len(indices), len(pool)), check_invariants=True)

    pool_edges, labeled_edges = (
        build_adjacency(*nearest(pool, count=count)),
        build_adjacency(*nearest(labeled, pool, count=count)),
    )
    return (pool_edges + pool_edges.t()).coalesce(), labeled_edges.t().coalesce() @ targets


def initialize_means(
    pool: torch.Tensor, zero_shot: torch.Tensor, sums: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    """From the `sums` of each class's labeled features, or else from the images with its highest log-probability."""
    confidence, confident_indices = zero_shot.topk(min(CONFIDENT_IMAGE_COUNT, len(pool)), dim=0)
    pseudo_labeled_means = (confidence.softmax(0)[..., None] * pool[confident_indices]).sum(0)
    return F.normalize(torch.where(counts[:, None] > 0, sums, pseudo_labeled_means), dim=1)


class TransClip(harness.Method):
    name = "transclip"
    uses_cached_features = True
    Config = Config

    @property
    def advantages(self) -> harness.Advantages:
        return harness.Advantages(
            pretrained=True,
            class_names=True,
            novel_class_names=True,
            auxiliary_models=self.config.auxiliary_models,
        )

    def fit(self, task: harness.Task) -> None:
        if len(task.unlabeled) == 0:
            raise harness.InputError("it needs unlabeled images, and the pool is empty. gda works without them.")
        config = self.config
        backbone, text_backbone = config.load_backbones(task.device)
        self.class_features = config.encode_class_names(text_backbone, task)
        unlabeled = config.select_pool(task.unlabeled)
        self.features = encode_joined_images(config.load_feature_backbones(task.device), unlabeled + task.labeled)
        pool, labeled = self.features.split([len(unlabeled), len(task.labeled)])
        targets = F.one_hot(task.labels, task.num_outputs).float()
        text_space_pool = pool if text_backbone is backbone else text_backbone.image_features(unlabeled)
        zero_shot = text_backbone.logits(text_space_pool, self.class_features).log_softmax(1)
        adjacency, label_votes = build_graph(pool, labeled, targets, config.neighbours)
        # `embedding_bag` multiplies by a sparse matrix several times as fast as `addmm` does.
        edge_rows, edge_columns = adjacency.indices()
        row_offsets = torch.searchsorted(edge_rows, torch.arange(len(pool), device=task.device))
        constant = config.text_weight * zero_shot + label_votes

        label_sums, label_counts = targets.T @ labeled, targets.sum(0)
        gamma = config.label_weight
        gamma = get_default_label_weight(len(labeled), task.num_known) if gamma is None else gamma
        harness.note(label_weight=gamma)
        # The sample weight of a labeled image, relative to 1 for an unlabeled one.
        weight = TEMPERATURE * gamma * len(pool) / len(labeled)
        squares = pool.square().sum(0) + weight * labeled.square().sum(0)
        self.means = initialize_means(pool, zero_shot, label_sums, label_counts)
        self.variance = torch.full_like(squares, 1 / len(squares))
        assignments = zero_shot.exp()
        for iteration in range(config.iterations + 1):
            if iteration:
                sums, counts = assignments.T @ pool + weight * label_sums, assignments.sum(0) + weight * label_counts
                # A class without assigned images keeps its previous mean.
                self.means = F.normalize(sums + 1e-9 * self.means, dim=1)
                scatter = squares - 2 * (sums * self.means).sum(0) + counts @ self.means.square()
                self.variance = (scatter / counts.sum()).clamp(min=MIN_VARIANCE)
            evidence = constant + compute_log_likelihoods(pool, self.means, self.variance) / TEMPERATURE
            for _ in range(config.assignment_iterations):
                votes = F.embedding_bag(
                    edge_columns, assignments, row_offsets, mode="sum", per_sample_weights=adjacency.values()
                )
                assignments = votes.add_(evidence).softmax(1)
        self.assignments = torch.cat([assignments, targets])

    def predict(self, images: harness.Images) -> torch.Tensor:
        return self.build_head(images.device).predict(images)

    def build_head(self, device: torch.device) -> FeatureHead:
        backbone, text_backbone = self.config.load_backbones(device)
        return FeatureHead([backbone, text_backbone], partial(self._compute_scores, text_backbone))

    def _compute_scores(
        self, text_backbone: Backbone, features: torch.Tensor, text_space_features: torch.Tensor
    ) -> torch.Tensor:
        config = self.config
        if config.join_features:
            features = concatenate_features([features, text_space_features])
        cosines, indices = nearest(features, self.features, count=config.neighbours)
        # A new image has no incoming edges, so its outgoing edges count twice.
        votes = (self.assignments[indices] * (cosines / config.neighbours)[..., None]).sum(1)
        text_logits = config.text_weight * text_backbone.logits(text_space_features, self.class_features)
        return (
            text_logits + compute_log_likelihoods(features, self.means, self.variance) / TEMPERATURE + votes
        ).log_softmax(1)
