"""FixMatch's training loop, optimizer, schedule and EMA (Sohn et al., 2020). A variant supplies only its loss."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from harness.api.method import Task
from harness.api.settings import Preset
from harness.kit import schedules, training
from harness.kit.backbones import Finetune
from harness.kit.classifiers import ClassifierConfig, ClassifierMethod, get_backbone_schedule
from harness.kit.views import ViewBatch
from harness.training_loop import loop
from harness.training_loop.step import Step

SCHEDULES = {"cosine": schedules.compute_fixmatch_cosine, "staircase": schedules.compute_staircase}
IMAGENETS = ("imagenet", "imagenet30", "imagenet100", "imagenet100-gcd")

_PHOTOS = {
    "network": "resnet-50",
    "steps": None,
    "passes": 3000,
    "schedule": "staircase",
    "learning_rate": 0.025,
    "weight_decay": 3e-4,
}
TRAINING_PRESETS = {
    "paper": Preset(
        datasets={
            "cifar100": {"network": "wrn-28-8", "weight_decay": 1e-3},
            **dict.fromkeys(("stl10", "stl10-labeled"), {"network": "wrn-37-2"}),
            **dict.fromkeys((*IMAGENETS, "cub", "cars", "flowers102", "folder"), _PHOTOS),
        }
    ),
    "short": Preset({"steps": 30_000, "image_size": 32}, datasets={"digits": {"image_size": 16}}),
    "quick": Preset(
        {"network": "wrn-10-1", "image_size": 32, "steps": 1000, "batch_size": 32, "short_run": True},
        # The user's own images, on which `compare` runs each method once per fold.
        datasets={"digits": {"image_size": 16}, "folder": {"image_size": 24, "steps": 800, "batch_size": 16}},
    ),
}
PRESETS = TRAINING_PRESETS | {"quick": Preset({"unlabeled_ratio": 3}, base=TRAINING_PRESETS["quick"])}


class TrainingConfig(ClassifierConfig):
    steps: PositiveInt | None = 2**20
    passes: PositiveInt | None = None
    """Epochs over the labeled images, in place of `steps`."""
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 0.03
    schedule: Literal["cosine", "staircase"] = "cosine"
    """`staircase` is the ImageNet recipe: warm up for a sixtieth of the run, and divide by ten after each sixth."""
    weight_decay: NonNegativeFloat = 5e-4
    average_decay: float = Field(0.999, ge=0, lt=1)
    """The decay of the EMA weights."""
    short_run: bool = False
    """Warm up the EMA decay, and raise the batch-norm momentum. For under about 10,000 steps."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.steps is None) == (self.passes is None):
            raise ValueError(f"steps is {self.steps} and passes is {self.passes}; set exactly one of them to null")
        return self

    @property
    def norm_momentum(self) -> float:
        return 0.1 if self.short_run else 0.001


class ConsistencyConfig(TrainingConfig):
    unlabeled_ratio: PositiveInt = 7
    """Pool images for each labeled image in a batch (μ in FixMatch)."""
    unlabeled_weight: NonNegativeFloat = 1.0


class Batch(NamedTuple):
    """What a loss module receives in a step. Logits and features are float32, and all carry gradients."""

    labels: Tensor
    labeled_logits: Tensor
    weak_logits: Tensor
    strong_logits: Tensor
    labeled_features: Tensor
    weak_features: Tensor
    strong_features: Tensor
    indices: Tensor
    """The index of each weak and strong row's image in the pool, which starts with the labeled images."""
    progress: Tensor
    """A scalar: 0 in the first step, and just under 1 in the last."""
    teacher_logits: Tensor | None = None
    """The EMA network's logits for the pool's weak views, without gradients, if the method sets `uses_teacher`."""

    @classmethod
    def split_outputs(cls, logits: Tensor, features: Tensor, labels: Tensor, indices: Tensor, progress: Tensor) -> Self:
        """From a network's outputs for the labeled images, the pool's weak views and its strong views, in order."""
        pool_batch_size = (len(logits) - len(labels)) // 2
        sizes = [len(labels), pool_batch_size, pool_batch_size]
        return cls._make(
            [labels, *logits.float().split(sizes), *features.float().split(sizes), indices, progress, None]
        )


def compute_pseudo_label_losses(
    batch: Batch, targets: Tensor, weights: Tensor, unlabeled_weight: float | Tensor = 1.0
) -> dict[str, Tensor]:
    """Cross-entropy on the labeled images, plus that of the strong views with `targets`: classes or distributions.

    `weights` is a mask or a weight for each pool image. Images of weight 0 count in the mean.
    """
    weights = weights.float()
    labeled_loss = F.cross_entropy(batch.labeled_logits, batch.labels)
    unlabeled_loss = (weights * F.cross_entropy(batch.strong_logits, targets, reduction="none")).mean()
    loss = labeled_loss + unlabeled_weight * unlabeled_loss
    return {"loss": loss, "unlabeled_loss": unlabeled_loss, "accepted": weights.mean()}


class TrainingMethod(ClassifierMethod):
    """The optimizer, schedule, EMA and presets that `ConsistencyMethod` shares with its labels-only baseline."""

    Config: ClassVar[type[TrainingConfig]] = TrainingConfig
    presets: ClassVar[Mapping[str, Preset | Mapping[str, Any]]] = TRAINING_PRESETS

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        return get_backbone_schedule(preset, finetune) | {"passes": None, "batch_size": 32, "schedule": "cosine"}

    def build_optimizer(self, model: nn.Module, device: torch.device) -> torch.optim.Optimizer:
        config = self.config
        if config.backbone:
            return self.build_backbone_optimizer(model, config.learning_rate, config.weight_decay)
        groups = training.decay_groups(model.parameters(), config.weight_decay)
        options = training.get_optimizer_options(device)
        return torch.optim.SGD(groups, config.learning_rate, momentum=0.9, nesterov=True, **options)

    def build_ema(self, network: nn.Module) -> training.Average:
        return training.Average(network, self.config.average_decay, warmup=self.config.short_run)

    def train(
        self,
        task: Task,
        model: nn.Module,
        ema: training.Average,
        compute_losses: Callable[..., training.Losses],
        load_batch: Callable[[Step], tuple[Any, ...]],
    ) -> None:
        """Minimize `compute_losses(*load_batch(step))` over `model`, and store the EMA network in `self.network`."""
        config = self.config
        train_step = training.Descent(compute_losses, self.build_optimizer(model, task.device), ema)
        step_count = config.steps or math.ceil(config.passes * len(task.labeled) / config.batch_size)
        for step in loop.steps(step_count, keep=[model, train_step]):
            rate_factor = self.compute_warmup(step) * SCHEDULES[config.schedule](step.fraction)
            step.log(train_step(*load_batch(step), rate_factor=rate_factor))
        self.network = ema.network


class ConsistencyMethod(TrainingMethod):
    """Subclass this, set `name`, and write `build_loss`. Its presets name only settings of `ConsistencyConfig`."""

    Config: ClassVar[type[ConsistencyConfig]] = ConsistencyConfig
    presets = PRESETS
    uses_teacher: ClassVar[bool] = False
    """Whether to compute `Batch.teacher_logits`, which takes another forward pass."""

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        return super().get_backbone_settings(preset, finetune) | {"unlabeled_ratio": 3, "unlabeled_weight": 1.0}

    @abstractmethod
    def build_loss(self, task: Task, pool_size: int, feature_dim: int) -> nn.Module:
        """A module that maps a `Batch` to scalars to log, of which `"loss"` is minimized.

        It is moved to the device and checkpointed, and its parameters are trained. Update its buffers in place.
        """

    def fit(self, task: Task) -> None:
        config, device = self.config, task.device
        # As in FixMatch's code, the labeled images are part of the pool.
        pool_images = task.labeled + task.unlabeled
        views = self.build_views(task, pool_images)
        network = self.build_network(views, task.num_outputs, norm_momentum=config.norm_momentum)
        labeled_batches = training.Batches(len(task.labeled), config.batch_size, device)
        pool_batches = training.Batches(len(pool_images), config.batch_size * config.unlabeled_ratio, device)
        pool_loader = views.build_loader(pool_batches, weak=1, strong=1)
        labeled_loader = views.build_loader(labeled_batches, weak=1)
        loss = self.build_loss(task, len(pool_images), network.feature_width).to(device)
        ema = self.build_ema(network)

        def compute_losses(labeled: ViewBatch, labels: Tensor, pool: ViewBatch, progress: Tensor) -> training.Losses:
            weak_views = views.augment("weak", labeled, pool)
            # One pass for all views, so that they share their batch-norm statistics.
            features = network.features(torch.cat([weak_views, views.augment("strong", pool)]))
            batch = Batch.split_outputs(network.head(features), features, labels, pool.indices, progress)
            if self.uses_teacher:
                batch = batch._replace(teacher_logits=ema.network(weak_views[len(labels) :]).float())
            with torch.autocast(device.type, enabled=False):
                return loss(batch)

        def load_batch(step: Step) -> tuple[ViewBatch, Tensor, ViewBatch, Tensor]:
            labeled, progress = labeled_loader[step], torch.full((), step.fraction, device=device)
            return labeled, task.labels[labeled.indices], pool_loader[step], progress

        self.train(task, nn.ModuleList([network, loss]), ema, compute_losses, load_batch)
