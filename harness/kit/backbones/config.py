"""Settings for methods that work on any backbone."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import ValidationInfo, field_validator

from harness.api.method import Task
from harness.api.registry import expand_backbone_name, find_backbone, shorten_backbone_name
from harness.api.settings import Config, added_setting
from harness.kit import clip
from harness.kit.backbones.loading import has_text_encoder, load_backbone
from harness.kit.pretrained.backbone import Backbone, Quantization
from harness.kit.pretrained.names import DEFAULT_BACKBONE, BackboneName, is_open_clip_name
from harness.utils import hardware
from harness.utils.errors import InputError

# Images pass through both models, so the default is the cheapest one with a text encoder.
DEFAULT_TEXT_BACKBONE = "ViT-B-32-quickgelu:openai"


class QuantizationConfig(Config):
    """For a method that passes `quantization` to every `load_backbone` whose image features it uses."""

    device_setting_keys: ClassVar[tuple[str, ...]] = ("quantization",)

    quantization: Quantization = added_setting("none")
    """`int8` runs the frozen image encoder's linear layers in 8 bits."""

    def choose_device_settings(self, device: torch.device) -> dict[str, Any]:
        entries = [find_backbone(shorten_backbone_name(expand_backbone_name(name))) for name in self.list_backbones()]
        keeps_accuracy = bool(entries) and all(entry and entry.item.int8_by_default for entry in entries)
        return {"quantization": "int8"} if keeps_accuracy and hardware.is_int8_faster(device) else {}


def get_quantization(config: Config) -> Quantization:
    return config.quantization if isinstance(config, QuantizationConfig) else "none"


class BackboneConfig(Config):
    backbone: BackboneName = DEFAULT_BACKBONE
    """The model that gives the image features."""

    def load_backbone(self, device: torch.device) -> Backbone:
        return load_backbone(self.backbone, device, quantization=get_quantization(self))

    def check_class_names(self, task: Task) -> None:
        _check_class_names(self.backbone, task)


class TextBackboneConfig(BackboneConfig):
    """For a method that combines image features with zero-shot logits, which may come from another model."""

    text_backbone: BackboneName | None = added_setting(None)
    """The model that gives the zero-shot logits. By default `backbone`, or `clip-b32` if that has no text encoder."""

    @field_validator("text_backbone")
    @classmethod
    def _omit_default(cls, name: str | None, info: ValidationInfo) -> str | None:
        """Naming the default explicitly must give the same record."""
        return None if "backbone" in info.data and name == _get_default_text_backbone(info.data["backbone"]) else name

    @property
    def text_backbone_name(self) -> str:
        return self.text_backbone or _get_default_text_backbone(self.backbone)

    @property
    def has_separate_text_backbone(self) -> bool:
        return self.text_backbone_name != expand_backbone_name(self.backbone)

    @property
    def auxiliary_models(self) -> tuple[str, ...]:
        """For `Advantages`: the text backbone if it is a second model, without the directory of its weights file."""
        if not self.has_separate_text_backbone:
            return ()
        model, separator, source = self.text_backbone_name.partition(":")
        return (f"{model}:{Path(source).name}" if separator else Path(model).name,)

    def load_backbones(self, device: torch.device) -> tuple[Backbone, Backbone]:
        """The backbone and the text backbone, which are one object unless they are different models."""
        backbones = self.load_distinct_backbones(device)
        return backbones[0], backbones[-1]

    def load_distinct_backbones(self, device: torch.device) -> list[Backbone]:
        """The backbone, followed by the text backbone if that is a second model."""
        names = [self.backbone] + [self.text_backbone_name] * self.has_separate_text_backbone
        return [load_backbone(name, device, quantization=get_quantization(self)) for name in names]

    def list_backbones(self) -> list[str]:
        return list(dict.fromkeys([*map(expand_backbone_name, super().list_backbones()), self.text_backbone_name]))

    def check_backbone(self) -> None:
        if self.text_backbone:
            require_text_encoder(self.text_backbone, "text_backbone")

    def check_class_names(self, task: Task) -> None:
        _check_class_names(self.text_backbone_name, task)


def require_text_encoder(name: str, setting: str) -> None:
    if not has_text_encoder(name):
        raise InputError(
            f"{setting}={shorten_backbone_name(name)} has no text encoder. `harness list backbones` shows which do. "
            f"To change one method only, use --set METHOD.{setting}=NAME."
        )


def _get_default_text_backbone(backbone: str) -> str:
    return expand_backbone_name(backbone) if has_text_encoder(backbone) else DEFAULT_TEXT_BACKBONE


def _check_class_names(name: str, task: Task) -> None:
    if is_open_clip_name(name):
        clip.check_class_names(name, task)
