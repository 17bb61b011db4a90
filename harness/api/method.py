"""The contract between the harness and a method."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

lazy import torch

from harness.api import settings
from harness.api.declarations import DEFAULT_SORT_ORDER
from harness.utils.errors import build_unknown_name_error
lazy from harness.api.images import Images

# No method's code is older than this in the process, so a file changed since may differ from what runs.
IMPORTED_AT = time.time()

# `dataclass` resolves the lazy imports in field annotations, even quoted ones, but does not evaluate a type alias.
type _Images = Images
type _Tensor = torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Task:
    """All that a method may learn from. What the method has not declared in its `advantages` is left out."""

    labeled: _Images
    labels: _Tensor
    """int64 `[len(labeled)]` on the device, each below `num_known`."""
    unlabeled: _Images
    """Shuffled, and never overlapping `labeled`. Empty if not declared."""
    num_known: int
    num_outputs: int
    """Columns that `predict` returns: known classes first. Equal to `num_known` without the class count."""
    class_names: tuple[str, ...] = ()
    """Ready for a prompt: known classes if declared, then novel ones if declared."""
    template: str = "a photo of a {}."
    """The data set's prompt, with `{}` where a name goes."""
    mirror: bool = True
    """Whether an image keeps its label when mirrored."""
    seed: int = 0
    """The generators of torch, NumPy and `random` have already been seeded with it."""

    @property
    def device(self) -> torch.device:
        return self.labels.device

    @property
    def prompts(self) -> list[str]:
        return [self.template.replace("{}", name) for name in self.class_names]

    def limited_to(self, advantages: settings.Advantages) -> Task:
        """Without whatever these advantages do not include."""
        named = None if advantages.novel_class_names else self.num_known if advantages.class_names else 0
        return replace(
            self,
            unlabeled=self.unlabeled if advantages.unlabeled else self.unlabeled[:0],
            num_outputs=self.num_outputs if advantages.knows_class_count else self.num_known,
            class_names=self.class_names[:named],
        )


class Method(ABC):
    """Subclass this, set `name`, and write `fit` and `predict`. Everything else has a default."""

    name: ClassVar[str]
    version: ClassVar[str] = "1"
    earlier_versions: ClassVar[tuple[type[Method], ...]] = ()
    """Classes that predict with the saved models of earlier versions. Their `Config` may omit unused settings."""
    Config: ClassVar[type[Any]] = settings.Config
    presets: ClassVar[Mapping[str, settings.Preset | Mapping[str, Any]]] = {}
    compare_tags: ClassVar[tuple[str, ...]] = ()
    """`compare` runs a registered method by default if one of these is a tag or the name of the protocol."""
    sort_order: ClassVar[int] = DEFAULT_SORT_ORDER
    """Ascending order among the default methods of `compare`, and among those that use cached features."""
    compare_settings: ClassVar[tuple[Mapping[str, Any], ...]] = ()
    """`compare` tries the method with each of these, such as backbones. The user's settings override them."""
    uses_cached_features: ClassVar[bool] = False
    """Whether a run takes seconds once the images are encoded. `compare` runs such methods first."""
    config: Any

    def __init__(self, config: Any = None) -> None:
        self.config = self.Config() if config is None else config

    @property
    def advantages(self) -> settings.Advantages:
        """Override with a class attribute, or with a property where it depends on `self.config`."""
        return settings.Advantages()

    @abstractmethod
    def fit(self, task: Task) -> None:
        """Learn from the task. Keep on `self` what `predict` needs."""

    @abstractmethod
    def predict(self, images: Images) -> torch.Tensor:
        """Scores `[len(images), task.num_outputs]`. One image's scores must not depend on the others."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints and saved models hold: tensors, modules and plain values, and in checkpoints optimisers."""
        return {key: value for key, value in vars(self).items() if key != "config"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @classmethod
    def preset_settings(cls, preset: str, protocol: str, dataset: str) -> dict[str, Any]:
        """A preset's values. A standard preset that the method does not define means its defaults."""
        if preset not in (*cls.presets, *settings.PRESETS):
            raise build_unknown_name_error(f"preset of {cls.name}", preset, {*cls.presets, *settings.PRESETS})
        definition = cls.presets.get(preset, {})
        return definition.resolve(protocol, dataset) if isinstance(definition, settings.Preset) else dict(definition)

    @classmethod
    def resolve_preset(cls, preset: str, protocol: str, dataset: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The values to which the user's unvalidated `overrides` are applied. Override it if they depend on those."""
        return cls.preset_settings(preset, protocol, dataset)
