"""The input and output types of a job. This module does not import torch."""

import os
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from unittest.mock import patch

lazy import torch

lazy from harness.utils import hardware

SIZES = ("tiny", "usual", "tenfold")


class OutputMismatchError(Exception):
    """The harness's output differs from the baseline's, or a command's output is wrong."""


@dataclass(frozen=True)
class JobContext:
    device_name: str
    size: str
    directory: Path
    """Temporary directory for the synthetic data and the cache."""

    @property
    def device(self) -> torch.device:
        return hardware.choose_device(self.device_name)

    @property
    def is_tiny(self) -> bool:
        return self.size == "tiny"

    @property
    def on_gpu(self) -> bool:
        return self.device_name.startswith("cuda")

    def scale_count(self, default_count: int, tiny_count: int) -> int:
        return {"tiny": tiny_count, "usual": default_count, "tenfold": 10 * default_count}[self.size]


@dataclass
class Row:
    work: str
    seconds: float
    flops: float | None = None
    note: str = ""
    default_seconds: float | None = None
    tuned_seconds: float | None = None


class Job(Protocol):
    """A job without a baseline has only `time_harness`."""

    def time_harness(self, context: JobContext) -> list[Row]: ...

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        """Return the baseline's seconds for each row."""

    def check(self, context: JobContext) -> None:
        """Raise `OutputMismatchError` unless the harness's and the baseline's outputs match."""


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_match(condition: object, message: str) -> None:
    if not condition:
        raise OutputMismatchError(message)


def use_empty_cache(context: JobContext, name: str) -> AbstractContextManager[object]:
    """Set HARNESS_CACHE to an empty directory, so that no result of an earlier job is reused."""
    return patch.dict(os.environ, HARNESS_CACHE=tempfile.mkdtemp(prefix=name, dir=context.directory))
