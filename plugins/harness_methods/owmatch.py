"""OwMatch: conditional self-labeling with consistency for open-world learning (Niu et al., NeurIPS 2024).

It follows the authors' public code (niusj03/OwMatch), whose scripts use small crops: that is OwMatch+, and
`small_crops=0` is plain OwMatch. Departures:

- The code starts from a downloaded SimCLR checkpoint. Unless `checkpoint` names one, SimCLR is trained here on the
  task's own images, by a recipe that is not the authors'.
- Pixels are normalized by the statistics of the training images, at test time too.
- A batch holds at least one labeled image.
- The code has no recipe for photos: `paper` takes that of Tiny ImageNet, with a ResNet-50 on square images.
- The network computes in mixed precision where the hardware supports it.
"""

import math
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

import harness
from harness.kit import schedules, simclr
from harness.kit.backbones import Finetune
from harness.kit.classifiers import AnyClassifier, ClassifierConfig, ClassifierMethod, get_backbone_schedule
from harness.kit.networks import Classifier
from harness.kit.training import Average, Batches, Descent, get_optimizer_options
from harness.kit.views import PixelViews, ViewBatch, ViewProvider

LOGIT_SCALE = 10.0


class OwMatchConfig(ClassifierConfig):
    network: str = "resnet-18"
    epochs: int = Field(200, ge=1)
    """Epochs over the labeled images."""
    steps: int | None = Field(None, ge=1)
    """Replaces `epochs`. The learning rate then falls at every step, and not once per epoch."""
    batch_size: int = Field(512, ge=2)
    """Labeled and unlabeled images together, in proportion to the sizes of the two sets."""
    learning_rate: float = Field(0.1, gt=0)
    weight_decay: float = Field(5e-4, ge=0)
    shrinkage: float = Field(2e-5, ge=0, lt=1)
    """A second decay after each step, of weights and batch-norm statistics, that ignores the learning rate."""
    small_crops: int = Field(4, ge=0)
    small_crop_side: float = Field(18 / 32, gt=0, le=1)
    """As a fraction of the image size."""
    queue_length: int = Field(1024, ge=1)
    sinkhorn_epsilon: float = Field(0.05, ge=0.03)
    """Below this bound, the kernel's range exceeds float32."""
    sinkhorn_rounds: int = Field(10, ge=1)
    threshold_start: float = Field(0.5, gt=0, le=1)
    threshold_floor: float = Field(0.3, ge=0, le=1)
    threshold_decay: float = Field(0.99, gt=0, le=1)
    average_decay: float = Field(0.999, ge=0, lt=1)
    short_run: bool = False
    """Warm up the EMA decay. For under about 10,000 steps."""
    checkpoint: Path | None = None
    """Pre-trained weights for the network's body, in place of the SimCLR stage."""
    simclr_epochs: int = Field(500, ge=0)
    """Epochs over all training images. 0 starts from random weights."""
    simclr_steps: int | None = Field(None, ge=0)
    """Replaces `simclr_epochs`."""
    simclr_learning_rate: float = Field(0.5, gt=0)

    @model_validator(mode="after")
    def _reject_second_initialization(self) -> Self:
        if self.backbone and (self.checkpoint or self.simclr_steps):
            raise ValueError("checkpoint and simclr_steps have no effect with a backbone, which replaces SimCLR")
        return self


class CosineHead(nn.Module):
    """Ten times the cosine between the features and each class's vector."""

    def __init__(self, feature_dim: int, num_outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.empty(num_outputs, feature_dim).uniform_(-1, 1)))

    def forward(self, features: Tensor) -> Tensor:
        # Sinkhorn magnifies a cosine twentyfold, and with it bf16's rounding.
        with torch.autocast(features.device.type, enabled=False):
            return LOGIT_SCALE * F.linear(F.normalize(features.float()), F.normalize(self.weight))


def compute_sinkhorn_labels(logits: Tensor, epsilon: float, iteration_count: int) -> Tensor:
    """Soft labels that give every class the same total. A row of −inf takes no part, and comes back as zeros."""
    plan = (logits / (LOGIT_SCALE * epsilon)).exp()
    for _ in range(iteration_count):
        plan = plan / plan.sum(0)
        plan = plan / plan.sum(1, keepdim=True).clamp(min=torch.finfo(plan.dtype).tiny)
    return plan


class SelfLabels(nn.Module):
    """Balances a batch's labels against a queue of recent logits, in which labeled rows favor their true class."""

    queue: Tensor

    def __init__(self, config: OwMatchConfig, batch_size: int, num_outputs: int) -> None:
        super().__init__()
        self.config = config
        length = math.ceil(config.queue_length / batch_size) * batch_size
        self.register_buffer("queue", torch.full((length, num_outputs), -torch.inf))

    @torch.no_grad()
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """`labels` belong to the first rows."""
        conditioned = logits.scatter(1, labels[:, None], LOGIT_SCALE)
        self.queue.copy_(torch.cat([self.queue[len(logits) :], conditioned]))
        return compute_sinkhorn_labels(self.queue, self.config.sinkhorn_epsilon, self.config.sinkhorn_rounds)[
            -len(logits) :
        ]


class Thresholds(nn.Module):
    """A confidence threshold per class: that of its group, seen or novel, times its relative confidence there."""

    same_group: Tensor
    group_confidence: Tensor
    class_confidence: Tensor

    def __init__(self, config: OwMatchConfig, num_known: int, num_outputs: int) -> None:
        super().__init__()
        self.config = config
        seen = torch.arange(num_outputs) < num_known
        self.register_buffer("same_group", seen[:, None] == seen)
        self.register_buffer("group_confidence", torch.full((num_outputs,), config.threshold_start))
        self.register_buffer("class_confidence", torch.full((num_outputs,), config.threshold_start))

    def forward(self) -> Tensor:
        highest = (self.same_group * self.class_confidence).amax(1)
        return (self.group_confidence * self.class_confidence / highest).clamp(min=self.config.threshold_floor)

    def update(self, probabilities: Tensor) -> None:
        confidence, pseudo_labels = probabilities.max(1)
        members = self.same_group[pseudo_labels]
        count = members.sum(0)
        # A group with no predictions in this batch is left unchanged.
        update_weight = (1 - self.config.threshold_decay) * (count > 0)
        self.group_confidence.lerp_((members * confidence[:, None]).sum(0) / count.clamp(min=1), update_weight)
        self.class_confidence.lerp_((members * probabilities).sum(0) / count.clamp(min=1), update_weight)


class Objective(nn.Module):
    """The three losses, with the queues and thresholds that they carry from step to step."""

    def __init__(self, config: OwMatchConfig, batch_size: int, num_known: int, num_outputs: int) -> None:
        super().__init__()
        self.first_labels = SelfLabels(config, batch_size, num_outputs)
        self.second_labels = SelfLabels(config, batch_size, num_outputs)
        self.thresholds = Thresholds(config, num_known, num_outputs)

    def forward(
        self,
        network: AnyClassifier,
        first: Tensor,
        second: Tensor,
        strong: Tensor,
        crops: Tensor | None,
        labels: Tensor,
    ) -> dict[str, Tensor]:
        """Two weak views, a strong one, and small crops stacked view by view. Labeled images come first in each."""
        first = network(first)
        with torch.set_grad_enabled(crops is None):
            second = network(second)
        strong = network(strong)

        targets = self.second_labels(second, labels)
        if crops is None:
            cluster = (F.cross_entropy(first, targets) + F.cross_entropy(second, self.first_labels(first, labels))) / 2
        else:
            views = torch.cat([first, network(crops)])
            cluster = F.cross_entropy(views, targets.repeat(len(views) // len(targets), 1))

        probabilities = second.detach().softmax(1)
        confidence, pseudo_labels = probabilities.max(1)
        accepted = (confidence > self.thresholds()[pseudo_labels]).float()
        self.thresholds.update(probabilities)
        consistency = (accepted * F.cross_entropy(strong, pseudo_labels, reduction="none")).mean()

        supervised = F.cross_entropy(first[: len(labels)], labels)
        parts = {"supervised": supervised, "cluster": cluster, "confidence": consistency}
        return {"loss": supervised + cluster + consistency, **parts, "accepted": accepted.mean()}


_LARGER = {"epochs": 400, "batch_size": 256, "weight_decay": 1e-4, "small_crops": 2}
_PHOTOS = ("imagenet", "imagenet30", "imagenet100", "imagenet100-gcd", "cub", "cars", "flowers102", "folder")
_SHORT_AT_64 = {"image_size": 64, "batch_size": 256, "small_crops": 2, "steps": 5000, "simclr_steps": 4000}


class OwMatch(ClassifierMethod):
    name = "owmatch"
    Config = OwMatchConfig
    config: OwMatchConfig
    presets = {
        "paper": harness.Preset(
            datasets={
                "cifar100": {"epochs": 400},
                "tiny-imagenet": _LARGER,
                **{name: {**_LARGER, "network": "resnet-50"} for name in _PHOTOS},
            }
        ),
        "short": harness.Preset(
            {"image_size": 32, "steps": 8000, "simclr_steps": 8000, "short_run": True},
            datasets=dict.fromkeys(("stl10", "stl10-labeled", "tiny-imagenet", *_PHOTOS), _SHORT_AT_64),
        ),
        "quick": harness.Preset(
            {
                "network": "wrn-10-1",
                "image_size": 32,
                "batch_size": 128,
                "small_crops": 2,
                "steps": 400,
                "simclr_steps": 200,
                "short_run": True,
            },
            datasets={"digits": {"image_size": 16, "steps": 800, "simclr_steps": 400}},
        ),
    }

    @property
    def advantages(self) -> harness.Advantages:
        return harness.Advantages(pretrained=bool(self.config.backbone or self.config.checkpoint))

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        settings = {"batch_size": 128, "small_crops": 0, "shrinkage": 0.0, "simclr_steps": 0}
        return get_backbone_schedule(preset, finetune) | settings

    def fit(self, task: harness.Task) -> None:
        if len(task.unlabeled) == 0:
            raise harness.InputError("OwMatch needs unlabeled images to find novel classes, but the split has 0.")
        images = task.labeled + task.unlabeled
        crop_options = {"size": math.ceil(self.config.small_crop_side * self.get_image_size(images))}
        # With a backbone, the weak views are the ones that other methods have cached.
        weak_options = {} if self.config.backbone else {"padding": "zeros"}
        views = self.build_views(task, images, weak=weak_options, small_crop=crop_options)
        network = self.build_network(views, task.num_outputs)
        network.head = CosineHead(network.feature_width, task.num_outputs).to(task.device)
        if isinstance(network, Classifier) and isinstance(views, PixelViews):
            self._initialize_body(network, views.pixels, task.mirror)
        self.network = self._train_network(network, views, task)

    def _initialize_body(self, network: Classifier, pixels: harness.Pixels, mirror: bool) -> None:
        config = self.config
        steps = config.simclr_steps
        if steps is None:
            steps = config.simclr_epochs * max(1, len(pixels) // config.batch_size)
        if config.checkpoint is not None:
            simclr.load(network, config.checkpoint)
        elif steps:
            learning_rate = config.simclr_learning_rate
            simclr.pretrain(
                network, pixels, steps=steps, batch_size=config.batch_size, learning_rate=learning_rate, mirror=mirror
            )
        else:
            harness.warn("OwMatch started from random weights; the published method starts from SimCLR.")

    def _build_optimizer(self, network: nn.Module, device: torch.device) -> torch.optim.Optimizer:
        learning_rate, weight_decay = self.config.learning_rate, self.config.weight_decay
        if self.config.backbone:
            return self.build_backbone_optimizer(network, learning_rate, weight_decay)
        options = get_optimizer_options(device)
        return torch.optim.SGD(network.parameters(), learning_rate, 0.9, weight_decay=weight_decay, **options)

    def _train_network(self, network: AnyClassifier, views: ViewProvider, task: harness.Task) -> nn.Module:
        config, device, labeled_count = self.config, task.device, len(task.labeled)
        labeled_batch_size = max(1, config.batch_size * labeled_count // len(views.images))
        labeled = Batches(labeled_count, labeled_batch_size, device, drop_last=True)
        unlabeled = Batches(
            len(task.unlabeled), config.batch_size - labeled_batch_size, device, drop_last=True, start=labeled_count
        )
        loader = views.build_loader(labeled, unlabeled, weak=2, strong=1, small_crop=config.small_crops)
        batch_size = labeled.batch_size + unlabeled.batch_size
        objective = Objective(config, batch_size, task.num_known, task.num_outputs).to(device)

        def compute_losses(batch: ViewBatch, labels: Tensor) -> dict[str, Tensor]:
            first, second = views.augment("weak", batch).chunk(2)
            strong = views.augment("strong", batch)
            crops = views.augment("small_crop", batch) if config.small_crops else None
            return objective(network, first, second, strong, crops, labels)

        ema = Average(network, config.average_decay, warmup=config.short_run, average_buffers=True)
        train_step = Descent(compute_losses, self._build_optimizer(network, device), ema)
        state = [*network.body.state_dict().values(), *network.head.state_dict().values()]
        float_state = [tensor for tensor in state if tensor.is_floating_point()]

        step_count = config.steps or config.epochs * labeled.steps_per_epoch
        period = 1 if config.steps else labeled.steps_per_epoch
        for step in harness.steps(step_count, keep=[train_step, network, objective]):
            progress = step.index // period * period / step_count
            rate_factor = self.compute_warmup(step) * schedules.compute_half_cosine(progress)
            batch = loader[step]
            step.log(train_step(batch, task.labels[batch.indices[: labeled.batch_size]], rate_factor=rate_factor))
            if config.shrinkage:
                torch._foreach_mul_(float_state, 1 - config.shrinkage)
        return ema.network
