"""A method with its settings resolved: defaults, then the preset, then the user's overrides."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import torch

from harness import kit
from harness.api.benchmark import Benchmark
from harness.api.method import Method
from harness.api.settings import PRESETS, Advantages, Config, validate_settings
from harness.results.package_source import PackageSource, format_origin
from harness.runner.code_hashes import compute_code_hashes
from harness.runner.failures import convert_system_exit
from harness.runner.installed_sources import list_backbone_packages, read_sources
from harness.runner.method_loading import (
    MethodSource,
    check_module_name_conflicts,
    compute_source_hash,
)
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user, hash_file, hash_json
from harness.utils.module_names import register_saved_module_name
lazy from harness.kit.backbones import check_backbone_name
lazy from harness.runner.isolation import import_method, isolate_method

_DIRECTORY_PREFIX = re.compile(r"(?<![\w.:/\\])(?:[A-Za-z]:|~)?(?:[/\\][^/\\\n'\":]+)+[/\\]")
# A list, a table, null or a quoted text. A template such as `{} on a plate` is not JSON.
_JSON_VALUE = re.compile(r'\[|\{\s*("|\}$)|null$|"([^"\\]|\\.)*"$')


class BackboneError(InputError):
    """A method cannot use the backbone that its settings name."""

    def __init__(self, method_name: str, reason: str) -> None:
        super().__init__(f"{method_name}: {reason}")
        self.method_name, self.reason = method_name, reason


@dataclass(frozen=True, eq=False)
class ConfiguredMethod:
    source: MethodSource
    source_hash: str
    code_hashes: dict[str, str]
    """Taken before the run, since the files may be edited while it trains."""
    preset: str
    config: Any
    advantages: Advantages
    settings: dict[str, Any]
    """As a record holds them: without absolute paths."""
    changed: dict[str, Any]
    is_paper: bool
    package_sources: list[PackageSource]
    """Of the method and of the backbones in its settings."""
    is_shortened: bool
    """Whether the settings differ from the `paper` preset's in more than those that depend on the device."""
    device_settings: dict[str, Any]
    """The defaults that were chosen for the device. As overrides, they give the same settings on any other."""

    @property
    def name(self) -> str:
        return self.source.cls.name

    @property
    def identity(self) -> dict[str, Any]:
        """Its fields of a record's `Identity`."""
        return {
            "method": self.name,
            "method_version": str(self.source.cls.version),
            "source_hash": self.source_hash,
            "kit_revision": kit.REVISION,
            "settings": self.settings,
            **({"origin": origin} if (origin := format_origin(self.package_sources)) else {}),
        }

    @property
    def shorter_preset(self) -> str | None:
        shorter = PRESETS[: PRESETS.index(self.preset)] if self.preset in PRESETS else ()
        return next((name for name in reversed(shorter) if name in self.source.cls.presets), None)

    def build(self) -> Method:
        register_saved_module_name(self.source.cls.__module__)
        return self.source.cls(self.config.model_copy(deep=True))


def configure_methods(
    methods: Sequence[str | type[Method]],
    preset: str,
    overrides: Mapping[str, Any],
    benchmark: Benchmark,
    device: torch.device | None = None,
    *,
    check_backbones: bool = True,
) -> list[ConfiguredMethod]:
    """An override applies to every method that has that setting, or with `method.key` to that method alone.

    Without `device`, no default depends on the hardware.
    """
    # Hashed at once: a later file of the same name takes over the module's name.
    sources = [
        (source := import_method(method), compute_source_hash(source), compute_code_hashes(source.cls))
        for method in dict.fromkeys(methods)
    ]
    check_module_name_conflicts([source for source, *_ in sources])
    check_setting_keys(overrides, [source.cls for source, *_ in sources])
    configured_methods = []
    for source, source_digest, code_hashes in sources:
        cls = source.cls
        method_overrides = {key: overrides[name] for key, name in list_setting_keys(cls) if name in overrides}
        values = cls.resolve_preset(preset, benchmark.protocol, benchmark.data, method_overrides)
        config = validate_settings(cls.Config, values | method_overrides, cls.name)
        if check_backbones and method_overrides.keys() & config.list_backbone_settings():
            _check_backbones(cls.name, config)
        device_defaults = config.choose_device_settings(device) if device and preset != "paper" else {}
        device_settings = {key: value for key, value in device_defaults.items() if key not in values | method_overrides}
        if device_settings:
            method_overrides |= device_settings
            config = validate_settings(cls.Config, values | method_overrides, cls.name)
        paths = _get_relative_paths(config)
        settings = {
            key: replace_paths_with_hashes(value) for key, value in (config.model_dump(mode="json") | paths).items()
        }
        preset_settings, paper_settings = (
            _dump_preset_settings(cls, preset, benchmark, method_overrides),
            _dump_preset_settings(cls, "paper", benchmark, {}),
        )
        changed = {
            key: settings[key]
            for key in method_overrides
            if key in settings and settings[key] != preset_settings.get(key, ...)
        }
        with isolate_method(cls), convert_system_exit(f"{cls.name}.__init__", InputError):
            advantages = cls(config).advantages
        if not isinstance(advantages, Advantages):
            raise InputError(f"{cls.name}.advantages must be a harness.Advantages, or a property that returns one.")
        backbone_packages = list_backbone_packages([settings.get("backbone"), *config.list_backbones()], "backbone")
        configured_methods.append(
            ConfiguredMethod(
                source,
                source_digest,
                code_hashes,
                preset,
                config,
                advantages,
                settings,
                changed,
                settings == paper_settings,
                read_sources([(source.package, "method"), *backbone_packages]),
                {key: value for key, value in settings.items() if key not in config.device_setting_keys}
                != paper_settings,
                device_settings,
            )
        )
    return configured_methods


def list_setting_keys(cls: type[Method]) -> list[tuple[str, str]]:
    """Each setting with each key that overrides it: `key`, and then `method.key`, which wins."""
    if not (isinstance(cls.Config, type) and issubclass(cls.Config, Config)):
        raise InputError(f"{cls.name}.Config must be a subclass of harness.Config.")
    return [(key, name) for key in cls.Config.model_fields for name in (key, f"{cls.name}.{key}")]


def check_setting_keys(keys: Iterable[str], methods: Sequence[type[Method]]) -> None:
    """Each must name a setting of at least one of the methods."""
    valid_keys = {name for cls in methods for _, name in list_setting_keys(cls)}
    for key in keys:
        if key not in valid_keys:
            raise build_unknown_name_error(
                "setting", key, {name for name in valid_keys if ("." in name) == ("." in key)}
            )


def parse_overrides(pairs: Sequence[str], option: str) -> dict[str, Any]:
    """`key=value` texts. Lists, tables and `null` are JSON; any other value is converted by its setting's type.

    A text that would be read as JSON goes in double quotes.
    """
    overrides = {}
    texts: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise InputError(f"{option} takes key=value, not {pair!r}.")
        if texts.setdefault(key, value) != value:
            raise InputError(f"{option} {key} takes one value, but got {texts[key]} and {value}.")
        try:
            overrides[key] = json.loads(value) if _JSON_VALUE.match(value) else value
        except json.JSONDecodeError as error:
            raise InputError(
                f"{option} {key}: {value!r} is not valid JSON ({error.msg}). To pass it as text, use "
                f"{option} {shlex.quote(format_override(key, value))}."
            ) from None
    return overrides


def format_override(key: str, value: Any) -> str:
    """The `key=value` text that `parse_overrides` reads as `value`."""
    is_plain_text = isinstance(value, str) and value == value.strip() and not _JSON_VALUE.match(value)
    return f"{key}={value if is_plain_text else json.dumps(value, ensure_ascii=False)}"


def replace_paths_with_hashes(value: Any) -> Any:
    """A setting that names a file or a directory becomes its name and hash, which is the same on every machine."""
    if isinstance(value, list):
        return [replace_paths_with_hashes(item) for item in value]
    if isinstance(value, dict):
        return {key: replace_paths_with_hashes(item) for key, item in value.items()}
    if not isinstance(value, str) or len(value) > 1000:
        return value
    head, colon, tail = value.partition(":")
    for prefix, text in (("", value), (head + colon, tail)):
        path = expand_user(text) if text.startswith("~/") else Path(text)
        has_directory = len(path.parts) > 1 or (text.startswith("./") and bool(path.parts))
        if (path.suffix or has_directory or prefix) and os.path.isfile(path):
            return f"{prefix}{path.name}#{hash_file(path)[:16]}"
        if has_directory and (path.is_absolute() or os.path.isdir(path)) and not text.startswith("//"):
            files = sorted(file for file in path.rglob("*") if file.is_file())
            contents = [(file.relative_to(path).as_posix(), hash_file(file)) for file in files]
            return f"{prefix}{path.name}#{hash_json(contents or text)[:16]}"
    return value


def strip_directories(text: str) -> str:
    """Replace each absolute path in a message with its last component."""
    return _DIRECTORY_PREFIX.sub("", text)


def _check_backbones(method_name: str, config: Config) -> None:
    try:
        config.check_backbone()
        for name in config.list_backbones():
            check_backbone_name(name)
    except InputError as error:
        raise BackboneError(method_name, str(error)) from None


def _get_relative_paths(config: Config) -> dict[str, str]:
    """Path settings with `./` prefixed, so that a file named `best` is not taken for an ordinary word."""
    paths = {}
    for key in config.list_path_settings():
        value = getattr(config, key)
        exists = os.path.exists if isinstance(value, Path) else os.path.isfile
        if isinstance(value, str | Path) and Path(value).name and not os.path.isabs(value) and exists(value):
            paths[key] = f"./{value}"
    return paths


def _dump_preset_settings(
    cls: type[Method], preset: str, benchmark: Benchmark, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Built without validation: a preset alone may lack a value that the user must give."""
    values = cls.resolve_preset(preset, benchmark.protocol, benchmark.data, overrides)
    return cls.Config.model_construct(**values).model_dump(mode="json", warnings=False)
