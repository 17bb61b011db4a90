"""Loss terms over two views of B images. Inputs have 2B rows: the first views, then the second views.

`labels` has B entries. `UNLABELED` images are masked and not removed, so that shapes are static. A term over the
labeled images is 0 in a batch without any.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.kit.contrastive import info_nce
from harness.kit.pretrained.modules import disable_autocast

UNLABELED = -1
INSTANCE_TEMPERATURE = 1.0
CLASS_TEMPERATURE = 0.07

type WeightedTerms = dict[str, tuple[float, Tensor]]
"""Each term's weight and value, under the name of its curve in the record."""


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the labeled images' views."""
    labels = labels.repeat(2)
    total = F.cross_entropy(logits, labels, ignore_index=UNLABELED, reduction="sum")
    return total / (labels != UNLABELED).sum().clamp(min=1)


def compute_distillation_loss(
    cosines: Tensor, student_temperature: float, teacher_temperature: Tensor | float
) -> Tensor:
    """Cross-entropy of each view against the other view's sharpened prediction."""
    targets = (cosines.detach() / teacher_temperature).softmax(1).roll(len(cosines) // 2, 0)
    return F.cross_entropy(cosines / student_temperature, targets)


def compute_entropy_regularizer(logits: Tensor) -> Tensor:
    """log C minus the entropy of the mean prediction, which is 0 if that is uniform."""
    log_mean = logits.log_softmax(1).logsumexp(0) - math.log(len(logits))
    return math.log(len(log_mean)) + (log_mean.exp() * log_mean).sum()


def compute_instance_contrast(embeddings: Tensor) -> Tensor:
    """InfoNCE over all images: an anchor's positive is its other view."""
    first_views, second_views = embeddings.chunk(2)
    return info_nce(first_views, second_views, INSTANCE_TEMPERATURE)


def compute_class_contrast(embeddings: Tensor, labels: Tensor, temperature: float = CLASS_TEMPERATURE) -> Tensor:
    """SupCon (Khosla et al., 2020) over the labeled images: an anchor's positives are its class's other views."""
    labels = labels.repeat(2)
    is_labeled = labels != UNLABELED
    indices = torch.arange(len(labels), device=labels.device)
    candidates = is_labeled & is_labeled[:, None] & (indices != indices[:, None])
    positives = candidates & (labels == labels[:, None])
    with disable_autocast(embeddings.device):
        embeddings = F.normalize(embeddings.float())
        # Not −∞, which would turn the rows without candidates into NaN.
        log_probabilities = (embeddings @ embeddings.T / temperature).masked_fill(~candidates, -1e9).log_softmax(1)
    anchor_means = (positives * log_probabilities).sum(1) / positives.sum(1).clamp(min=1)
    return -anchor_means.sum() / is_labeled.sum().clamp(min=1)


def sum_terms(terms: WeightedTerms) -> dict[str, Tensor]:
    """The weighted sum as `loss`, and each term's value for its curve. A term of weight 0 is omitted."""
    total = torch.stack([weight * value for weight, value in terms.values() if weight]).sum()
    return {"loss": total} | {name: value for name, (weight, value) in terms.items() if weight}
