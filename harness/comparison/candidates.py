"""What a comparison may run, and in what order, according to what plugins declare."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from harness.api import registry
from harness.api.method import Method
from harness.api.ordering import get_sort_orders
from harness.api.protocol import Protocol
from harness.runner.configured_method import BackboneError, ConfiguredMethod, configure_methods, list_setting_keys
from harness.runner.splits import LoadedBenchmark
from harness.utils.errors import InputError
from harness.utils.files import hash_json


@dataclass(frozen=True, eq=False)
class Candidate:
    """A method with its settings, with or without the unlabeled images."""

    name: str
    """Unique in a comparison. It is the method's name if the method has no other candidate."""
    method: ConfiguredMethod
    with_pool: bool

    @property
    def uses_cached_features(self) -> bool:
        return self.method.source.cls.uses_cached_features

    @cached_property
    def backbone(self) -> str | None:
        """The short names of its backbones, joined by ` + `."""
        return _format_backbones(self.method) or None

    @cached_property
    def cost(self) -> float:
        """The sum of `estimate_backbone_cost`: 0 without pre-trained weights, and infinite if it is unknown."""
        if not self.method.advantages.pretrained:
            return 0
        return sum(map(estimate_backbone_cost, list_backbones(self.method))) or math.inf


def list_backbones(method: ConfiguredMethod) -> list[str]:
    return method.config.list_backbones() if method.advantages.pretrained else []


def estimate_backbone_cost(name: str) -> float:
    """Parameters times patches, to which a vision transformer's time per image is about proportional."""
    short_name = registry.shorten_backbone_name(registry.expand_backbone_name(name))
    entry = registry.find_backbone(short_name)
    if entry is None or not entry.item.parameter_count or entry.item.patch_size == 1:
        return math.inf
    image_size = registry.split_image_size(short_name)[1] or entry.item.image_size
    return entry.item.parameter_count * (image_size / entry.item.patch_size) ** 2


def list_default_methods(protocol: Protocol | type[Protocol]) -> list[str]:
    """The registered methods whose `compare_tags` match the protocol, by `sort_order`. None of them is imported."""
    protocol_tags = {protocol.name, *protocol.compare_tags}
    names = {
        entry.name
        for entry in registry.list_entries("methods")
        if protocol_tags.intersection(getattr(entry.item, "compare_tags", ()))
    }
    if not names:
        raise InputError(f"No method declares any of the compare_tags {sorted(protocol_tags)}. Pass --method.")
    return [name for name in get_sort_orders("methods") if name in names]


def select_methods(
    methods: Sequence[str | type[Method]] | None,
    preset: str,
    settings: Mapping[str, Any],
    loaded_benchmark: LoadedBenchmark,
    has_unnamed_classes: bool,
    device: torch.device | None = None,
) -> tuple[list[ConfiguredMethod], dict[str, str]]:
    """Each method once for each of its `compare_settings`, and the reason for every excluded method."""
    if methods is None:
        base_methods, incompatible = _configure_default_methods(preset, settings, loaded_benchmark, device)
    else:
        base_methods = configure_methods(methods, preset, settings, loaded_benchmark.benchmark, device)
        incompatible = {}
    if not (names := [method.name for method in base_methods]):
        raise InputError("Pass at least one method.")
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two of the methods are named {duplicates[0]!r}. Rename one.")
    configured_methods, excluded = [], {}
    for method in base_methods:
        variants = _configure_variants(method, settings, loaded_benchmark, device)
        named = [variant for variant in variants if variant.advantages.novel_class_names]
        unnamed = [variant for variant in variants if not variant.advantages.novel_class_names]
        configured_methods += unnamed if has_unnamed_classes else named or unnamed
        if has_unnamed_classes and not unnamed:
            excluded[method.name] = "it needs the new classes' names; pass each with --new-class"
    if not configured_methods:
        raise InputError("These methods need the new classes' names. Pass each with --new-class NAME.")
    return configured_methods, incompatible | excluded


def list_candidates(methods: Sequence[ConfiguredMethod], has_pool: bool, has_new_classes: bool) -> list[Candidate]:
    """Methods on cached features, by cost; then those of them that use the pool, with it; then the other methods."""
    candidates = []
    for method in methods:
        name = _format_name(method, [other for other in methods if other.name == method.name])
        with_pool = has_pool and method.advantages.unlabeled
        # The score covers only the labeled classes, so it cannot show what new classes lose without the pool.
        if with_pool and method.source.cls.uses_cached_features and not has_new_classes:
            candidates.append(Candidate(f"{name} without unlabeled images", method, with_pool=False))
        candidates.append(Candidate(name, method, with_pool))
    sort_orders = get_sort_orders("methods")

    def get_sort_key(candidate: Candidate) -> tuple[float, ...]:
        sort_order = sort_orders.get(candidate.method.name, candidate.method.source.cls.sort_order)
        return (0, candidate.with_pool, candidate.cost, sort_order) if candidate.uses_cached_features else (1,)

    return sorted(candidates, key=get_sort_key)


def _format_name(method: ConfiguredMethod, variants: Sequence[ConfiguredMethod]) -> str:
    """The method's name, and the settings that distinguish it from the other `variants`."""
    keys = [key for key, value in method.config if any(value != getattr(variant.config, key) for variant in variants)]
    backbone_keys = method.config.list_backbone_settings()
    parts = [_format_backbones(method)] if set(keys) & set(backbone_keys) else []
    parts += [f"{key}={method.settings.get(key)}" for key in keys if key not in backbone_keys]
    return f"{method.name} ({', '.join(parts)})" if parts else method.name


def _format_backbones(method: ConfiguredMethod) -> str:
    return " + ".join(map(registry.shorten_backbone_name, list_backbones(method)))


def _configure_variants(
    method: ConfiguredMethod,
    settings: Mapping[str, Any],
    loaded_benchmark: LoadedBenchmark,
    device: torch.device | None,
) -> list[ConfiguredMethod]:
    """`method` with each of its `compare_settings`, under the user's `settings`. One backbone replaces all of them."""
    cls = method.source.cls
    entry = registry.find_class_entry("methods", cls)
    overrides = {key: settings[name] for key, name in list_setting_keys(cls) if name in settings}
    backbone_keys = set(method.config.list_backbone_settings())
    ignored_keys = backbone_keys if backbone_keys & overrides.keys() else set()
    variants: dict[str, ConfiguredMethod] = {}
    for declaration in getattr(entry.item if entry else cls, "compare_settings", ()):
        values = {key: value for key, value in declaration.items() if key not in ignored_keys} | overrides
        try:
            # Checking a backbone's name imports its library, which would delay the first answer.
            [variant] = configure_methods(
                [cls], method.preset, values, loaded_benchmark.benchmark, device, check_backbones=False
            )
        except InputError:
            if not overrides:
                raise
            continue  # The user's settings are valid, so the declaration contradicts them.
        variants.setdefault(hash_json(variant.settings), variant)
    return list(variants.values()) or [method]


def _configure_default_methods(
    preset: str, settings: Mapping[str, Any], loaded_benchmark: LoadedBenchmark, device: torch.device | None
) -> tuple[list[ConfiguredMethod], dict[str, str]]:
    """The default methods that can use the backbone in `settings`, and the reason for each that cannot."""
    names, incompatible = list_default_methods(loaded_benchmark.protocol), dict[str, str]()
    while True:
        try:
            return configure_methods(names, preset, settings, loaded_benchmark.benchmark, device), incompatible
        except BackboneError as error:
            if len(names) == 1 or any(key.startswith(f"{error.method_name}.") for key in settings):
                raise
            names.remove(error.method_name)
            incompatible[error.method_name] = error.reason.rstrip(".")
