"""Every value of `step.log`, buffered on the device and passed to the run's trackers in batches."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import torch

FLUSH_INTERVAL_SECONDS = 5


class LoggedValue(NamedTuple):
    stage: str
    step: int
    name: str
    value: float


def read_scalars(values: Sequence[torch.Tensor | float]) -> list[float]:
    """Copy scalars to the host, with one synchronization for each device."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    numbers_by_device = {
        device: iter(torch.stack([tensor.reshape(()) for tensor in tensors if tensor.device == device]).tolist())
        for device in {tensor.device for tensor in tensors}
    }
    return [
        next(numbers_by_device[value.device]) if isinstance(value, torch.Tensor) else float(value) for value in values
    ]


class ValueStream:
    def __init__(self, receive_batch: Callable[[list[LoggedValue]], None]) -> None:
        self._receive_batch = receive_batch
        self._keys: list[tuple[str, int, str]] = []
        self._values: list[torch.Tensor | float] = []
        self._next_flush_time = time.monotonic() + FLUSH_INTERVAL_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_flush_time

    def add(self, stage: str, step: int, name: str, value: torch.Tensor | float) -> None:
        self._keys.append((stage, step, name))
        self._values.append(value)

    def flush(self) -> None:
        if self._keys:
            batch = [
                LoggedValue(*key, value) for key, value in zip(self._keys, read_scalars(self._values), strict=True)
            ]
            self._keys, self._values = [], []
            self._receive_batch(batch)
        self._next_flush_time = time.monotonic() + FLUSH_INTERVAL_SECONDS

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _active_stream.set(self)
        try:
            yield
        finally:
            _active_stream.reset(token)
            with suppress(RuntimeError):  # After a CUDA fault, reading must not mask the run's error.
                self.flush()


_active_stream: ContextVar[ValueStream | None] = ContextVar("value_stream", default=None)


def get_value_stream() -> ValueStream | None:
    """`None` unless the run has a tracker."""
    return _active_stream.get()
