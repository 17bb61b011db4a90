"""Zero-shot CLIP (Radford et al., 2021): predict the class whose prompt is nearest to the image. Nothing is trained.

As in the Few-shot SSL paper, there is by default one template for each data set. Its reference code runs in
fp16; here the large matrices are bf16, fp16 or fp32, by hardware, or int8 with `quantization`.
"""

import torch

import harness
from harness.kit.backbones import BackboneConfig, FeatureHead, QuantizationConfig, TemplatesConfig, require_text_encoder


class Config(QuantizationConfig, TemplatesConfig, BackboneConfig):
    def check_backbone(self) -> None:
        require_text_encoder(self.backbone, "backbone")


class ZeroShotClip(harness.Method):
    name = "zsclip"
    uses_cached_features = True
    Config = Config
    advantages = harness.Advantages(pretrained=True, class_names=True, novel_class_names=True, unlabeled=False)

    def fit(self, task: harness.Task) -> None:
        harness.note(labels_used=0)
        self.class_features = self.config.encode_class_names(self.config.load_backbone(task.device), task)

    def predict(self, images: harness.Images) -> torch.Tensor:
        return self.build_head(images.device).predict(images)

    def build_head(self, device: torch.device) -> FeatureHead:
        backbone = self.config.load_backbone(device)
        return FeatureHead([backbone], lambda features: backbone.logits(features, self.class_features))
