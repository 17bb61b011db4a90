"""Hashes of the code that a saved model was fitted with."""

from importlib import import_module
from pathlib import Path

from harness.api import hooks, registry
from harness.api.method import Method
from harness.runner.method_loading import find_source_files
from harness.utils.files import DISTRIBUTION_NAME
from harness.utils.syntax_hash import hash_source_file


def compute_code_hashes(cls: type[Method]) -> dict[str, str]:
    """Each source file's hash, mapped to its name.

    Shipped code is left out: its declared version is reliable, and its models must survive an upgrade.
    """
    shipped_directories = _list_shipped_directories()
    files = [file for file in find_source_files(cls) or () if not shipped_directories & set(file.parents)]
    # `harness predict` does not run a script's main block.
    return {hash_source_file(file, include_main_block=False): file.name for file in sorted(files)}


def _list_shipped_directories() -> set[Path]:
    items = [entry.item for entry in registry.list_entries("methods") if entry.package == DISTRIBUTION_NAME]
    modules = [item.target.partition(":")[0] if isinstance(item, hooks.Lazy) else item.__module__ for item in items]
    packages = {module.partition(".")[0] for module in modules}
    return {Path(directory) for package in packages for directory in import_module(package).__path__}
