"""One interface to every pre-trained model: open_clip's, timm's and those that plugins register."""

from harness.api.prompts import OPENAI_TEMPLATES
from harness.kit.backbones.config import (
    BackboneConfig,
    QuantizationConfig,
    TextBackboneConfig,
    get_quantization,
    require_text_encoder,
)
from harness.kit.backbones.head import FeatureHead
from harness.kit.backbones.joining import (
    JoinConfig,
    build_joined_classifier,
    concatenate_features,
    encode_joined_images,
)
from harness.kit.backbones.loading import check_backbone_name, has_text_encoder, load_backbone
from harness.kit.backbones.plugin_backbone import PluginBackbone
from harness.kit.backbones.pool_size import PoolSizeConfig
from harness.kit.backbones.templates import Templates, TemplatesConfig
from harness.kit.pretrained.backbone import Backbone, Finetune, Quantization
from harness.kit.pretrained.names import BackboneName

__all__ = [
    "OPENAI_TEMPLATES",
    "Backbone",
    "BackboneConfig",
    "BackboneName",
    "FeatureHead",
    "Finetune",
    "JoinConfig",
    "PluginBackbone",
    "PoolSizeConfig",
    "Quantization",
    "QuantizationConfig",
    "Templates",
    "TemplatesConfig",
    "TextBackboneConfig",
    "build_joined_classifier",
    "check_backbone_name",
    "concatenate_features",
    "encode_joined_images",
    "get_quantization",
    "has_text_encoder",
    "load_backbone",
    "require_text_encoder",
]
