"""A backbone whose network a plugin defines."""

from abc import abstractmethod
from functools import cache
from pathlib import Path

from harness.api import registry
from harness.kit.pretrained.backbone import Backbone
from harness.kit.pretrained.description import Description, WeightsFile
from harness.utils.errors import InputError


class PluginBackbone(Backbone):
    """Implement `find_weights` and `build_image_encoder`, and register the class with a `harness.BackboneSpec`."""

    version = 1
    """Part of the feature cache's key. Increment it when a change to the code changes the features."""
    mean = (0.485, 0.456, 0.406)
    std = (0.229, 0.224, 0.225)
    squash = False
    """Resize the whole image to a square, instead of cropping it."""
    logit_scale = 100.0
    """The factor from cosines to zero-shot logits."""

    @classmethod
    @abstractmethod
    def find_weights(cls) -> Path | None:
        """The weights file, downloaded if necessary, or `None` for random weights. It becomes `self.weights_path`."""

    @property
    def has_text_encoder(self) -> bool:  # type: ignore[override]
        return registry.find_entry("backbones", self.description.model).item.has_text_encoder


def describe_plugin_backbone(entry: registry.Entry, name: str) -> tuple[type[PluginBackbone], Description]:
    """`name` is the entry's name, with an optional `@SIZE`."""
    cls, spec = entry.import_target(), entry.item
    if not (isinstance(cls, type) and issubclass(cls, PluginBackbone)):
        raise InputError(f"{entry.package} registers {spec.target} as a backbone, but it is not a PluginBackbone.")
    return cls, Description(
        name=name,
        model=spec.name,
        architecture=f"{spec.target} {cls.version}",
        weights=_get_weights_file(path) if (path := cls.find_weights()) else None,
        size=int(name.partition("@")[2] or spec.image_size),
        mean=cls.mean,
        std=cls.std,
        squash=cls.squash,
        logit_scale=cls.logit_scale,
    )


def _get_weights_file(path: Path) -> WeightsFile:
    path = Path(path).absolute()
    if not path.is_file():
        raise InputError(f"There is no weights file at {path}.")
    if not _hash_weights(path).is_unchanged():
        _hash_weights.cache_clear()
    return _hash_weights(path)


_hash_weights = cache(WeightsFile.from_path)
