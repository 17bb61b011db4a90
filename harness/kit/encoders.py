"""The part of `harness.kit.backbones` that a method on frozen image features needs."""

from harness.kit.backbones import BackboneConfig as EncoderConfig
from harness.kit.backbones import load_backbone as load

__all__ = ["EncoderConfig", "load"]
