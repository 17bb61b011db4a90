"""The source files that a method's file imports, found without running them."""

import ast
import sys
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from harness import kit

_KIT_DIRECTORY = Path(kit.__file__).parent
_INSTALL_DIRECTORIES = ("site-packages", "dist-packages")


def find_local_files(file: Path, root: Path, package: str) -> set[Path]:
    """`file` and all that it imports from its `package`, or from the directory `root` if it is in no package."""
    files, pending = set(), [file]
    while pending:
        if (path := pending.pop()) not in files:
            files.add(path)
            imports = _read_imports(path)
            pending += filter(None, (_resolve_local(level, parts, path, root, package) for level, parts in imports))
    return files


def find_library_files(local_files: set[Path], root: Path, package: str) -> set[Path]:
    """All that `local_files` import from libraries that can be edited: on `PYTHONPATH`, or installed with `-e`."""
    pending: list[Path] = []
    for path in local_files:
        for level, parts in _read_imports(path):
            if not level and parts[0] != package and not _resolve_local(level, parts, path, root, package):
                pending += _resolve_library(parts)
    files = set()
    while pending:
        if (path := pending.pop()) not in files:
            files.add(path)
            for level, parts in _read_imports(path):
                pending += _list_module_files(_get_ancestor(path, level), parts) if level else _resolve_library(parts)
    return files


def find_kit_files(importers: set[Path]) -> set[Path]:
    """All that `importers` import from `harness.kit`, if it is in a checkout and so can be edited."""
    files: set[Path] = set()
    pending = [] if _is_installed(_KIT_DIRECTORY.parent) else list(importers)
    while pending:
        for _, parts in _read_imports(pending.pop()):
            if parts[:2] == ("harness", "kit"):
                pending += (new_files := _list_kit_module_files(parts[2:]) - files)
                files |= new_files
    return files


@cache
def _list_kit_module_files(parts: tuple[str, ...]) -> frozenset[Path]:
    return frozenset(_list_module_files(_KIT_DIRECTORY, parts))


def _read_imports(path: Path) -> list[tuple[int, tuple[str, ...]]]:
    return _parse_imports(path.read_bytes()) if path.suffix == ".py" else []


@lru_cache(1024)
def _parse_imports(source: bytes) -> list[tuple[int, tuple[str, ...]]]:
    """Each import's level and dotted name. The last part may be an attribute of a module."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return []  # Importing the file reports it.
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = (getattr(node, "module", None) or "").split(".")
            for alias in node.names:
                imports.append((getattr(node, "level", 0), tuple(filter(None, (*module, *alias.name.split("."))))))
    return imports


def _get_ancestor(path: Path, level: int) -> Path:
    return path.parents[min(level, len(path.parents)) - 1]


def _resolve_local(level: int, parts: Sequence[str], importer: Path, root: Path, package: str) -> Path | None:
    # A top-level module's local code is its directory, unless that is site-packages.
    is_local = parts[0] == package if package else parts[0] != "harness" and root.name not in _INSTALL_DIRECTORIES
    if not (level or is_local):
        return None
    start = _get_ancestor(importer, level) if level else root
    return _find_module_file(start.joinpath(*parts)) or _find_module_file(start.joinpath(*parts[:-1]))


def _resolve_library(parts: Sequence[str]) -> Iterator[Path]:
    name = parts[0]
    if name in ("harness", "__main__") or name in sys.stdlib_module_names:
        return
    try:
        spec = find_spec(name)  # It imports nothing for a top-level name.
    except ImportError, ValueError:
        return
    if spec is None:
        return
    if spec.submodule_search_locations is not None:
        for directory in map(Path, spec.submodule_search_locations):
            if not _is_installed(directory):
                yield from _list_module_files(directory, parts[1:])
    elif spec.origin and (file := Path(spec.origin)).is_file() and not _is_installed(file):
        yield file


def _list_module_files(directory: Path, parts: Sequence[str]) -> Iterator[Path]:
    """What importing `parts` from the package in `directory` runs: each `__init__.py` on the way, and the module."""
    if (initializer := directory / "__init__.py").is_file():
        yield initializer
    for length in range(1, len(parts) + 1):
        if file := _find_module_file(directory.joinpath(*parts[:length]), (".py", *EXTENSION_SUFFIXES)):
            yield file


def _find_module_file(stem: Path, suffixes: Sequence[str] = (".py",)) -> Path | None:
    candidates = [*(stem.parent / f"{stem.name}{suffix}" for suffix in suffixes), stem / "__init__.py"]
    return next((file for file in candidates if file.is_file()), None)


def _is_installed(path: Path) -> bool:
    """Whether an installer copied this top-level module or package here, also with `pip install --target`."""
    is_in_environment = any(part in _INSTALL_DIRECTORIES for part in path.parts)
    return is_in_environment or path.name in _list_installed_names(path.parent)


@cache
def _list_installed_names(directory: Path) -> set[str]:
    lines = (line for record in directory.glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines())
    return {line.partition(b",")[0].partition(b"/")[0].decode(errors="replace") for line in lines}
