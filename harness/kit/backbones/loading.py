"""From a backbone's name to its class and description."""

import torch

from harness.api import registry
from harness.kit import clip
from harness.kit.backbones.plugin_backbone import describe_plugin_backbone
from harness.kit.backbones.timm_backbone import TimmBackbone, parse_timm_name
from harness.kit.pretrained.backbone import Backbone, Quantization, get_instance
from harness.kit.pretrained.description import check_name, get_description
from harness.kit.pretrained.names import TIMM_PREFIX, is_open_clip_name


def load_backbone(name: str, device: torch.device | str, *, quantization: Quantization = "none") -> Backbone:
    """The frozen model `name`, whose weights' hash goes into the run's record.

    The call is cheap: make it in both `fit` and `predict`, and do not store the result on the method.
    """
    name = registry.expand_backbone_name(name)
    if entry := registry.find_backbone(name):
        return get_instance(*describe_plugin_backbone(entry, name), device, quantization=quantization)
    if name.startswith(TIMM_PREFIX):
        return get_instance(TimmBackbone, get_description(name, parse_timm_name), device, quantization=quantization)
    return clip.load(name, device, quantization=quantization)


def check_backbone_name(name: str) -> None:
    """Raise `InputError` for a misspelt name or a missing file, without downloading or reading weights."""
    name = registry.expand_backbone_name(name)
    if name.startswith(TIMM_PREFIX):
        check_name(name, parse_timm_name)
    elif is_open_clip_name(name):
        clip.check_clip_name(name)


def has_text_encoder(name: str) -> bool:
    """`load_backbone(name, device).has_text_encoder`, without loading anything."""
    entry = registry.find_backbone(registry.expand_backbone_name(name))
    return entry.item.has_text_encoder if entry else is_open_clip_name(name)
