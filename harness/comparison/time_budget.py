"""A comparison's time limit, and the cancellation of work that would exceed it."""

import re
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from numbers import Real

lazy from torch.nn.modules.module import register_module_forward_pre_hook

from harness.utils.errors import InputError
lazy from harness.training_loop.step import Step

SECONDS_PER_UNIT = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
MAX_BUDGET_SECONDS = 30 * 24 * 3600
REPORT_TIME_FRACTION, MAX_REPORT_SECONDS = 0.05, 15
STEP_WINDOW_SIZE = 15
# A stage is cancelled early only if it would time out even at this fraction of its measured step time.
OPTIMISTIC_STEP_FRACTION = 0.8


class TimeLimitExceeded(BaseException):
    """Like `KeyboardInterrupt`, it is not caught by a method's `except Exception`."""

    def __init__(self, estimated_seconds: float | None = None) -> None:
        self.estimated_seconds = estimated_seconds
        """The projected duration of the cancelled work, if its step time was measured."""


def parse_duration(duration: str | float) -> float:
    """Seconds, from a number or from a string such as `90s`, `10m` or `1h30m`."""
    seconds = float(duration) if isinstance(duration, str) and duration.isdecimal() else duration
    if isinstance(seconds, str):
        pattern = rf"(\d+(?:\.\d+)?) ?({'|'.join(sorted(SECONDS_PER_UNIT, reverse=True))}) ?"
        if not re.fullmatch(f"(?:{pattern})+", seconds.lower()):
            raise InputError(f"--time takes a number and a unit, such as 90s, 10m or 1h, not {duration!r}.")
        seconds = sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in re.findall(pattern, seconds.lower()))
    if not (isinstance(seconds, Real) and 0 < seconds <= MAX_BUDGET_SECONDS):
        raise InputError(f"--time must be above zero and at most 30 days, not {duration!r}.")
    return float(seconds)


class TimeBudget:
    """Starts counting when it is constructed."""

    def __init__(self, duration: str | float, clock: Callable[[], float] = time.monotonic) -> None:
        self.total_seconds, self.clock = parse_duration(duration), clock
        self._start_time = clock()

    @property
    def elapsed_seconds(self) -> float:
        return self.clock() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """Excludes the time reserved for writing the report."""
        reserved_seconds = min(REPORT_TIME_FRACTION * self.total_seconds, MAX_REPORT_SECONDS)
        return self.total_seconds - self.elapsed_seconds - reserved_seconds

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        pause_time = self.clock()
        try:
            yield
        finally:
            self._start_time += self.clock() - pause_time

    @contextmanager
    def enforce_timeout(self, seconds: float) -> Iterator[StepMonitor]:
        """After `seconds`, raise `TimeLimitExceeded` in the block at the next call of any torch module.

        The hook is registered only at the timeout, so it adds no overhead and does not affect `torch.compile`.
        """

        def raise_timeout(*_: object) -> None:
            raise TimeLimitExceeded

        if seconds <= 0:
            raise TimeLimitExceeded
        with ExitStack() as hooks:
            timer = threading.Timer(
                seconds, lambda: hooks.enter_context(register_module_forward_pre_hook(raise_timeout))
            )
            timer.start()
            try:
                yield StepMonitor(self.clock, seconds)
            finally:
                timer.cancel()
                timer.join()


class StepMonitor:
    """A `before_step` callback that cancels a run as soon as its median step time predicts a timeout."""

    def __init__(self, clock: Callable[[], float], timeout_seconds: float) -> None:
        self.clock, self.timeout_seconds, self.start_time = clock, timeout_seconds, clock()
        self._step_times_by_stage: dict[str, deque[float]] = {}

    def __call__(self, stage: str, step: Step) -> None:
        step_times = self._step_times_by_stage.setdefault(stage, deque(maxlen=STEP_WINDOW_SIZE + 1))
        step_times.append(now := self.clock())
        elapsed_seconds, projected_seconds = now - self.start_time, 0.0
        if len(step_times) > STEP_WINDOW_SIZE:
            step_seconds = statistics.median(end - start for start, end in pairwise(step_times))
            projected_seconds = step_seconds * (step.total - step.index)
        if elapsed_seconds + OPTIMISTIC_STEP_FRACTION * projected_seconds > self.timeout_seconds:
            raise TimeLimitExceeded(elapsed_seconds + projected_seconds if projected_seconds else None)
