"""CCL: continuous contrastive learning for long-tailed semi-supervised recognition (Zhou et al., NeurIPS 2024).

It follows the authors' public code (zhouzihao11/CCL). Departures:

- The labeled prior comes from exact counts, where the code drops a partial batch.
- A data set has one setting for all pools: the code's own for a reversed CIFAR-10 pool needs that shape known.
- Each shuffled epoch continues into the next, so a set smaller than a batch still fills it.
- Pixels are normalized by the statistics of the training images.
- Label propagation sums a series in place of inverting a matrix, which agrees to about 1e-7.
- The last step is scored, where the code keeps the best test score.
- The network computes in mixed precision where the hardware supports it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

import harness
from harness.kit import schedules
from harness.kit.backbones import Finetune
from harness.kit.classifiers import AnyClassifier, ClassifierConfig, ClassifierMethod, get_backbone_schedule
from harness.kit.training import Average, Batches, Descent, decay_groups, get_optimizer_options
from harness.kit.views import ViewBatch

KERNEL_TEMPERATURE = 0.1
PROPAGATION = 0.2
PROPAGATION_TERMS = 10


class CCLConfig(ClassifierConfig):
    steps: int = Field(250_000, ge=1)
    batch_size: int = Field(64, ge=1)
    """Labeled images in a step."""
    unlabeled_ratio: int = Field(1, ge=1)
    learning_rate: float = Field(0.03, gt=0)
    weight_decay: float = Field(5e-4, ge=0)
    adjustment: float = Field(2.0, ge=0)
    """The strength of the balanced head's logit adjustment (τ in the paper)."""
    threshold: float = Field(0.95, ge=0, le=1)
    energy_threshold: float = 8.75
    """The log-sum-exp of its logits from which a pseudo-label counts as reliable."""
    classification_weight: float = Field(0.7, ge=0, le=1)
    """The weight of the heads' loss (λ₁ in the paper). The reliable loss gets 1 − λ₁."""
    smoothed_weight: float = Field(1.0, ge=0)
    """The weight of the smoothed pseudo-labels' loss (λ₂ in the paper)."""
    unlabeled_prior_decay: float = Field(0.5, ge=0, le=1)
    """The EMA decay of the unlabeled images' class prior (α in the paper)."""
    pool_prior_decay: float = Field(0.5, ge=0, le=1)
    """The EMA decay of the whole pool's class prior (β in the paper)."""
    prior_windows: int = Field(500, ge=1)
    """Into how many windows the run is divided for counting pseudo-labels, so that the schedule scales with `steps`."""
    first_prior_window: int = Field(7, ge=1)
    """The priors are updated at the end of this window, and of each later one."""
    labeled_in_pool: bool = True
    average_decay: float = Field(0.999, ge=0, lt=1)
    short_run: bool = False
    """Warm up the EMA decay, and raise the batch-norm momentum. For under about 10,000 steps."""


class Branches(nn.Module):
    """A classifier whose own head is the balanced one, with a standard head and two projectors beside it."""

    def __init__(self, classifier: AnyClassifier, num_classes: int) -> None:
        super().__init__()
        feature_dim = classifier.feature_width
        self.classifier = classifier
        self.standard_head = nn.Linear(feature_dim, num_classes)
        self.projector, self.prototype_projector = (
            nn.Sequential(
                nn.Linear(feature_dim, feature_dim),
                nn.BatchNorm1d(feature_dim),
                nn.ReLU(),
                nn.Linear(feature_dim, 2 * feature_dim),
            )
            for _ in range(2)
        )
        for module in (classifier.head, self.standard_head, *self.projector, *self.prototype_projector):
            if isinstance(module, nn.Linear):
                nn.init.xavier_normal_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Standard logits, balanced logits, unit embeddings and unit prototypes, in float32."""
        features, balanced_head = self.classifier.features(pixels), self.classifier.head
        embeddings = F.normalize(self.projector(features).float())
        prototypes = F.normalize(self.prototype_projector(balanced_head.weight).float())
        return self.standard_head(features).float(), balanced_head(features).float(), embeddings, prototypes

    def build_decay_groups(self, weight_decay: float) -> list[dict[str, object]]:
        """As in FixMatch, except that the authors' code also decays the projectors' batch-norm gains."""
        gains = [projector.get_parameter("1.weight") for projector in (self.projector, self.prototype_projector)]
        others = [parameter for parameter in self.parameters() if all(parameter is not gain for gain in gains)]
        return [*decay_groups(others, weight_decay), {"params": gains, "weight_decay": weight_decay}]


class Priors(nn.Module):
    """Class priors: known for the labeled images, and estimated for the unlabeled ones and for the whole pool."""

    labeled: Tensor
    unlabeled: Tensor
    pool: Tensor
    unlabeled_counts: Tensor
    pool_counts: Tensor

    def __init__(self, labeled_counts: Tensor) -> None:
        super().__init__()
        class_prior = labeled_counts / labeled_counts.sum()
        self.register_buffer("labeled", class_prior)
        self.register_buffer("unlabeled", torch.full_like(class_prior, 1 / len(class_prior)))
        self.register_buffer("pool", class_prior.clone())
        self.register_buffer("unlabeled_counts", torch.ones_like(class_prior))
        self.register_buffer("pool_counts", torch.ones_like(class_prior))

    def count_pseudo_labels(self, probabilities: Tensor, unlabeled_mask: Tensor, pool_mask: Tensor) -> None:
        self.unlabeled_counts.add_((probabilities * unlabeled_mask[:, None]).sum(0))
        self.pool_counts.add_((probabilities * pool_mask[:, None]).sum(0))

    def close_window(self, window_number: int, config: CCLConfig) -> None:
        """Windows count from 1."""
        for prior, counts, decay in (
            (self.unlabeled, self.unlabeled_counts, config.unlabeled_prior_decay),
            (self.pool, self.pool_counts, config.pool_prior_decay),
        ):
            if window_number >= config.first_prior_window:
                prior.lerp_(counts / counts.sum(), 1 - decay)
            counts.fill_(1)


def compute_log_prior(class_prior: Tensor, power: float) -> Tensor:
    return (class_prior**power + 1e-12).log()


def fuse_logits(standard: Tensor, balanced: Tensor, priors: Priors, adjustment: float, pool_fraction: float) -> Tensor:
    """The mean of both heads' logits, the standard one shifted from its training prior to the unlabeled prior."""
    training_prior = torch.lerp(priors.labeled, priors.pool, pool_fraction)
    return (
        balanced
        + standard
        + compute_log_prior(priors.unlabeled, 1 + adjustment / 2)
        - compute_log_prior(training_prior, 1)
    ) / 2


def compute_head_losses(
    standard: Tensor, balanced: Tensor, labels: Tensor, class_prior: Tensor, adjustment: float
) -> Tensor:
    """Per image: the standard head's cross-entropy, plus the balanced head's after logit adjustment."""
    adjusted = balanced + compute_log_prior(class_prior, adjustment)
    return F.cross_entropy(standard, labels, reduction="none") + F.cross_entropy(adjusted, labels, reduction="none")


def sharpen_probabilities(probabilities: Tensor) -> Tensor:
    return (4 * probabilities.detach().log()).softmax(-1)


def compute_kernel(queries: Tensor, bank: Tensor) -> Tensor:
    return (queries @ bank.T / KERNEL_TEMPERATURE).exp()


def build_bank(prototypes: Tensor, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Entries and their label rows. A prototype's row is all ones, which keeps every class's score positive."""
    num_classes = len(prototypes)
    one_hot = labels[:, None] == torch.arange(num_classes, device=labels.device)
    return torch.cat([prototypes, embeddings]), torch.cat(
        [prototypes.new_ones(num_classes, num_classes), one_hot.float()]
    )


def compute_reliable_loss(bank: Tensor, label_rows: Tensor) -> Tensor:
    """How well the other entries predict each entry that is no prototype. An entry with a row of zeros is absent."""
    num_classes = label_rows.shape[1]
    indices = torch.arange(len(bank), device=bank.device)
    others = indices[num_classes:, None] != indices
    targets = label_rows[num_classes:]
    scores = (compute_kernel(bank[num_classes:], bank) * others) @ label_rows / (label_rows.sum(0) - targets)
    # Each present row sums to 1, so the divisor counts them.
    return F.cross_entropy(scores.log(), targets, reduction="sum") / targets.sum()


def propagate_labels(embeddings: Tensor, bank: Tensor, label_rows: Tensor) -> Tensor:
    """The bank's predictions for `[views, B, D]` embeddings, smoothed over the neighbors within each view."""
    scores = compute_kernel(embeddings, bank) @ label_rows / label_rows.sum(0)
    initial = (1 - PROPAGATION) * scores / scores.sum(-1, keepdim=True)
    affinity = (embeddings @ embeddings.mT).softmax(-1)
    smoothed = initial
    for _ in range(PROPAGATION_TERMS - 1):
        smoothed = torch.baddbmm(initial, affinity, smoothed, alpha=PROPAGATION)
    return smoothed


def compute_smoothed_loss(embeddings: Tensor, bank: Tensor, label_rows: Tensor) -> Tensor:
    """`embeddings` is `[3, B, D]`: the weak view, whose prediction is the target, and two strong ones."""
    weak, first, second = propagate_labels(embeddings, bank, label_rows)
    mean = (first + second) / 2
    return -(sharpen_probabilities(weak) * (first.log() + second.log()) + mean * mean.log()).sum(1).mean() / 3


def compute_ccl_losses(
    outputs: tuple[Tensor, Tensor, Tensor, Tensor], labels: Tensor, unlabeled: Tensor, priors: Priors, config: CCLConfig
) -> dict[str, Tensor]:
    """The losses of a batch, whose pseudo-labels are also counted towards the priors.

    `outputs` are those of `Branches` for, in order: weak labeled views, weak pool views, two strong views of the pool
    and two contrastive views of the labeled images. `unlabeled` marks the pool's images that are not also labeled.
    """
    sizes = [len(labels), len(unlabeled), 2 * len(unlabeled), 2 * len(labels)]
    (standard, weak_standard, strong_standard, _), (balanced, weak_balanced, strong_balanced, _) = (
        logits.split(sizes) for logits in outputs[:2]
    )
    _, weak_embeddings, strong_embeddings, labeled_embeddings = outputs[2].split(sizes)

    pool_fraction = len(unlabeled) / (len(labels) + len(unlabeled))
    fused = fuse_logits(weak_standard.detach(), weak_balanced.detach(), priors, config.adjustment, pool_fraction)
    probabilities = fused.softmax(1)
    confidence, pseudo_labels = probabilities.max(1)
    confident, reliable_mask = confidence >= config.threshold, fused.logsumexp(1) >= config.energy_threshold
    priors.count_pseudo_labels(probabilities, unlabeled_mask=reliable_mask & unlabeled, pool_mask=confident)

    labeled_loss = compute_head_losses(standard, balanced, labels, priors.labeled, config.adjustment)
    unlabeled_loss = compute_head_losses(
        strong_standard, strong_balanced, pseudo_labels.repeat(2), priors.pool, config.adjustment
    )
    classification = (
        labeled_loss.mean() + max(1.5, config.unlabeled_ratio) * (unlabeled_loss * confident.repeat(2)).mean()
    )

    bank, label_rows = build_bank(outputs[3], labeled_embeddings, labels.repeat(2))
    pseudo_label_rows = (sharpen_probabilities(probabilities) * reliable_mask[:, None]).repeat(2, 1)
    reliable = compute_reliable_loss(torch.cat([bank, strong_embeddings]), torch.cat([label_rows, pseudo_label_rows]))
    smoothed = compute_smoothed_loss(
        torch.cat([weak_embeddings, strong_embeddings]).unflatten(0, (3, -1)), bank, label_rows
    )

    weight = config.classification_weight
    return {
        "loss": weight * classification + (1 - weight) * reliable + config.smoothed_weight * smoothed,
        "classification": classification,
        "reliable": reliable,
        "smoothed": smoothed,
        "accepted": confident.float().mean(),
        "trusted": reliable_mask.float().mean(),
    }


_IMAGENET = {"batch_size": 32, "unlabeled_ratio": 2, "adjustment": 0.1, "smoothed_weight": 1.5}
_STL10 = dict.fromkeys(("stl10", "stl10-labeled"), {"image_size": 32, "labeled_in_pool": False})


class CCL(ClassifierMethod):
    name = "ccl"
    Config = CCLConfig
    config: CCLConfig
    # Its heads cover the labeled classes alone: it has no way to find others.
    base_advantages = harness.Advantages(class_count=False)
    presets = {
        "paper": harness.Preset(
            datasets={
                "cifar10": {"pool_prior_decay": 0.9, "first_prior_window": 22},
                **_STL10,
                "imagenet127": {**_IMAGENET, "network": "resnet-50"},
            }
        ),
        "short": harness.Preset(
            {"short_run": True, "image_size": 32, "steps": 15_000, "prior_windows": 100},
            datasets={"cifar10": {"pool_prior_decay": 0.9}, **_STL10, "imagenet127": _IMAGENET},
        ),
        "quick": harness.Preset(
            {
                "short_run": True,
                "network": "wrn-10-1",
                "image_size": 32,
                "steps": 800,
                "batch_size": 32,
                "prior_windows": 20,
            },
            datasets={"digits": {"image_size": 16}, **_STL10, "imagenet127": {"adjustment": 0.1}},
        ),
    }

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        settings = {"batch_size": 32, "prior_windows": 20, "first_prior_window": 7}
        return get_backbone_schedule(preset, finetune) | settings

    def _build_optimizer(self, network: Branches, device: torch.device) -> torch.optim.Optimizer:
        config = self.config
        if config.backbone:
            return self.build_backbone_optimizer(network, config.learning_rate, config.weight_decay)
        groups = network.build_decay_groups(config.weight_decay)
        return torch.optim.SGD(groups, config.learning_rate, 0.9, nesterov=True, **get_optimizer_options(device))

    def fit(self, task: harness.Task) -> None:
        config, device, labeled_count = self.config, task.device, len(task.labeled)
        if task.num_known < 2:
            raise harness.InputError(f"CCL needs at least two classes, but num_known={task.num_known}.")
        images = task.labeled + task.unlabeled
        views = self.build_views(task, images)
        uses_low_momentum = config.network.startswith("wrn") and not config.short_run
        classifier = self.build_network(views, task.num_known, norm_momentum=0.001 if uses_low_momentum else 0.1)
        network = Branches(classifier, task.num_known).to(device)
        priors = Priors(task.labels.bincount(minlength=task.num_known))

        def compute_losses(labeled: ViewBatch, labels: Tensor, pool: ViewBatch, unlabeled: Tensor) -> dict[str, Tensor]:
            weak, strong = views.augment("weak", labeled, pool), views.augment("strong", pool)
            outputs = network(torch.cat([weak, strong, views.augment("contrastive", labeled)]))
            with torch.autocast(device.type, enabled=False):
                return compute_ccl_losses(outputs, labels, unlabeled, priors, config)

        ema = Average(classifier, config.average_decay, warmup=config.short_run)
        train_step = Descent(compute_losses, self._build_optimizer(network, device), ema)

        pool_start = 0 if config.labeled_in_pool else labeled_count
        labeled_batches = Batches(labeled_count, config.batch_size, device)
        pool_batch_size = config.batch_size * config.unlabeled_ratio
        pool_batches = Batches(len(images) - pool_start, pool_batch_size, device, start=pool_start)
        labeled_loader = views.build_loader(labeled_batches, weak=1, contrastive=2)
        pool_loader = views.build_loader(pool_batches, weak=1, strong=2)
        window = max(1, config.steps // config.prior_windows)
        for step in harness.steps(config.steps, keep=[train_step, network, priors]):
            labeled, pool = labeled_loader[step], pool_loader[step]
            batch = labeled, task.labels[labeled.indices], pool, pool.indices >= labeled_count
            rate_factor = self.compute_warmup(step) * schedules.compute_fixmatch_cosine(step.fraction)
            step.log(train_step(*batch, rate_factor=rate_factor))
            if (step.index + 1) % window == 0:
                priors.close_window((step.index + 1) // window, config)
        harness.note(estimated_unlabeled_shares=[round(fraction, 4) for fraction in priors.unlabeled.tolist()])
        self.network = ema.network
