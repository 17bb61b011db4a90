"""FineSSL (Gan and Wei, ICML 2024), as the authors' code (Gank0078/FineSSL) has it.

Deep visual prompts and a cosine head are trained on CLIP's frozen image tower. Classes that learn slowly get a margin,
and a second head, trained on smoothed labels, weighs every pseudo-label.

Departures from that code:
- Every step draws fresh batches and views. The code replays a loader's first pass, views included, for a whole epoch.
- The last step is scored; the code tests after every epoch and also logs the best.
- Prompts and heads are fp32, not fp16, and CLIP's matrices are bf16, fp16 or fp32, by hardware.
- Pixels are normalized by the statistics of the task's own training images, not by each data set's constants.
- Photos are made square before any crop. The code crops anywhere in training, and squeezes test images to a square.
- `short` and `quick` shrink the run, and `quick` sets `image_size` and `warm_start`; records hold these settings.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

import harness
from harness.kit import augment, clip, geometric, schedules, training
from harness.kit.consistency import IMAGENETS
from harness.kit.networks import Normalize
from harness.kit.views import PixelViews, ViewBatch

INITIAL_SCALE = 1 / 0.07
SCORING_BATCH_SIZE = 16


class FineSSLConfig(clip.ClipConfig):
    required_towers = ("image",)

    prompt_tokens: PositiveInt = 50
    prompted_blocks: PositiveInt | None = None
    """How many blocks, from the last, have prompts. By default, all."""
    image_size: PositiveInt | None = None
    """The size of the tower's input. If it differs from the backbone's, its position embeddings are interpolated."""
    warm_start: bool = False
    """For very short runs: center all features on the labeled images' first mean, and start at the class means."""
    epochs: PositiveInt = 30
    epoch_steps: PositiveInt = 500
    """The learning rate is updated, and the count of confident pseudo-labels is reset, after this many steps."""
    batch_size: PositiveInt = 32
    unlabeled_ratio: PositiveInt = 1
    """μ: pool images for each labeled image in a batch."""
    learning_rate: PositiveFloat = 0.03
    weight_decay: NonNegativeFloat = 5e-4
    threshold: float = Field(0.7, ge=0, le=1)
    """ζ: the confidence from which a pseudo-label counts in the learning status, and trains the auxiliary head."""
    margin: NonNegativeFloat = 8.0
    """α: the margin of a class without confident pseudo-labels."""
    smoothing: float = Field(0.5, ge=0, lt=1)
    """λ: the fraction of the auxiliary head's target that goes to the other classes."""
    unlabeled_weight: NonNegativeFloat = 3.0


class LearningStatus(nn.Module):
    """Each pool image's latest confident pseudo-label. The number of classes stands for none."""

    pseudo_labels: Tensor

    def __init__(self, pool_size: int, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.register_buffer("pseudo_labels", torch.full([pool_size], num_classes))

    def reset(self) -> None:
        self.pseudo_labels.fill_(self.num_classes)

    def update(self, indices: Tensor, pseudo_labels: Tensor, confident: Tensor) -> None:
        self.pseudo_labels[indices] = torch.where(confident, pseudo_labels, self.pseudo_labels[indices])

    def compute_margins(self) -> Tensor:
        """Between 0 and 1 for each class: larger the further it lags, and the wider the classes lie apart."""
        counts = self.pseudo_labels.new_zeros(self.num_classes + 1).scatter_add(
            0, self.pseudo_labels, torch.ones_like(self.pseudo_labels)
        )
        learning_status = counts[:-1] / counts[:-1].max().clamp(min=1)
        return (1 - learning_status) / (1 + learning_status) * (learning_status.max() - learning_status.min())


def compute_margin_loss(logits: Tensor, labels: Tensor, margins: Tensor) -> Tensor:
    """The balanced margin softmax of each image: its class must lead the others by that class's margin."""
    return F.cross_entropy(logits - margins * F.one_hot(labels, len(margins)), labels, reduction="none")


def compute_smoothed_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Each image's cross-entropy with 1 − `smoothing` on its class. In torch's, that class gets part of the rest."""
    num_classes = logits.shape[1]
    targets = torch.where(F.one_hot(labels, num_classes).bool(), 1 - smoothing, smoothing / (num_classes - 1))
    return F.cross_entropy(logits, targets, reduction="none")


def compute_finessl_losses(
    labeled: Tensor,
    labels: Tensor,
    weak: Tensor,
    strong: Tensor,
    indices: Tensor,
    learning_status: LearningStatus,
    config: FineSSLConfig,
) -> dict[str, Tensor]:
    """Logits are `[2, N, classes]`, the main head's before the auxiliary one's. `strong` holds two views in turn."""
    margins = config.margin * learning_status.compute_margins()
    (confidence, weights), (pseudo_labels, _) = weak.detach().softmax(2).max(2)
    confident = confidence >= config.threshold
    learning_status.update(indices, pseudo_labels, confident)
    weights, pseudo_labels, confident = (tensor.repeat(2) for tensor in (weights, pseudo_labels, confident))

    supervised = compute_margin_loss(labeled[0], labels, margins).mean()
    unlabeled = (weights * compute_margin_loss(strong[0], pseudo_labels, margins)).mean()
    smoothed = (
        confident * compute_smoothed_loss(strong[1], pseudo_labels, config.smoothing)
    ).sum() / confident.sum().clamp(min=1)
    auxiliary = F.cross_entropy(labeled[1], labels) + smoothed
    return {
        "loss": supervised + config.unlabeled_weight * unlabeled + auxiliary,
        "unlabeled_loss": unlabeled,
        "auxiliary_loss": auxiliary,
        "accepted": confident.float().mean(),
        "margin": margins.mean(),
    }


class Tuner(nn.Module):
    """All that is trained: the prompts, and two cosine heads that start alike."""

    center: Tensor

    def __init__(self, config: FineSSLConfig, tower: clip.ImageTower, num_classes: int, normalize: Normalize) -> None:
        super().__init__()
        self.normalize = normalize
        self.register_buffer("center", torch.zeros(tower.width))
        bound = math.sqrt(6 / (3 * tower.patch**2 + tower.width))
        shape = config.prompted_blocks or tower.depth, config.prompt_tokens, tower.width
        self.prompts = nn.Parameter(bound * (2 * torch.rand(shape) - 1))
        self.heads = nn.Parameter(F.normalize(2 * torch.rand(num_classes, tower.width) - 1).repeat(2, 1, 1))
        self.scales = nn.Parameter(torch.full([2, 1, 1], INITIAL_SCALE))

    def features(self, tower: clip.ImageTower, pixels: Tensor) -> Tensor:
        """From before CLIP's projection."""
        return tower.head.norm(tower.pool_with_deep_prompts(self.normalize(pixels), self.prompts))

    def forward(self, tower: clip.ImageTower, pixels: Tensor) -> Tensor:
        """Both heads' logits `[2, N, classes]`. The auxiliary head's gradient stops short of the prompts."""
        with torch.autocast(pixels.device.type, enabled=False):
            features = F.normalize(self.features(tower, pixels) - self.center)
            return self.scales * (torch.stack([features, features.detach()]) @ F.normalize(self.heads, dim=2).mT)


def resize_bilinear(pixels: Tensor, size: int) -> Tensor:
    corner = pixels.new_zeros(len(pixels), 2, dtype=torch.int64)
    return geometric.crop_and_resize(pixels, corner, corner + pixels.shape[3], size, corner[:, 0].bool(), "bilinear")


def make_weak_view(pixels: Tensor, size: int, mirror: bool) -> Tensor:
    """At a `size` of 224: resize to 256, pad by reflecting 28 pixels, and crop anywhere."""
    length, padding = size * 8 // 7, size // 8
    offset = torch.randint(-padding, length - size + padding + 1, (len(pixels), 2), device=pixels.device)
    pixels = resize_bilinear(augment.flip(pixels) if mirror else pixels, length)
    return geometric.shift(pixels, offset, torch.zeros_like(offset[:, 0]).bool())[:, :, :size, :size]


def make_strong_view(pixels: Tensor, size: int, mirror: bool) -> Tensor:
    """FixMatch's operations on a weak view. The cutout stays at CIFAR's 17 pixels in 224, as in the authors' code."""
    pixels, length = augment.rand_augment(make_weak_view(pixels, size, mirror)), size // 14
    corner = (size * torch.rand(len(pixels), 2, device=pixels.device) - length / 2).clamp(min=0).long()
    return geometric.cutout(pixels, corner, (length + 1, length + 1))


PAPER = harness.Preset(datasets=dict.fromkeys(IMAGENETS, {"batch_size": 16, "unlabeled_ratio": 2}))
QUICK = harness.Preset(
    {
        # On CIFAR, CLIP's features fall apart at 96 pixels.
        "image_size": 128,
        "warm_start": True,
        "prompted_blocks": 2,
        "prompt_tokens": 4,
        "batch_size": 8,
        "learning_rate": 0.003,
        "epochs": 4,
        "epoch_steps": 60,
    },
    datasets={"digits": {"image_size": 96, "learning_rate": 0.001}},
)


class FineSSL(harness.Method):
    name = "finessl"
    Config = FineSSLConfig
    presets = {"paper": PAPER, "short": harness.Preset({"epochs": 20}, base=PAPER), "quick": QUICK}
    advantages = harness.Advantages(pretrained=True, class_count=False)

    def fit(self, task: harness.Task) -> None:
        config, model = self.config, clip.load(self.config.backbone, task.device)
        tower, size = model.image_tower, config.image_size or model.size
        self._validate_settings(task, model, size)
        # As in the authors' code, the labeled images are part of the pool.
        pool_images = task.labeled + task.unlabeled
        # Small images are kept at their native size, and enlarged a batch at a time.
        self.size, self.stored_size = size, pool_images.size if pool_images.size < size else size * 8 // 7
        transforms = {
            "weak": partial(make_weak_view, size=size, mirror=task.mirror),
            "strong": partial(make_strong_view, size=size, mirror=task.mirror),
        }
        views = PixelViews(pool_images, self.stored_size, transforms)
        tuner = self.tuner = Tuner(config, tower, task.num_known, Normalize.of(views.pixels)).to(task.device)
        if config.warm_start:
            self._initialize_from_class_means(task, model)
        learning_status = LearningStatus(len(pool_images), task.num_known).to(task.device)
        labeled_batches = training.Batches(len(task.labeled), config.batch_size, task.device, drop_last=True)
        # Without the last partial batch, no image is in a batch twice.
        pool_batches = training.Batches(
            len(pool_images), config.batch_size * config.unlabeled_ratio, task.device, drop_last=True
        )
        labeled_loader = views.build_loader(labeled_batches, weak=1)
        pool_loader = views.build_loader(pool_batches, weak=1, strong=2)

        def compute_losses(labeled: ViewBatch, labels: Tensor, pool: ViewBatch) -> training.Losses:
            weak_views, strong_views = views.augment("weak", labeled, pool), views.augment("strong", pool)
            with torch.no_grad():
                weak_logits = tuner(tower, weak_views[len(labels) :])
            logits = tuner(tower, torch.cat([weak_views[: len(labels)], strong_views]))
            labeled_logits, strong_logits = logits.split([len(labels), len(strong_views)], 1)
            return compute_finessl_losses(
                labeled_logits, labels, weak_logits, strong_logits, pool.indices, learning_status, config
            )

        options = training.get_optimizer_options(task.device)
        optimizer = torch.optim.SGD(
            tuner.parameters(), config.learning_rate, 0.9, weight_decay=config.weight_decay, **options
        )
        train_step = training.Descent(compute_losses, optimizer)
        for step in harness.steps(config.epochs * config.epoch_steps, keep=[train_step, learning_status]):
            epoch, epoch_step = divmod(step.index, config.epoch_steps)
            if epoch_step == 0:
                learning_status.reset()
            labeled = labeled_loader[step]
            batch = labeled, task.labels[labeled.indices], pool_loader[step]
            step.log(train_step(*batch, rate_factor=schedules.compute_half_cosine(epoch / config.epochs)))

    @torch.no_grad()
    def predict(self, images: harness.Images) -> Tensor:
        model = clip.load(self.config.backbone, images.device)
        return torch.cat(
            [self.tuner(model.image_tower, pixels)[0] for pixels in self._iterate_unaugmented(images, model)]
        )

    def _iterate_unaugmented(self, images: harness.Images, model: clip.Clip) -> Iterator[Tensor]:
        for pixels in images.batches(max(SCORING_BATCH_SIZE, model.batch_size), self.stored_size):
            yield resize_bilinear(pixels, self.size)

    @torch.no_grad()
    def _initialize_from_class_means(self, task: harness.Task, model: clip.Clip) -> None:
        views = self._iterate_unaugmented(task.labeled, model)
        features = torch.cat([self.tuner.features(model.image_tower, pixels) for pixels in views])
        means = F.normalize(F.one_hot(task.labels, task.num_known).T.to(features.dtype), p=1) @ features
        self.tuner.center.copy_(means.mean(0))
        self.tuner.heads.copy_(F.normalize(means - self.tuner.center))

    def _validate_settings(self, task: harness.Task, model: clip.Clip, size: int) -> None:
        tower, blocks = model.image_tower, self.config.prompted_blocks
        if task.num_known < 2:
            raise harness.InputError(f"FineSSL needs at least two classes, but num_known={task.num_known}.")
        if blocks and blocks > tower.depth:
            raise harness.InputError(f"prompted_blocks is {blocks}, but {model.name} has {tower.depth} blocks")
        if self.config.image_size and size % tower.patch:
            raise harness.InputError(f"image_size is {size}, but {model.name} takes patches of {tower.patch} pixels")
