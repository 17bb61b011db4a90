"""Frozen CLIP models: lazy loading, cached features, and towers that take learned prompts."""

from harness.kit.clip.blocks import LastBlock
from harness.kit.clip.model import Clip, ClipConfig, check_class_names, check_clip_name, imagenet_templates, load
from harness.kit.clip.packing import PackedTexts
from harness.kit.clip.prompting import PromptConfig, Schedule, Views, name_texts
from harness.kit.clip.towers import ImageTower, TextTower

__all__ = [
    "Clip",
    "ClipConfig",
    "ImageTower",
    "LastBlock",
    "PackedTexts",
    "PromptConfig",
    "Schedule",
    "TextTower",
    "Views",
    "check_class_names",
    "check_clip_name",
    "imagenet_templates",
    "load",
    "name_texts",
]
