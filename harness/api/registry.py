"""Find the methods, protocols, data sets, benchmarks, backbones and trackers that plugins register."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Literal

import pluggy

from harness.api import hooks
from harness.api.benchmark import Benchmark
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import DISTRIBUTION_NAME
from harness.utils.logging import logger

Kind = Literal["methods", "protocols", "datasets", "benchmarks", "backbones", "trackers"]
_SINGULAR_NAMES: dict[Kind, str] = {
    "methods": "method",
    "protocols": "protocol",
    "datasets": "data set",
    "benchmarks": "benchmark",
    "backbones": "backbone",
    "trackers": "tracker",
}
_ITEM_TYPES: dict[Kind, type] = {"benchmarks": Benchmark, "backbones": hooks.BackboneSpec}
IMAGE_SIZES = range(16, 2049)
_excludes_plugins = ContextVar("excludes_plugins", default=False)


@dataclass(frozen=True)
class Entry:
    """A registered item, and the installed package that provides it."""

    name: str
    item: Any
    package: str
    version: str

    @property
    def summary(self) -> str:
        if isinstance(self.item, hooks.Lazy | hooks.BackboneSpec):
            return self.item.summary
        return (self.item.__doc__ or "").strip().partition("\n")[0]

    def load(self) -> Any:
        if not isinstance(self.item, hooks.Lazy):
            return self.item
        loaded = self.import_target()
        if getattr(loaded, "name", None) != self.name:
            raise InputError(f"{self.package} registers {self.item.target} as {self.name!r}, but its `name` differs.")
        return loaded

    def import_target(self) -> Any:
        module, _, name = self.item.target.partition(":")
        try:
            return getattr(import_module(module), name)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self.name} of the package {self.package} cannot be imported: {_format_error(error)}"
            ) from error


def list_entries(kind: Kind) -> list[Entry]:
    entries = _discover_entries()[kind]
    return [entry for entry in entries if entry.package == DISTRIBUTION_NAME] if _excludes_plugins.get() else entries


@contextmanager
def exclude_plugins() -> Iterator[None]:
    """Within the block, only the harness's own items are registered."""
    token = _excludes_plugins.set(True)
    try:
        yield
    finally:
        _excludes_plugins.reset(token)


def find_class_entry(kind: Kind, cls: object) -> Entry | None:
    """The entry that registers `cls`, if any. Nothing is imported."""
    for entry in list_entries(kind):
        item = entry.item
        if isinstance(item, hooks.Lazy) and entry.name == getattr(cls, "name", None):
            module, _, name = item.target.partition(":")
            item = getattr(sys.modules.get(module), name, item)
        if item is cls:
            return entry
    return None


def find_entry(kind: Kind, name: str, protocol: str | None = None) -> Entry:
    """The entry named `name`. Benchmarks are looked up within `protocol`."""
    candidates = [entry for entry in list_entries(kind) if protocol is None or entry.item.protocol == protocol]
    matches = [entry for entry in candidates if entry.name == name]
    if not matches:
        if protocols := [entry.item.protocol for entry in list_entries(kind) if protocol and entry.name == name]:
            raise InputError(f"The benchmark {name!r} belongs to --protocol {' and '.join(protocols)}, not {protocol}.")
        raise build_unknown_name_error(
            f"{protocol or ''} {_SINGULAR_NAMES[kind]}".strip(), name, {entry.name for entry in candidates}
        )
    if len(matches) > 1:
        raise InputError(_describe_name_conflict(kind, matches))
    return matches[0]


def find_backbone(name: str) -> Entry | None:
    """The entry of a registered backbone, with or without `@SIZE`, or `None` for any other name."""
    short_name = name.partition("@")[0]
    return (
        find_entry("backbones", short_name)
        if any(entry.name == short_name for entry in list_entries("backbones"))
        else None
    )


def split_image_size(name: str) -> tuple[str, int | None]:
    """Split `MODEL[@SIZE]`."""
    model, separator, size = name.partition("@")
    if separator and not (size.isdecimal() and int(size) in IMAGE_SIZES):
        raise InputError(
            f"{name}: after @ comes an image size of {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]} pixels, as in {model}@224."
        )
    return model, int(size) if separator else None


def expand_backbone_name(name: str) -> str:
    """The canonical name for a registered short name, which records hold. Any other name is returned unchanged."""
    if (entry := find_backbone(name)) is None:
        return name
    spec, (_, size) = entry.item, split_image_size(name)
    if size and size % spec.patch_size:
        raise InputError(f"{name}: the image size must be a multiple of {spec.patch_size}.")
    if size in (None, spec.image_size):
        return spec.model or spec.name
    model, separator, source = (spec.model or spec.name).partition(":")
    return f"{model.partition('@')[0]}@{size}{separator}{source}"


def shorten_backbone_name(name: str) -> str:
    """The inverse of `expand_backbone_name`, for display."""
    _, separator, size = name.partition(":")[0].partition("@")
    for entry in list_entries("backbones"):
        for short_name in (entry.name, f"{entry.name}{separator}{size}"):
            with suppress(InputError):
                if expand_backbone_name(short_name) == name:
                    return short_name
    return name


@cache
def _discover_entries() -> dict[Kind, list[Entry]]:
    entries_by_kind: dict[Kind, list[Entry]] = {kind: [] for kind in _SINGULAR_NAMES}
    for entry_point in entry_points(group=hooks.GROUP):
        package, version = (
            (entry_point.dist.name, entry_point.dist.version) if entry_point.dist else (entry_point.module, "")
        )
        try:
            registered = list(_call_hooks(entry_point.load()))
        except (Exception, SystemExit) as error:
            logger.warning(
                f"The plugin {entry_point.name!r} of the package {package} is broken: {_format_error(error)}"
            )
            continue
        for kind, name, item in registered:
            entries_by_kind[kind].append(Entry(name, item, package, version))
    for kind, kind_entries in entries_by_kind.items():
        entries_by_name: dict[tuple[str, str], list[Entry]] = {}
        for entry in kind_entries:
            entries_by_name.setdefault((getattr(entry.item, "protocol", ""), entry.name), []).append(entry)
        for matches in entries_by_name.values():
            if len(matches) > 1:
                logger.warning(_describe_name_conflict(kind, matches))
    return entries_by_kind


def _call_hooks(plugin: object) -> Iterator[tuple[Kind, str, Any]]:
    # A manager for each plugin, so that an error in a hook can be attributed to its package.
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise TypeError("it has no function marked with @harness.hookimpl")
    for kind in _SINGULAR_NAMES:
        for items in getattr(manager.hook, f"harness_{kind}")():
            for item in items:
                if not isinstance(item, _ITEM_TYPES.get(kind, (type, hooks.Lazy))):
                    raise TypeError(f"harness_{kind} returned {item!r}, expected a {_SINGULAR_NAMES[kind]}")
                yield kind, item.name, item  # type: ignore[attr-defined]


def _describe_name_conflict(kind: Kind, matches: list[Entry]) -> str:
    packages = " and ".join(entry.package for entry in matches)
    return f"The {_SINGULAR_NAMES[kind]} {matches[0].name!r} is registered by both {packages}. Rename or uninstall one."


def _format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
