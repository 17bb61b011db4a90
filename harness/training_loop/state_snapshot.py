"""Snapshots of the state that a loop has changed, and their restoration.

An object that was mutated in place is restored in place, so that optimizers and local variables still refer to it.
If the loop rebound an attribute or item, it is rebound again, and the original object is not modified.
"""

from collections import deque
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from harness.api.images import Images
from harness.api.method import Task
from harness.training_loop.estimators import is_estimator
from harness.training_loop.resumable_loader import LoaderIterator


class Baseline(NamedTuple):
    """The objects in a state at the start of a stage."""

    value: Any = None
    items: dict[Any, Baseline] = {}


def capture_baseline(value: Any) -> Baseline:
    return Baseline(value, {key: capture_baseline(item) for key, item in _get_items(value).items()})


def create_snapshot(value: Any, baseline: Baseline) -> tuple[Any, ...]:
    is_same_object = value is baseline.value
    if type(value) in (dict, list, tuple) or _is_named_tuple(value):
        items = {
            key: create_snapshot(item, baseline.items.get(key, Baseline())) for key, item in _get_items(value).items()
        }
        return "tuple" if isinstance(value, tuple) else type(value).__name__, is_same_object, items
    if is_same_object and hasattr(value, "load_state_dict"):
        return "state", value.state_dict()
    if is_same_object and isinstance(value, torch.Generator):
        return "generator", value.get_state()
    if is_same_object and isinstance(value, np.random.Generator):
        return "bit_generator", value.bit_generator.state
    if is_same_object and (is_estimator(value) or isinstance(value, deque | np.random.RandomState)):
        return "contents", value
    if (is_same_object and isinstance(value, Task | Images | FunctionType | DataLoader)) or _share_loader(
        value, baseline.value
    ):
        return ("unchanged",)
    return "contents" if is_same_object and isinstance(
        value, torch.Tensor | np.ndarray | dict | set
    ) else "value", value


def restore_snapshot(target: Any, saved: tuple[Any, ...]) -> Any:
    """Return `target` after updating it in place, or the value that replaces it."""
    match saved:
        case "value", value:
            return value
        case "state", state:
            target.load_state_dict(state)
        case "generator", state:
            target.set_state(state.cpu())
        case "bit_generator", state:
            target.bit_generator.state = state
        case "contents", value:
            _copy_in_place(target, value)
        case kind, is_same_object, items:
            current_items = _get_items(target)
            restored_items = {key: restore_snapshot(current_items.get(key), item) for key, item in items.items()}
            value = (
                restored_items
                if kind == "dict"
                else list(restored_items.values())
                if kind == "list"
                else tuple(restored_items.values())
            )
            if kind == "tuple" and _is_named_tuple(target) and len(target) == len(value):
                return target._make(value)
            if not is_same_object or kind == "tuple":
                return value
            _copy_in_place(target, value)
    return target


def can_be_restored(value: Any) -> bool:
    """Whether `value` can be restored in place, so that the caller's variable sees the change."""
    mutable_types = torch.Tensor | np.ndarray | dict | list | set | deque | LoaderIterator
    generator_types = torch.Generator | np.random.Generator | np.random.RandomState
    if isinstance(value, tuple):
        return all(map(can_be_restored, value))
    is_mutable = isinstance(value, mutable_types | generator_types) or is_estimator(value)
    return value is None or is_mutable or hasattr(value, "load_state_dict")


def _share_loader(first: Any, second: Any) -> bool:
    return isinstance(first, LoaderIterator) and isinstance(second, LoaderIterator) and first.loader is second.loader


def _get_items(value: Any) -> dict[Any, Any]:
    if type(value) in (list, tuple) or _is_named_tuple(value):
        return dict(enumerate(value))
    return value if type(value) is dict else {}


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def _copy_in_place(target: Any, value: Any) -> None:
    if isinstance(target, torch.Tensor):
        if target.shape != value.shape:
            target.data = value
        elif not torch.equal(target, value):  # A constant may be an expanded view, which cannot be written.
            target.detach().copy_(value)
    elif isinstance(target, np.ndarray):
        if not np.array_equal(target, value):
            target[...] = value
    elif isinstance(target, list):
        target[:] = value
    elif isinstance(target, np.random.RandomState):
        target.set_state(value.get_state())
    elif isinstance(target, deque):
        target.clear()
        target.extend(value)
    elif is_estimator(target):
        _copy_in_place(vars(target), vars(value))
    else:
        target.clear()
        target.update(value)
