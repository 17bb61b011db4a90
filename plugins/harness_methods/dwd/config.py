"""DWD's settings and presets."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

import harness
from harness.kit.backbones import Finetune
from harness.kit.classifiers import ClassifierConfig
from harness.kit.consistency import IMAGENETS
from harness_methods.dwd.diffusion import END_TIME
from harness_methods.fixmatch import FixMatch, FixMatchConfig

# Group normalization splits channels into 32 groups.
Width = Annotated[int, Field(gt=0, multiple_of=32)]
Multipliers = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]

_SHARED = (*ClassifierConfig.model_fields, "steps", "batch_size", "short_run")
UNUSED_SETTINGS = {
    "sl": [name for name in FixMatchConfig.model_fields if name not in _SHARED],
    "ut": ["sl_learning_rate", "sl_weight_decay", "sl_schedule_period", "label_smoothing"],
}


class DWDConfig(FixMatchConfig):
    """A change to a setting that the chosen variant does not read is refused."""

    variant: Literal["sl", "ut"] = "sl"
    """`sl` trains on the redrawn images with their target classes; `ut` hands them to FixMatch as its pool."""
    diffusion_size: int | None = Field(None, ge=8)
    """The size at which images are redrawn, rounded up to what the networks can halve. By default, the classifier's."""

    autoencoder_steps: NonNegativeInt = 50_000
    """With 0 there is no autoencoder, and pixels are diffused."""
    autoencoder_batch_size: PositiveInt = 64
    autoencoder_learning_rate: PositiveFloat = 2.88e-4
    autoencoder_width: Width = 128
    autoencoder_multipliers: Multipliers = (1, 2)
    """Each level's width, in units of `autoencoder_width`. Each level after the first halves the size."""

    diffusion_steps: PositiveInt = 384_000
    diffusion_labeled: PositiveInt = 16
    """Labeled images in a batch of the denoiser and the discriminator."""
    diffusion_unlabeled: PositiveInt = 112
    diffusion_learning_rate: PositiveFloat = 2e-4
    diffusion_warmup: PositiveInt = 10_000
    denoiser_width: Width = 192
    denoiser_multipliers: Multipliers = (1, 2, 2)
    denoiser_blocks: PositiveInt = 2
    attention_levels: NonNegativeInt = 2
    """How many of the denoiser's levels have attention, from the largest down. Its middle always has."""
    discriminator: Literal["resnet-18", "wrn-10-1"] = "resnet-18"
    known_share: float = Field(0.3, gt=0, lt=1)
    """μ: an estimate of the fraction of the pool that belongs to the known classes."""
    pool_weight: NonNegativeFloat = 3.0
    """α: multiplies the weight of each pool image in the denoiser's loss."""

    targets: Literal["nearest", "random"] = "nearest"
    """A pool image is redrawn as the class of the labeled image with the nearest mean latent, or as a random class."""
    start_time: float = Field(0.6, gt=END_TIME, le=1)
    """How far an image is noised before it is redrawn."""
    guidance: NonNegativeFloat = 0.5
    redraw_batch_size: PositiveInt = 300
    redraw_limit: PositiveInt | None = None
    """Redraw at most this many pool images. The denoiser still learns from all of them."""

    steps: PositiveInt = 2**18
    sl_learning_rate: PositiveFloat = 0.03
    sl_weight_decay: NonNegativeFloat = 0.01
    sl_schedule_period: PositiveInt = 1024
    """Steps between two changes of DWD-SL's learning rate."""
    label_smoothing: float = Field(0.15, ge=0, lt=1)

    @model_validator(mode="after")
    def _reject_unused_changes(self) -> Self:
        for name in UNUSED_SETTINGS[self.variant]:
            if getattr(self, name) not in _list_preset_values(name, self.finetune):
                hint = f"; use sl_{name}" if f"sl_{name}" in UNUSED_SETTINGS["ut"] else ""
                raise ValueError(f"{name} has no effect with variant={self.variant}{hint}")
        return self


def get_backbone_settings(preset: str, finetune: Finetune) -> dict[str, Any]:
    """Both variants' classifiers are trained like FixMatch's."""
    settings = FixMatch.get_backbone_settings(preset, finetune)
    learning_rate, weight_decay = settings["learning_rate"], settings["weight_decay"]
    return settings | {"sl_learning_rate": learning_rate, "sl_weight_decay": weight_decay, "sl_schedule_period": 1}


def _list_preset_values(name: str, finetune: Finetune | None) -> list[Any]:
    """A preset serves both variants, so any preset's value of `name` is valid, like the default."""
    layers = [layer for preset in (PAPER, SHORT, QUICK) for layer in (preset.settings, *preset.datasets.values())]
    if finetune:
        layers += [get_backbone_settings(preset, finetune) for preset in ("paper", "short", "quick")]
    return [DWDConfig.model_fields[name].default, *(layer[name] for layer in layers if name in layer)]


PHOTOS = {
    "autoencoder_multipliers": (1, 2, 4, 4),
    "autoencoder_batch_size": 16,
    "autoencoder_learning_rate": 7.2e-5,
    "diffusion_steps": 1_000_000,
    "diffusion_labeled": 4,
    "diffusion_unlabeled": 12,
    "redraw_batch_size": 64,
    "network": "resnet-18",
    "steps": 102_400,
    "batch_size": 32,
    "unlabeled_ratio": 1,
    "sl_learning_rate": 0.1,
}
# Digits are so small that even `quick` can afford an autoencoder. Diffused as pixels, they come out tinted.
DIGITS = {
    "image_size": 16,
    "diffusion_size": 8,
    "autoencoder_steps": 400,
    "autoencoder_batch_size": 32,
    "autoencoder_learning_rate": 1e-3,
    "autoencoder_width": 32,
    "autoencoder_multipliers": (1, 1),
    "targets": "nearest",
}

PAPER = harness.Preset(
    datasets={
        **dict.fromkeys(("stl10", "stl10-labeled", "tiny-imagenet"), {"autoencoder_multipliers": (1, 2, 4)}),
        **dict.fromkeys((*IMAGENETS, "cub", "cars", "flowers102", "folder"), PHOTOS),
    }
)
SHORT = harness.Preset(
    {
        "image_size": 32,
        "autoencoder_steps": 2000,
        "autoencoder_width": 64,
        "diffusion_steps": 6000,
        "diffusion_warmup": 300,
        "denoiser_width": 128,
        "redraw_limit": 60_000,
        "steps": 10_000,
        "sl_schedule_period": 1,
        "short_run": True,
    },
    datasets={"digits": DIGITS},
)
QUICK = harness.Preset(
    {
        "autoencoder_steps": 0,
        # The mean of an image's pixels is only its overall color, which is a poor guide to its class.
        "targets": "random",
        "image_size": 32,
        "diffusion_size": 16,
        "diffusion_steps": 1500,
        "diffusion_unlabeled": 16,
        "diffusion_learning_rate": 2e-3,
        "diffusion_warmup": 50,
        "denoiser_width": 32,
        "denoiser_multipliers": (1, 2),
        "denoiser_blocks": 1,
        "attention_levels": 0,
        "discriminator": "wrn-10-1",
        "redraw_batch_size": 100,
        "redraw_limit": 1000,
        "network": "wrn-10-1",
        "steps": 1000,
        "batch_size": 32,
        "unlabeled_ratio": 3,
        "sl_schedule_period": 1,
        "short_run": True,
    },
    datasets={"digits": DIGITS | {"diffusion_steps": 2000}},
)
