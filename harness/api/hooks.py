"""The hooks through which plugins register items. Each returns a list and has no side effects."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pluggy

from harness.api.declarations import DEFAULT_SORT_ORDER
from harness.api.settings import Advantages
lazy from harness.api.benchmark import Benchmark
lazy from harness.api.dataset import Dataset
lazy from harness.api.method import Method
lazy from harness.api.protocol import Protocol
lazy from harness.api.tracker import Tracker

GROUP = "harness"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@dataclass(frozen=True)
class Lazy:
    """A reference to a class that is imported on first use, so that listing is fast."""

    name: str
    target: str
    """`package.module:Class`"""
    summary: str = ""
    advantages: Advantages = field(default_factory=Advantages)
    """A method's advantages under its default settings. Only listings use it; runs read the class attribute."""
    compare_tags: tuple[str, ...] = ()
    """Replaces `Method.compare_tags`, which cannot be read without importing the class."""
    sort_order: int = DEFAULT_SORT_ORDER
    """Replaces `Method.sort_order` or `Protocol.sort_order`, for the same reason."""
    compare_settings: tuple[Mapping[str, Any], ...] = field(default=(), hash=False)
    """Replaces `Method.compare_settings`."""


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """A short name for a backbone, with what `harness list backbones` shows. Give either `model` or `target`."""

    name: str
    model: str = ""
    """The full name of an open_clip or timm model, which records hold."""
    target: str = ""
    """`package.module:Class`, a subclass of `harness.kit.backbones.PluginBackbone`."""
    image_size: int = 224
    """The input size in pixels when the name has no `@SIZE`."""
    patch_size: int = 1
    """`@SIZE` must be a multiple of this."""
    parameter_count: int | None = None
    """The parameter count of the image encoder."""
    license: str = ""
    has_text_encoder: bool = False
    summary: str = ""
    int8_by_default: bool = False
    """Whether it keeps its accuracy under `quantization=int8`, which is then the default on a CPU."""

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.target):
            raise ValueError(f"The backbone {self.name!r} needs exactly one of `model` and `target`.")
        if not self.name or set(self.name) & set("@:/"):
            raise ValueError(f"A backbone's name must be non-empty and contain no @, : or /, got {self.name!r}.")


@hookspec
def harness_methods() -> Iterable[type[Method] | Lazy]:
    """Methods, for `--method`."""
    return []


@hookspec
def harness_protocols() -> Iterable[type[Protocol] | Lazy]:
    """Protocols, for `--protocol`."""
    return []


@hookspec
def harness_datasets() -> Iterable[type[Dataset] | Lazy]:
    """Data sets, for benchmarks to name."""
    return []


@hookspec
def harness_benchmarks() -> Iterable[Benchmark]:
    """Benchmarks, for `--benchmark`."""
    return []


@hookspec
def harness_backbones() -> Iterable[BackboneSpec]:
    """Backbones, for `--set backbone=NAME`."""
    return []


@hookspec
def harness_trackers() -> Iterable[type[Tracker] | Lazy]:
    """Experiment trackers, for `--log`."""
    return []
