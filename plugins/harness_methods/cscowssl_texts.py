"""CSC-OWSSL's text side: class vectors, and the projection of another model's image features into their space."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, StringConstraints, TypeAdapter, ValidationError
from torch import Tensor, nn
lazy from sklearn.linear_model import RidgeCV

import harness
from harness.kit import clip
from harness.kit.backbones import Backbone
from harness.kit.discovery.text_files import read_text
from harness.kit.pretrained.modules import disable_autocast

RIDGE_PENALTIES = np.logspace(-3, 2, 11)

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_DESCRIPTIONS = TypeAdapter(dict[str, Annotated[list[_Text], Field(min_length=1)]])


class ClassTexts:
    """Several texts per class: OpenAI's 80 templates, or those in a JSON file of descriptions."""

    def __init__(self, names: Sequence[str], descriptions: Path | None = None) -> None:
        if descriptions is None:
            templates = clip.imagenet_templates()
            texts_by_class = [[template.replace("{}", name) for template in templates] for name in names]
        else:
            texts_by_class = _read_descriptions(names, descriptions)
        self.texts = [text for texts in texts_by_class for text in texts]
        self._text_counts = [len(texts) for texts in texts_by_class]

    def compute_class_vectors(self, model: Backbone) -> Tensor:
        return self.average_by_class(model.text_features(self.texts))

    def average_by_class(self, features: Tensor) -> Tensor:
        """One unit vector per class, from one feature per entry of `texts`. All texts have equal weight."""
        return F.normalize(torch.stack([group.sum(0) for group in F.normalize(features).split(self._text_counts)]))


class TunedClassVectors:
    """Class vectors computed through `block`, a trainable copy of a text tower's last block."""

    def __init__(self, text_backbone: str, texts: ClassTexts, device: torch.device) -> None:
        self._tower, self._texts = clip.load(text_backbone, device).text_tower, texts
        self.block = self._tower.trainable_last_block()
        self._packed_texts = self._tower.pack(texts.texts)
        self._tokens = self._tower.trunk(self._packed_texts)

    def __call__(self) -> Tensor:
        pooled = self._tower.pool(self._tokens, self._packed_texts, self.block)
        return self._texts.average_by_class(self._tower.head(pooled))


class _TextTowerConfig(clip.ClipConfig):
    required_towers = ("text",)


def check_text_tower(text_backbone: str) -> None:
    """Raise `InputError` unless `TunedClassVectors` supports the model. Nothing is downloaded."""
    try:
        _TextTowerConfig(backbone=text_backbone).check_backbone()
    except harness.InputError as error:
        raise harness.InputError(f"train_text=true cannot fine-tune text_backbone={text_backbone}: {error}") from None


class TextSpaceProjection(nn.Module):
    """A frozen affine map from `features` to `target_features`, two models' unit features of the same images.

    It is a ridge regression whose penalty minimizes the leave-one-out error.
    """

    def __init__(self, features: Tensor, target_features: Tensor) -> None:
        super().__init__()
        regression = RidgeCV(RIDGE_PENALTIES).fit(features.cpu().numpy(), target_features.cpu().numpy())
        self.weight = torch.tensor(regression.coef_, dtype=torch.float32, device=features.device)
        self.bias = torch.tensor(regression.intercept_, dtype=torch.float32, device=features.device)

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features.device):
            return F.linear(F.normalize(features.float()), self.weight, self.bias)


def _read_descriptions(names: Sequence[str], path: Path) -> list[list[str]]:
    try:
        descriptions = _DESCRIPTIONS.validate_json(read_text(path, "descriptions"))
    except ValidationError as error:
        problem = error.errors()[0]
        location = f"{problem['loc'][0]!r}: " if problem["loc"] else ""
        raise harness.InputError(
            f"{path.name} must be a JSON object from each class name to a list of texts ({location}{problem['msg']})."
        ) from None
    by_normalized_name = {_normalize_name(name): texts for name, texts in descriptions.items()}
    if missing := [name for name in names if _normalize_name(name) not in by_normalized_name]:
        raise harness.InputError(
            f"{path.name} has no descriptions of {len(missing)} of the classes, such as {missing[0]!r}."
        )
    # An exact match takes precedence over one that differs in case or underscores.
    return [descriptions.get(name) or by_normalized_name[_normalize_name(name)] for name in names]


def _normalize_name(name: str) -> str:
    return name.replace("_", " ").casefold()
