"""The names by which another process, or a command, refers to the arguments of `harness.tune`."""

import inspect
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from harness.api.method import Method
from harness.runner.benchmark_lookup import is_registered
from harness.runner.isolation import import_method
from harness.runner.method_loading import MethodSource, compute_source_hash
from harness.sweep.plan import BenchmarkRequest
from harness.sweep.tuning.result import format_assignments
from harness.utils.errors import InputError

_IN_PROCESS_HINT = "Otherwise, use one device, without timeout or slurm."


def find_method_reference(method: str | type[Method]) -> str | None:
    """A name or `file.py:Class` that loads the same code as `method`, if there is one."""
    if isinstance(method, str):
        return method
    if is_registered("methods", method.name) and import_method(method.name).cls is method:
        return method.name
    # Loading the main script would run it again.
    if method.__module__ != "__main__" and getattr(sys.modules.get(method.__module__), "__file__", None):
        reference = f"{inspect.getfile(method)}:{method.__qualname__}"
        with suppress(InputError):
            if compute_source_hash(import_method(reference)) == compute_source_hash(MethodSource(method)):
                return reference
    return None


def check_worker_arguments(method_reference: str | None, request: BenchmarkRequest) -> None:
    if method_reference is None:
        raise InputError(
            "A worker process cannot import this method. Define it at the top level of a file other than the main "
            f"script. {_IN_PROCESS_HINT}"
        )
    try:
        is_importable = b"__main__" not in pickle.dumps([type(request.data), request.protocol])
        pickle.dumps(request)
    except pickle.PicklingError, AttributeError, TypeError:
        is_importable = False
    if not is_importable:
        raise InputError(
            "A worker process cannot receive this protocol or data. They must be picklable, with their classes in an "
            f"installed module. {_IN_PROCESS_HINT}"
        )


def build_evaluate_arguments(request: BenchmarkRequest, options: dict[str, Any]) -> list[str] | None:
    """All but the data and the settings. `None` if the protocol, the benchmark or the method has no name."""
    options = {"protocol": request.protocol, "benchmark": request.benchmark} | options
    options["shots"] = request.shots
    if not all(isinstance(value, str | int | os.PathLike | None) for value in options.values()):
        return None
    pairs = [(name, value) for name, value in options.items() if value is not None]
    pairs += [("split", pair) for pair in format_assignments(to_jsonable_python(request.split or {}))]
    return [word for name, value in pairs for word in (f"--{name}", str(value))]
