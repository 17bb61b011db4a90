"""The base of methods that train a classifier on augmented views, from scratch or on a pre-trained backbone."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from harness.api.images import Images
from harness.api.method import Method, Task
from harness.api.settings import Advantages, added_setting
from harness.kit import augment, schedules, training
from harness.kit.backbones import Backbone, BackboneName, FeatureHead, Finetune, QuantizationConfig, load_backbone
from harness.kit.cached_views import CachedViews
from harness.kit.networks import Classifier, NetworkConfig
from harness.kit.views import CHUNK_SIZES, PixelViews, ViewProvider
from harness.training_loop.step import Step
from harness.utils.errors import InputError

VIEW_KINDS: dict[str, Any] = {
    "weak": augment.weak,
    "strong": augment.strong,
    "contrastive": augment.contrastive,
    "small_crop": augment.small_crop,
}
# The settings that each depth reads, with their defaults.
FINETUNE_DEFAULTS: dict[str, dict[str, Any]] = {
    "head": {"cached_view_count": 2},
    "last_block": {"cached_view_count": 2, "backbone_learning_rate": 1e-5},
    "all": {"backbone_learning_rate": 3e-5},
}
BACKBONE_STEPS = {
    "head": {"quick": 500, "short": 2000, "paper": 2000},
    "last_block": {"quick": 200, "short": 2000, "paper": 2000},
    "all": {"quick": 200, "short": 2000, "paper": 10_000},
}
# The head's learning rate times the step count. With more, the head overfits its own pseudo-labels.
LEARNING_RATE_SUM = 5
DEFAULT_FINETUNE: Finetune = "head"
FEATURE_NORM = 10.0
CENTER_IMAGE_COUNT = 256
WARMUP_FRACTION = 0.05


def get_backbone_schedule(preset: str, finetune: Finetune) -> dict[str, Any]:
    """The length and optimizer settings that the shipped methods share. A plugin's own preset counts as `short`."""
    steps = BACKBONE_STEPS[finetune].get(preset, BACKBONE_STEPS[finetune]["short"])
    return {
        "steps": steps,
        "learning_rate": min(0.01, LEARNING_RATE_SUM / steps),
        "weight_decay": 0.1,
        "short_run": True,
    }


def _get_finetune(settings: Mapping[str, Any]) -> Any:
    """An invalid value counts as the default here, and validation rejects it later."""
    return settings["finetune"] if settings.get("finetune") in list(FINETUNE_DEFAULTS) else DEFAULT_FINETUNE


class ClassifierConfig(QuantizationConfig, NetworkConfig):
    """Settings that choose the classifier: `network` from scratch, or `backbone` down to the depth `finetune`."""

    backbone: BackboneName | None = added_setting(None)
    finetune: Finetune | None = added_setting(None)
    """What is trained with a backbone. By default, `head`."""
    cached_view_count: int | None = added_setting(None, ge=1)
    """With `head` or `last_block`: how many views of each kind are encoded for each image."""
    backbone_learning_rate: float | None = added_setting(None, gt=0)
    """With `last_block` or `all`: the learning rate of the pre-trained layers."""

    @model_validator(mode="before")
    @classmethod
    def _fill_finetune_defaults(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping) or settings.get("backbone") is None:
            return settings
        defaults = {"finetune": DEFAULT_FINETUNE, **FINETUNE_DEFAULTS[_get_finetune(settings)]}
        return {**settings, **{name: value for name, value in defaults.items() if settings.get(name) is None}}

    @model_validator(mode="after")
    def _reject_unused_settings(self) -> Self:
        used_names = ["finetune", *FINETUNE_DEFAULTS[self.finetune]] if self.backbone and self.finetune else []
        for name in ("finetune", "cached_view_count", "backbone_learning_rate"):
            if (value := getattr(self, name)) is not None and name not in used_names:
                condition = f"with finetune={self.finetune}" if self.backbone else "without a backbone"
                raise ValueError(f"{name}={value} has no effect {condition}")
        if self.quantization != "none" and self.finetune != "head":
            raise ValueError(
                f"quantization={self.quantization} needs a backbone with finetune=head. To give it to another method "
                "alone, use METHOD.quantization="
            )
        if self.backbone and self.network != type(self).model_fields["network"].default:
            raise ValueError(
                f"network={self.network} has no effect with a backbone. To give the backbone to another method alone, "
                "use METHOD.backbone="
            )
        return self

    def choose_device_settings(self, device: torch.device) -> dict[str, Any]:
        return super().choose_device_settings(device) if self.finetune == "head" else {}


class BackboneClassifier(nn.Module):
    """A backbone's trainable layers and a `head`, with the interface of `networks.Classifier`.

    Features are centered and scaled to one length, so that one learning rate suits every backbone.
    """

    center: Tensor

    def __init__(self, body: nn.Module, center: Tensor, num_outputs: int) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("center", center)
        self.feature_width = len(center)
        self.head: nn.Module = nn.Linear(len(center), num_outputs).to(center.device)
        # A random head would push the pre-trained layers in a random direction.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def features(self, inputs: Tensor) -> Tensor:
        return FEATURE_NORM * F.normalize(self.body(inputs).float() - self.center)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.features(inputs))


type AnyClassifier = Classifier | BackboneClassifier


class ClassifierMethod(Method):
    """`fit` calls `build_views` and `build_network`, trains, and stores the result in `self.network`."""

    Config: ClassVar[type[ClassifierConfig]] = ClassifierConfig
    base_advantages: ClassVar[Advantages] = Advantages()
    """The advantages without a backbone."""
    network: nn.Module

    @property
    def advantages(self) -> Advantages:
        return self.base_advantages.model_copy(update={"pretrained": True} if self.config.backbone else {})

    @classmethod
    def resolve_preset(cls, preset: str, protocol: str, dataset: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().resolve_preset(preset, protocol, dataset, overrides)
        if overrides.get("backbone", settings.get("backbone")) is None:
            return settings
        finetune = _get_finetune(settings | dict(overrides))
        return {
            **settings,
            "network": cls.Config.model_fields["network"].default,
            "image_size": None,
            "finetune": _get_finetune(settings),
            **FINETUNE_DEFAULTS[finetune],
            **cls.get_backbone_settings(preset, finetune),
        }

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        """The values that replace a preset's from-scratch ones when there is a backbone."""
        return {}

    def get_image_size(self, images: Images) -> int:
        """The size at which views are made. A backbone then resizes them to its own."""
        if self.config.backbone and not self.config.image_size:
            return min(images.size, self._load_backbone(images.device).size)
        return self.config.image_size or images.size

    def build_views(
        self, task: Task, images: Images, size: int | None = None, **options: Mapping[str, Any]
    ) -> ViewProvider:
        """A provider of every kind in `VIEW_KINDS`. `options[kind]` holds keywords for that kind's function."""
        self.size = size or self.get_image_size(images)
        transforms = {
            kind: partial(function, mirror=task.mirror, **options.get(kind, {}))
            for kind, function in VIEW_KINDS.items()
        }
        if self.config.cached_view_count:
            return self._build_cached_views(images, transforms)
        return PixelViews(images, self.size, transforms)

    def build_network(self, views: ViewProvider, num_outputs: int, *, norm_momentum: float = 0.1) -> AnyClassifier:
        """A new classifier of `views`. `norm_momentum` applies to a network that is trained from scratch."""
        if not self.config.backbone:
            assert isinstance(views, PixelViews)
            return self.config.build(num_outputs, views.pixels, norm_momentum=norm_momentum)
        body = self._load_backbone(views.images.device).build_trainable(self.config.finetune).eval()
        center = training.apply_to_batches(body, views.read_sample(CENTER_IMAGE_COUNT)).mean(0)
        return BackboneClassifier(body.train(), center, num_outputs)

    def build_backbone_optimizer(
        self, model: nn.Module, learning_rate: float, weight_decay: float
    ) -> torch.optim.Optimizer:
        """AdamW for a `model` that contains a `BackboneClassifier`, whose body gets `backbone_learning_rate`."""
        [body] = [module.body for module in model.modules() if isinstance(module, BackboneClassifier)]
        pretrained = set(body.parameters())
        groups = training.decay_groups(
            (weight for weight in model.parameters() if weight not in pretrained), weight_decay
        )
        for group in training.decay_groups(body.parameters(), weight_decay):
            groups.append(group | {"lr": self.config.backbone_learning_rate})
        return torch.optim.AdamW(groups, learning_rate, **training.get_optimizer_options(groups[0]["params"][0].device))

    def compute_warmup(self, step: Step) -> float:
        """A factor for the learning rate, which is always 1 without a backbone."""
        return schedules.compute_warmup(step.index, WARMUP_FRACTION * step.total) if self.config.backbone else 1

    def predict(self, images: Images) -> Tensor:
        if not self.config.backbone:
            return training.apply(self.network, images, self.size)
        if self.config.cached_view_count:
            return training.apply_to_batches(self.network, self._build_cached_views(images, {}).read_unaugmented())
        # Small images are enlarged inside the network, so `training.apply` would choose too large a batch.
        return training.apply_to_batches(self.network, images.batches(CHUNK_SIZES[images.device.type], self.size))

    def build_head(self, device: torch.device) -> FeatureHead:
        if not self.config.backbone:
            raise InputError("its network was trained from scratch, without a backbone")
        if self.config.finetune != "head":
            raise InputError(f"finetune={self.config.finetune} has changed its backbone's weights")
        return FeatureHead([self._load_backbone(device)], self.network, view_size=self.size)

    def _load_backbone(self, device: torch.device) -> Backbone:
        return load_backbone(self.config.backbone, device, quantization=self.config.quantization)

    def _build_cached_views(self, images: Images, transforms: Mapping[str, partial[Tensor]]) -> CachedViews:
        config, backbone = self.config, self._load_backbone(images.device)
        return CachedViews(images, self.size, transforms, backbone, config.finetune, config.cached_view_count)
