"""A fitted model as a function of frozen backbones' features, which is the form that `harness export` needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from harness.api.images import Images
from harness.kit.pretrained.backbone import Backbone


@dataclass(frozen=True)
class FeatureHead:
    """The result of a method's optional `build_head(device)`. Its scores are those of the method's `predict`."""

    backbones: Sequence[Backbone]
    """A backbone may occur twice, and then encodes each image once."""
    compute_scores: Callable[..., Tensor]
    """From one `image_features` tensor `[N, D]` per backbone to scores. `torch.export` must be able to trace it."""
    view_size: int | None = None
    """If set, the features are the unnormalized ones of `images.pixels(view_size)`, as in training on views."""

    def predict(self, images: Images) -> Tensor:
        features = {backbone: self._encode_images(backbone, images) for backbone in dict.fromkeys(self.backbones)}
        return self.compute_scores(*(features[backbone] for backbone in self.backbones))

    def _encode_images(self, backbone: Backbone, images: Images) -> Tensor:
        if self.view_size is None:
            return backbone.image_features(images)
        return backbone.encode_frozen(images.pixels(self.view_size), "head")
