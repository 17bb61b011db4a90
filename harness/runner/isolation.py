"""Isolating a method's side effects from other runs. It is done in process, since CUDA does not survive a fork."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from harness.api.method import Method
from harness.runner.method_loading import MethodSource, find_method, find_source_files
from harness.runner.process_state import ProcessState, find_changes, isolate_process_state, read_process_state
from harness.runner.source_state import SourceSnapshot
from harness.runner.weights_detection import detect_weights

# A backbone that is built under one of these settings keeps its effect.
_TENSOR_CREATION_SETTINGS = {"default_dtype", "default_device", "inference_mode"}


@dataclass
class _ImportEffects:
    process_state: ProcessState
    weights_paths: list[Path]


# A module is executed only at its first import, but its effects apply to every method that imports it.
# The key is the module's file, or for the module that defines a method, its name.
_import_effects: dict[Path | str, _ImportEffects] = {}


def import_method(method: str | type[Method], *, allow_files: bool = True) -> MethodSource:
    """Like `find_method`, but settings that the method's modules change apply only to that method's runs."""
    weights_paths: list[Path] = []
    changed_names: set[str] = set()
    execute_module = SourceFileLoader.exec_module

    def execute_and_record(loader: SourceFileLoader, module: ModuleType) -> None:
        original_state, weights_count = read_process_state(), len(weights_paths)
        execute_module(loader, module)
        changes = find_changes(original_state)
        changed_names.update(changes)
        _import_effects[Path(loader.path)] = _ImportEffects(changes, weights_paths[weights_count:])

    with (
        isolate_process_state() as changes,
        detect_weights(weights_paths.append),
        patch.object(SourceFileLoader, "exec_module", execute_and_record),
    ):
        source = find_method(method, allow_files=allow_files)
        final_state = read_process_state()
    # Includes a setting that an imported module changed and the method's module changed back.
    changes |= {name: final_state.get(name) for name in changed_names}
    if changes or weights_paths:
        _import_effects[source.cls.__module__] = _ImportEffects(changes, weights_paths)
    return source


def list_imported_weights(cls: type[Method]) -> list[Path]:
    """The files of weights that were read while the class's modules were imported."""
    return [path for effects in _list_import_effects(cls) for path in effects.weights_paths]


@contextmanager
def isolate_method(cls: type[Method]) -> Iterator[SourceSnapshot]:
    """On exit, undo what the block did to process-wide settings and to the state of the class's source files."""
    overrides = {name: value for effects in _list_import_effects(cls) for name, value in effects.process_state.items()}
    snapshot = SourceSnapshot(cls)
    changes: ProcessState = {}
    try:
        with isolate_process_state(overrides) as changes, warnings.catch_warnings():
            yield snapshot
    finally:
        snapshot.restore()
        if changes.keys() & _TENSOR_CREATION_SETTINGS:
            _clear_kit_caches()


def _list_import_effects(cls: type[Method]) -> list[_ImportEffects]:
    keys = [*sorted(find_source_files(cls) or ()), *(base.__module__ for base in reversed(cls.__mro__))]
    return [_import_effects[key] for key in keys if key in _import_effects]


def _clear_kit_caches() -> None:
    for name, module in sys.modules.copy().items():
        if name.startswith("harness.kit."):
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear") and value.__module__ == name:
                    value.cache_clear()
