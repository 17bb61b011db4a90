"""A model as one traceable module, from pixels to probabilities."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.data.variants import Variant
from harness.kit.backbones import Backbone, FeatureHead
from harness.kit.backbones.joining import concatenate_features
from harness.kit.pretrained.backbone import isolate_construction
from harness.kit.pretrained.modules import get_pooled_output
from harness.runner.export.preprocessing import preprocess_images
from harness.runner.probabilities import mark_distributions
from harness.runner.saved_model import Model
from harness.utils.errors import InputError


class ExportGraph(nn.Module):
    """`Model.classify` for uint8 `[N, H, W, 3]`, in float32. Raises `InputError` for a model that has no such form."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.head = model, _build_head(model)
        # If it is a module, this registers its parameters.
        self.compute_scores = self.head.compute_scores
        # A rejector on pixels is left out. It occurs only if the method's settings do not name its backbone.
        self.rejector = model.rejector if model.rejector and model.rejector.feature_space.backbones else None
        self.rejector_backbones = self.rejector.feature_space.load_backbones(model.device) if self.rejector else []
        self.backbones = list(dict.fromkeys([*self.head.backbones, *self.rejector_backbones]))
        self.encoders = nn.ModuleList(map(_build_encoder, self.backbones))
        self.output_names = ["probabilities", "rejected"] if self.rejector else ["probabilities"]
        self.eval()

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        head_keys = [(backbone, self.head.view_size) for backbone in self.head.backbones]
        rejector_keys = [(backbone, None) for backbone in self.rejector_backbones]
        features = {key: self._encode_images(images, *key) for key in dict.fromkeys([*head_keys, *rejector_keys])}
        probabilities = self._compute_probabilities(self.compute_scores(*(features[key] for key in head_keys)))
        if not self.rejector:
            return probabilities
        distances = self.rejector.compute_distances(concatenate_features([features[key] for key in rejector_keys]))
        return probabilities, distances > self.rejector.threshold

    def _compute_probabilities(self, scores: Tensor) -> Tensor:
        """`Model.compute_probabilities`, without branches on the values."""
        if convert := getattr(self.model.method, "probabilities", None):
            scores = convert(scores)
        logarithms = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        logits = torch.where(mark_distributions(scores)[:, None], logarithms, scores)
        calibration = self.model.calibration
        return calibration.compute_probabilities(logits) if calibration else logits.softmax(1)

    def _encode_images(self, images: Tensor, backbone: Backbone, view_size: int | None) -> Tensor:
        encoder = self.encoders[self.backbones.index(backbone)]
        outputs = get_pooled_output(encoder(preprocess_images(images, self.model, backbone, view_size)))
        return outputs if view_size else F.normalize(outputs, dim=-1)


def _build_head(model: Model) -> FeatureHead:
    method = model.method
    try:
        if not hasattr(method, "build_head"):
            raise InputError("it does not define build_head, which gives a model as a head on frozen backbones")
        definitions = (vars(cls) for cls in type(method).__mro__)
        if "build_head" not in next(names for names in definitions if {"predict", "build_head"} & set(names)):
            raise InputError("it overrides predict, so the build_head that it inherits may give other scores")
        if Variant(model.variant).jpeg:
            raise InputError(f"its pixel variant {model.variant} needs JPEG compression, which ONNX lacks")
        with model._metadata.activate():
            return method.build_head(model.device)
    except InputError as error:
        raise InputError(f"Cannot export this {method.name} model: {str(error).rstrip('.')}.") from None


def _build_encoder(backbone: Backbone) -> nn.Module:
    """The stock float32 network: the backbone's own may hold bf16 or int8 weights, and custom kernels."""
    with isolate_construction():
        encoder = nn.Sequential(copy.deepcopy(backbone.normalize), backbone.build_image_encoder())
    return encoder.requires_grad_(False).to(backbone.device)
