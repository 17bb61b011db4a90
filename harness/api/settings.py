"""What a method declares: its settings, their presets, and its advantages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from harness.api.prompts import shorten_templates
from harness.utils.errors import InputError, build_unknown_name_error

PRESETS = ("quick", "short", "paper")


class BackboneSetting:
    """`Annotated` metadata by which `harness.kit.backbones.BackboneName` marks a setting as a backbone."""


def _has_backbone_marker(annotation: Any) -> bool:
    return isinstance(annotation, BackboneSetting) or any(map(_has_backbone_marker, get_args(annotation)))


class Config(BaseModel):
    """Typed, immutable settings. Subclass it and give every field a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    device_setting_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that `choose_device_settings` may return."""

    @classmethod
    def list_backbone_settings(cls) -> list[str]:
        """The settings of type `BackboneName`, here or in a base class whose default this class replaces."""
        fields = [item for base in cls.__mro__ if issubclass(base, Config) for item in base.model_fields.items()]
        keys = {key for key, info in fields if any(map(_has_backbone_marker, [info.annotation, *info.metadata]))}
        return [key for key in cls.model_fields if key in keys]

    def list_path_settings(self) -> list[str]:
        """The settings whose whole value may be a path, even without a separator: each `Path`, and each backbone.

        That includes a `backbone: str` without the marker, which a method may load without the kit.
        """
        backbone_keys = {"backbone", *self.list_backbone_settings()}
        return [key for key, value in self if isinstance(value, Path) or key in backbone_keys]

    def list_backbones(self) -> list[str]:
        """The backbones whose image features these settings use. Override it if a backbone setting can be unused."""
        return [name for key in self.list_backbone_settings() if isinstance(name := getattr(self, key), str)]

    def choose_device_settings(self, device: Any) -> dict[str, Any]:
        """Faster defaults for a `torch.device`. They apply outside `paper`, unless the preset or the user sets them."""
        return {}

    def check_backbone(self) -> None:
        """Raise `InputError` if the method cannot use a backbone. Called before any run, if the user has set one."""

    def check_class_names(self, task: Any) -> None:
        """Raise `InputError` if the method cannot use the names in a `harness.Task`. Called before `fit`."""


def added_setting(default: Any, **constraints: Any) -> Any:
    """A `pydantic.Field` for a setting that earlier records lack. `default` must give the earlier behaviour.

    Records omit the setting while it equals `default`, so that new runs join the earlier runs' row.
    """
    return Field(default, exclude_if=lambda value: value == default, **constraints)


class Advantages(Config):
    """What a method uses besides the labeled images. It receives only these inputs, and tables list them."""

    pretrained: bool = False
    class_names: bool = False
    """The names of the known classes."""
    novel_class_names: bool = False
    """The names of all classes. Output `i` must then correspond to `task.class_names[i]`."""
    class_count: bool = True
    """How many classes there are, novel ones included."""
    unlabeled: bool = True
    auxiliary_models: tuple[str, ...] = ()

    @property
    def knows_class_count(self) -> bool:
        return self.class_count or self.novel_class_names

    def describe(self) -> list[str]:
        is_used_by_label = {
            "pre-trained": self.pretrained,
            "class names": self.class_names or self.novel_class_names,
            "novel names": self.novel_class_names,
            "class count": self.class_count,
            "unlabeled data": self.unlabeled,
        }
        return [label for label, is_used in is_used_by_label.items() if is_used] + [
            f"auxiliary {name}" for name in self.auxiliary_models
        ]


@dataclass(frozen=True)
class Preset:
    """Named values for a method's settings. In increasing precedence: `base`, `settings`, `protocols`, `datasets`."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    protocols: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    datasets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    base: Preset | None = None

    def resolve(self, protocol: str, dataset: str) -> dict[str, Any]:
        inherited = self.base.resolve(protocol, dataset) if self.base else {}
        return {**inherited, **self.settings, **self.protocols.get(protocol, {}), **self.datasets.get(dataset, {})}


def describe_preset(name: str, changed: Mapping[str, Any]) -> str:
    """The preset `name` followed by the `changed` settings, in the syntax of `--set`."""
    values = {key: shorten_templates(key, value) for key, value in changed.items()}
    pairs = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())
    return ", ".join([name, *pairs])


def validate_settings[Model: BaseModel](model: type[Model], values: Mapping[str, Any], owner: str) -> Model:
    """Build `model` from a user's `values`, or raise `InputError` naming each invalid value."""
    for key in values:
        if key not in model.model_fields:
            raise build_unknown_name_error(f"setting of {owner}", key, model.model_fields)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        messages = [
            f"{detail['loc'][0]}={detail['input']!r}: {detail['msg']}" if detail["loc"] else detail["msg"]
            for detail in error.errors()
        ]
        raise InputError(f"Bad setting of {owner}: {'; '.join(messages)}") from None
