"""The losses of DWD's four networks."""

import torch
import torch.nn.functional as F
from torch import Tensor

KL_WEIGHT = 1e-6


def compute_autoencoder_loss(images: Tensor, reconstructions: Tensor, divergences: Tensor) -> Tensor:
    """Latent diffusion's absolute error and KL term, for each value of an image."""
    return F.l1_loss(reconstructions, images) + KL_WEIGHT * divergences.mean() / images[0].numel()


def compute_discriminator_loss(labeled: Tensor, unlabeled: Tensor, known_share: float) -> Tensor:
    """The non-negative positive-unlabeled risk of probabilities d. A negative second term is pushed back up, alone."""
    positive_risk = known_share * (1 - labeled).mean()
    negative_risk = unlabeled.mean() - known_share * labeled.mean()
    return torch.where(negative_risk >= 0, positive_risk + negative_risk, -negative_risk)


def compute_pool_weights(probabilities: Tensor, known_share: float) -> Tensor:
    """w, between 0 and 1/μ. No gradient passes through it."""
    known = probabilities.detach()
    return known / (known_share * known + (1 - known_share) * (1 - known))


def compute_denoiser_loss(predicted: Tensor, noise: Tensor, weights: Tensor) -> Tensor:
    """The batch holds labeled images, which have weight 1, and then one pool image for each of `weights`."""
    errors = (predicted - noise).square().mean((1, 2, 3))
    return (F.pad(weights, (len(errors) - len(weights), 0), value=1.0) * errors).mean()


def compute_classifier_loss(logits: Tensor, labels: Tensor, num_known: int, smoothing: float) -> Tensor:
    """DWD-SL's smoothed cross-entropy. Outputs for novel classes take no part."""
    return F.cross_entropy(logits[:, :num_known], labels, label_smoothing=smoothing)
