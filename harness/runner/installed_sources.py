"""The public sources of the plugins that a run uses, from their installation metadata (PEP 610 and `RECORD`)."""

import base64
import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import Distribution, PackageNotFoundError, PackagePath, distribution
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.api import registry
from harness.results.package_source import PUBLIC_GIT_HOSTS, Component, PackageSource
from harness.utils.files import DISTRIBUTION_NAME
lazy from harness.runner.splits import LoadedBenchmark

type UsedPackage = tuple[str | None, Component]


def normalize_package_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def read_run_sources(
    method_sources: list[PackageSource], loaded_benchmark: LoadedBenchmark, weights_names: Iterable[str]
) -> list[PackageSource]:
    """The value of `Record.sources`."""
    backbone_packages = {source.package for source in method_sources if "backbone" in source.provides}
    fixed_backbones = [
        (package, component)
        for package, component in list_backbone_packages(weights_names, "fixed_backbone")
        if normalize_package_name(package or "") not in backbone_packages
    ]
    return read_sources([*fixed_backbones, *_list_benchmark_packages(loaded_benchmark)], method_sources)


def read_sources(used_packages: Iterable[UsedPackage], known: Iterable[PackageSource] = ()) -> list[PackageSource]:
    """One source for each third party's package. Those in `known` were read before the run, and are kept."""
    sources = {source.package: source for source in known}
    for name, component in used_packages:
        if name and (package := normalize_package_name(name)) != DISTRIBUTION_NAME:
            source = sources.get(package) or read_source(package, component)
            sources[package] = source.model_copy(update={"provides": tuple(sorted({*source.provides, component}))})
    return [source for _, source in sorted(sources.items())]


def read_source(package: str, component: Component) -> PackageSource:
    """The source has only a name unless it is public and the installed code is what it provides."""
    # `ValueError` includes every value that `PackageSource` rejects.
    with suppress(PackageNotFoundError, OSError, ValueError, LookupError):
        installation = distribution(package)
        source = PackageSource(package=package, provides=(component,), **_read_location(installation))
        if source.requirement and _is_unmodified(installation):
            return source
    return PackageSource(package=package, provides=(component,))


def is_installed(package: str) -> bool:
    try:
        distribution(package)
    except PackageNotFoundError:
        return False
    return True


def list_backbone_packages(names: Iterable[object], component: Component) -> Iterator[UsedPackage]:
    """A short name for an open_clip or timm model runs no plugin's code, and a record holds the full name."""
    for name in names:
        if isinstance(name, str) and (entry := registry.find_backbone(name)) and entry.item.target:
            yield entry.package, component


def _list_benchmark_packages(loaded_benchmark: LoadedBenchmark) -> Iterator[UsedPackage]:
    benchmark = loaded_benchmark.benchmark
    yield from ((entry.package, "protocol") for entry in _list_named_entries("protocols", benchmark.protocol))
    for entry in _list_named_entries("benchmarks", benchmark.name):
        if entry.item.protocol == benchmark.protocol:
            yield entry.package, "benchmark"
    if dataset_entry := registry.find_class_entry("datasets", type(loaded_benchmark.dataset)):
        yield dataset_entry.package, "dataset"
    yield from ((entry.package, "dataset") for entry in _list_named_entries("datasets", benchmark.pool_data))


def _list_named_entries(kind: registry.Kind, name: str | None) -> list[registry.Entry]:
    return [entry for entry in registry.list_entries(kind) if entry.name == name]


def _read_location(installation: Distribution) -> dict[str, Any]:
    if (text := installation.read_text("direct_url.json")) is None:
        return {"version": installation.version}
    direct_url = json.loads(text)
    # An archive's URL is not recorded: its content can change, and its path can hold a token.
    if direct_url.get("vcs_info", {}).get("vcs") != "git":
        return {}
    # `hostname` and `path` exclude the user, password, query and fragment.
    parts = urlsplit(direct_url["url"])
    # The large hosts serve each repository over HTTPS under the path that it has over SSH.
    if parts.port not in (None, 22, 443) or not (parts.scheme == "https" or parts.hostname in PUBLIC_GIT_HOSTS):
        return {}
    return {
        "url": f"https://{parts.hostname}{parts.path.rstrip('/')}",
        "commit": direct_url["vcs_info"]["commit_id"],
        "subdirectory": "/".join(Path(direct_url.get("subdirectory") or "").parts) or None,
    }


def _is_unmodified(installation: Distribution) -> bool:
    """Whether the modules match their hashes in `RECORD`, and no other copy of one was imported in their place."""
    # An `.egg-info` directory in a source tree has neither `RECORD` nor `direct_url.json`.
    if installation.read_text("RECORD") is None:
        return False
    for file in installation.files or ():
        if file.suffix != ".py" or ".." in file.parts:  # Scripts lie outside the directory of modules.
            continue
        module = sys.modules.get(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
        # The imported file, which may shadow the installed one from the working directory or PYTHONPATH.
        if not _matches_hash(Path(getattr(module, "__file__", None) or str(file.locate())), file):
            return False
    return True


def _matches_hash(path: Path, file: PackagePath) -> bool:
    if file.hash is None:
        return True
    digest = hashlib.new(file.hash.mode, path.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == file.hash.value
