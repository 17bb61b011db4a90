"""The mutable state of a method's code: module globals, class attributes and default arguments."""

import copy
import inspect
import random
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from harness.api.method import Method
from harness.runner.method_loading import find_source_files

_EMPTY_CELL = CellType()
_INSTALL_PREFIXES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_SCALAR_TYPES = {type(None), bool, int, float, str, bytes}
_CONTAINER_TYPES = (list, set, deque, bytearray, dict)
_ATTRIBUTE_HOLDER_TYPES = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, SimpleNamespace, Namespace)


class SourceSnapshot:
    """Everything that the class's code can reach by name in its source files. `restore` resets it in place."""

    def __init__(self, cls: type[Method]) -> None:
        files = find_source_files(cls)
        self._files = None if files is None else set(map(str, files))
        # A notebook's classes have a module but no file.
        self._module_names = {base.__module__ for base in cls.__mro__ if not _is_framework_module(base.__module__)}
        self._modules = sys.modules.copy()
        self._module_names |= self._select_method_modules(self._modules)
        self._restorers: list[Callable[[], object]] = []
        self._visited: dict[int, object] = {id(sys.modules): sys.modules}
        self._mutable_ids: set[int] = set()
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._used_names: set[str] = set()
        for name in self._module_names & sys.modules.keys():
            self._save_namespace(vars(sys.modules[name]))
        # Only the globals that the code names, since those of a script may include a whole data set.
        pending: list[Any] = [cls]
        while pending:
            for value in self._traverse(pending, self._visited):
                self._save(value)
            values = (
                namespace[name]
                for namespace in self._namespaces.values()
                for name in self._used_names & namespace.keys()
            )
            pending = [value for value in values if id(value) not in self._visited and type(value) not in _SCALAR_TYPES]

    def restore(self) -> None:
        for restore_value in self._restorers:
            restore_value()
        # A module that the run imported has no earlier state, so the next run imports it again.
        imported = {
            name: module for name, module in sys.modules.copy().items() if module is not self._modules.get(name)
        }
        for name in self._select_method_modules(imported) - self._module_names:
            module = sys.modules.pop(name)
            parent_name, _, child_name = name.rpartition(".")
            if (parent := sys.modules.get(parent_name)) and vars(parent).get(child_name) is module:
                delattr(parent, child_name)

    def detach(self, method: Method) -> None:
        """Give `method` a private copy of any attribute value that `restore` would reset, such as a global network."""
        values = list(self._traverse(list(vars(method).values()), {id(method): method}, follow_code=False))
        if any(id(value) in self._mutable_ids for value in values):
            shared = {id(value): value for value in [method, *values] if value is method or not self._is_data(value)}
            vars(method).update(copy.deepcopy(vars(method), shared))

    def _select_method_modules(self, modules: dict[str, ModuleType]) -> set[str]:
        # Not `getattr`, which runs the code of modules that load their attributes on demand.
        return {
            name
            for name, module in modules.items()
            if issubclass(type(module), ModuleType)
            and isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str)
            and self._is_method_file(file)
            and not _is_framework_module(name)
        }

    def _is_method_file(self, file: str) -> bool:
        """The imports of a class without a file are unknown, so any source file that is not installed counts."""
        if self._files is None:
            return file.endswith(".py") and "-packages" not in file and not file.startswith(_INSTALL_PREFIXES)
        return file in self._files and file.endswith(".py")

    def _traverse(self, pending: list[Any], visited: dict[int, object], follow_code: bool = True) -> Iterator[Any]:
        while pending:
            value = pending.pop()
            if type(value) not in _SCALAR_TYPES and id(value) not in visited:
                visited[id(value)] = value
                yield value
                pending += self._list_members(value)
                if follow_code:
                    pending += self._list_code_members(value)

    def _list_members(self, value: Any) -> Iterable[Any]:
        if isinstance(value, dict):
            return value.values()
        if isinstance(value, list | tuple | set | deque):
            return value
        return [vars(value)] if self._holds_attributes(value) else []

    def _list_code_members(self, value: Any) -> Iterable[Any]:
        if isinstance(value, type):
            return [*value.__bases__, *vars(value).values()] if self._is_method_class(value) else []
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") in self._module_names:
            # A decorator's wrapper reaches the decorated function through its closure.
            closure_values = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
            functions = [item for item in closure_values if isinstance(item, FunctionType | type)]
            return [value.__defaults__, value.__kwdefaults__, vars(value), *functions]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, cached_property):
            return [value.func]
        return [type(value), inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None]

    def _save(self, value: Any) -> None:
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") in self._module_names:
            self._used_names.update(_list_names(value.__code__))
            self._save_namespace(value.__globals__)
        elif isinstance(value, type):
            if self._is_method_class(value):
                self._restorers.append(partial(_restore_class, value, dict(vars(value))))
        elif hasattr(type(value), "cache_clear"):
            if value.__module__ in self._module_names:
                value.cache_clear()
                self._restorers.append(value.cache_clear)
        elif restore_value := _build_restorer(value):
            self._restorers.append(restore_value)
            self._mutable_ids.add(id(value))

    def _save_namespace(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = namespace
            self._restorers.append(partial(_restore_namespace, namespace, dict(namespace)))

    def _is_method_class(self, cls: type) -> bool:
        return cls.__module__ in self._module_names and not issubclass(cls, BaseModel | Enum)

    def _holds_attributes(self, value: object) -> bool:
        is_tracked = isinstance(value, _ATTRIBUTE_HOLDER_TYPES) or self._is_method_class(type(value))
        return is_tracked and hasattr(value, "__dict__")

    def _is_data(self, value: object) -> bool:
        if isinstance(value, torch.Tensor):
            return value.is_leaf  # `deepcopy` rejects non-leaf tensors.
        return isinstance(value, (*_CONTAINER_TYPES, tuple, np.ndarray)) or self._holds_attributes(value)


def _is_framework_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package in ("harness", "torch") or package in sys.stdlib_module_names


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)
        elif isinstance(constant, str):  # As in `getattr(module, "name")`.
            yield constant


def _build_restorer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, dict):
        return partial(_restore_container, value, list(value.items()))
    if isinstance(value, _CONTAINER_TYPES):
        return partial(_restore_container, value, list(value))
    if isinstance(value, torch.Tensor) and value.is_leaf and not (value.is_inference() or is_lazy(value)):
        gradient = None if value.grad is None else value.grad.clone()
        return partial(_restore_tensor, value, value.data, value.detach().clone(), value.requires_grad, gradient)
    if isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
        return partial(np.copyto, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _restore_container(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items:  # `Counter.update` would count the pairs.
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _restore_tensor(
    tensor: torch.Tensor,
    storage: torch.Tensor,
    values: torch.Tensor,
    requires_grad: bool,
    gradient: torch.Tensor | None,
) -> None:
    tensor.data = storage  # `Module.to` replaces it.
    if storage.layout == torch.strided and not (storage.is_meta or torch.equal(storage, values)):
        storage.copy_(values)
    tensor.requires_grad, tensor.grad = requires_grad, gradient


def _restore_namespace(namespace: dict[str, Any], saved: dict[str, Any]) -> None:
    # Not `clear`: a script's other threads may still read its globals.
    for name in namespace.keys() - saved.keys():
        del namespace[name]
    namespace.update(saved)


def _restore_class(cls: type, saved: dict[str, Any]) -> None:
    for name in vars(cls).keys() - saved.keys():
        delattr(cls, name)
    for name, value in saved.items():
        if name not in vars(cls) or vars(cls)[name] is not value:
            setattr(cls, name, value)
