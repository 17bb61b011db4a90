"""Rejecting a method that cannot be saved before it is trained."""

import dis
import sys
import traceback
from dataclasses import replace
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.api.method import Method, Task
from harness.runner.configured_method import ConfiguredMethod
from harness.runner.execution import run_method
from harness.runner.saved_model import check_savable
from harness.training_loop.loop_context import get_loop_context
from harness.training_loop.run_metadata import RunMetadata
from harness.training_loop.serialization import UnserializableStateError
from harness.utils.errors import InputError
from harness.utils.files import DISTRIBUTION_NAME

POOL_LIMIT = 2048
LABELED_LIMIT = 512
_checked_methods: WeakSet[ConfiguredMethod] = WeakSet()


class _DryRunEnd(BaseException):
    """A method's `except Exception` does not catch it."""


def check_savable_before_training(configured_method: ConfiguredMethod, task: Task) -> None:
    """Fit for one step of each stage, and raise `InputError` if the result cannot be saved."""
    # The shipped methods' tests cover saving, so they need no dry run.
    if configured_method in _checked_methods or configured_method.source.package == DISTRIBUTION_NAME:
        return
    try:
        _run_dry(configured_method, _reduce_task(task))
    except UnserializableStateError as error:
        raise InputError(f"--save-models cannot save this method, so it was not trained. {error}.") from None
    except Exception:
        return  # The shortened training may be the cause. If it is not, the run itself reports the error.
    _checked_methods.add(configured_method)


def _reduce_task(task: Task) -> Task:
    """Bounds the cost of a `fit` that no step limit shortens. Every known class keeps some images."""
    is_kept = torch.ones_like(task.labels, dtype=torch.bool)
    if len(task.labels) > LABELED_LIMIT:
        shots = max(1, LABELED_LIMIT // task.num_known)
        for label in range(task.num_known):
            is_kept[(task.labels == label).nonzero()[shots:]] = False
    return replace(
        task, labeled=task.labeled[is_kept], labels=task.labels[is_kept], unlabeled=task.unlabeled[:POOL_LIMIT]
    )


def _list_pending_attributes(method: Method) -> set[str]:
    """The attributes that the running functions of `method` assign or delete after their current instruction."""
    return {
        instruction.argval
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_locals.get("self") is method
        for instruction in dis.get_instructions(frame.f_code)
        if instruction.offset > frame.f_lasti and instruction.opname in ("STORE_ATTR", "DELETE_ATTR")
    }


def _run_dry(configured_method: ConfiguredMethod, task: Task) -> None:
    def end_unlimited_loop(*_: object) -> None:
        """`step_limit` cannot shorten a loop that does not use `harness.steps`."""
        if (context := get_loop_context()).step is None and context.method:
            raise _DryRunEnd(context.method, _list_pending_attributes(context.method))

    metadata = RunMetadata(f"{configured_method.name} dry run", logs_warnings=False)
    try:
        with register_optimizer_step_post_hook(end_unlimited_loop):
            result = run_method(configured_method, task, {"test": task.labeled[:2]}, metadata=metadata, step_limit=1)
        method, pending_names = result.method, set[str]()
    except _DryRunEnd as end:
        method, pending_names = end.args
    check_savable(method, task.device, pending_names)
