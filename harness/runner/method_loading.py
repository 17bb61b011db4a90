"""Where a method's class comes from, and a hash of its code."""

import atexit
import importlib
import inspect
import shutil
import sys
import tempfile
import time
import types
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from harness.api import registry
from harness.api.method import IMPORTED_AT, Method
from harness.api.settings import Config
from harness.runner.import_graph import find_kit_files, find_library_files, find_local_files
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user, hash_json
from harness.utils.module_names import SAVED_MODULE_NAMES
from harness.utils.syntax_hash import hash_source_file

_METHOD_DIRECTORIES: set[Path] = set()
# What a spawned process imports in place of a method file. Its stdout is the command's, which `--json` reserves.
_WORKER_MODULE = """\
import contextlib as _contextlib, sys as _sys
__file__ = {path!r}
_sys.path.insert(0, {directory!r})
with _contextlib.redirect_stdout(_sys.stderr):
    exec(compile({source!r}, __file__, "exec"))
"""


@dataclass(frozen=True)
class MethodSource:
    cls: type[Method]
    package: str | None = None
    package_version: str | None = None
    reloaded_files: frozenset[Path] = frozenset()
    modules: Mapping[str, Path] = field(default_factory=dict)
    """The top-level modules that a method file imports from its directory."""


def find_method(method: str | type[Method], *, allow_files: bool = True) -> MethodSource:
    """A registered name, `path/to/file.py:Class`, or the class itself."""
    if not isinstance(method, str):
        entry = registry.find_class_entry("methods", method)
        source = MethodSource(method, entry.package, entry.version) if entry else MethodSource(method)
    elif allow_files and (".py:" in method or method.endswith(".py")):
        path, _, name = method.rpartition(":") if ".py:" in method else (method, "", "")
        source = _load_method_file(expand_user(path), name)
    else:
        entry = registry.find_entry("methods", method)
        source = MethodSource(entry.load(), entry.package, entry.version)
    cls = source.cls
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise InputError(f"{method} is not a subclass of harness.Method.")
    if missing := sorted(cls.__abstractmethods__) + ([] if isinstance(getattr(cls, "name", 0), str) else ["name"]):
        raise InputError(f"{cls.__name__} must define {' and '.join(missing)}.")
    try:
        inspect.signature(cls).bind(None)
    except TypeError:
        raise InputError(f"{cls.__name__}.__init__ must take `config`, and call super().__init__(config).") from None
    return source


def find_source_files(cls: type[Method]) -> set[Path] | None:
    """The files of the class and its bases, and what those import from their package, directory or an editable library.

    `None` if a class has no source file, as in a notebook.
    """
    files: set[Path] = set()
    for base in _list_plugin_bases(cls):
        file = Path(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        if file.suffix != ".py" or not file.is_file():
            return None
        depth = base.__module__.count(".") + (file.name == "__init__.py")
        root, package = file.parents[depth], base.__module__.partition(".")[0] if depth else ""
        local_files = find_local_files(file, root, package)
        files |= local_files | find_library_files(local_files, root, package)
    return files


def compute_source_hash(source: MethodSource) -> str:
    """Covers the class's source files, an editable kit, and the constants that they do not show."""
    if files := find_source_files(source.cls):
        files |= find_kit_files(files)
    if files is None or any(_is_modified_since_import(file) for file in files - source.reloaded_files):
        return uuid.uuid4().hex  # The loaded code may differ from any file, so no earlier record may match.
    constants = [constant for base in _list_plugin_bases(source.cls) for constant in _list_constants(base)]
    return hash_json([source.cls.__qualname__, constants, sorted(map(hash_source_file, files))])


def check_module_name_conflicts(sources: Sequence[MethodSource]) -> None:
    """One process can hold only one module of a name, so one of the methods would run the other's code."""
    paths_by_name: dict[str, Path] = {}
    for source in sources:
        for name, path in source.modules.items():
            if paths_by_name.setdefault(name, path) != path:
                raise InputError(f"{paths_by_name[name]} and {path} are both imported as {name}. Use two commands.")


def _list_plugin_bases(cls: type) -> list[type]:
    excluded_packages = {"harness", *sys.stdlib_module_names}
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in excluded_packages]


def _is_modified_since_import(file: Path) -> bool:
    return IMPORTED_AT < file.stat().st_mtime <= time.time()


def _list_constants(cls: type) -> list[str]:
    """Values that a factory or a script gave the class, which its file does not show."""
    values = {name: value for name, value in vars(cls).items() if not name.startswith("_")}
    for function in filter(inspect.isfunction, vars(cls).values()):
        values |= inspect.getclosurevars(function).nonlocals
    return [f"{name}={value!r}" for name, value in values.items() if isinstance(value, int | float | str | Config)]


def _load_method_file(path: Path, name: str) -> MethodSource:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    path, directory = path.resolve(), path.resolve().parent
    # Saved models name their layers by module, so the name must not depend on the file's directory.
    saved_name = f"harness_file_{path.stem.replace('.', '_')}"
    # pickle finds a class by its module's name, so each load needs a unique one, even of the same file.
    module = types.ModuleType(f"{saved_name}__{len(SAVED_MODULE_NAMES)}")
    module.__file__ = str(path)
    SAVED_MODULE_NAMES[module.__name__] = saved_name
    sys.modules[module.__name__] = sys.modules[saved_name] = module
    sys.path[:] = [str(directory), *(entry for entry in sys.path if entry != str(directory))]
    _METHOD_DIRECTORIES.add(directory)
    try:
        files = find_local_files(path, directory, "")
        # The directory's `__init__.py`, and a sibling module with the directory's name, are hashed but not imported.
        helper_files = {file for file in files - {path, directory / "__init__.py"} if file.is_relative_to(directory)}
        top_level_names = {file.relative_to(directory).parts[0] for file in helper_files}
        modules = {top_level_name.removesuffix(".py"): directory / top_level_name for top_level_name in top_level_names}
        _unload_modules(modules, is_stale=any(map(_is_modified_since_import, files - {path})))
        source = path.read_bytes()
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} cannot be imported: {type(error).__name__}: {error}") from error
    _write_worker_module(module.__name__, path, source)
    return MethodSource(_find_class(module, path, name), reloaded_files=frozenset(files), modules=modules)


def _write_worker_module(module_name: str, path: Path, source: bytes) -> None:
    """Make a method file importable by `forkserver` and `spawn` workers, which inherit `sys.path` but no modules.

    The module embeds `source`, so editing the file during a run does not change the workers' code.
    """
    directory = _create_worker_directory()
    text = _WORKER_MODULE.format(path=str(path), directory=str(path.parent), source=source)
    Path(directory, f"{module_name}.py").write_text(text, "utf-8")
    if directory not in sys.path:
        sys.path.append(directory)


@cache
def _create_worker_directory() -> str:
    directory = tempfile.mkdtemp(prefix="harness-methods-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _unload_modules(modules: Mapping[str, Path], is_stale: bool) -> None:
    """Unload earlier imports of `modules` that came from another method's directory, or all of them if `is_stale`."""
    importlib.invalidate_caches()
    for name, module in list(sys.modules.items()):
        if (expected_path := modules.get(name.partition(".")[0])) and (file := getattr(module, "__file__", None)):
            is_method_helper = any(Path(file).is_relative_to(directory) for directory in _METHOD_DIRECTORIES)
            if is_method_helper and (is_stale or not Path(file).is_relative_to(expected_path)):
                del sys.modules[name]


def _find_class(module: types.ModuleType, path: Path, name: str) -> Any:
    # `inspect.getmembers` would resolve the file's lazy imports.
    classes = [(key, value) for key, value in vars(module).items() if inspect.isclass(value)]
    local_classes = {key: cls for key, cls in classes if cls.__module__ == module.__name__}
    methods = [key for key, cls in local_classes.items() if issubclass(cls, Method)]
    if not name and len(methods) == 1:
        return local_classes[methods[0]]
    if not hasattr(module, name):
        raise build_unknown_name_error(f"class in {path.name}", name, methods)
    return getattr(module, name)
