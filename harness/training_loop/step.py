"""One step of a training loop, and the curves that it logs to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from harness.training_loop.value_stream import ValueStream, read_scalars
from harness.utils.errors import HarnessError

INITIAL_VALUE_COUNT = 100


class Curves:
    """Means of logged values over equal windows. Sums stay on the device until a window ends."""

    def __init__(self, stage: str, stream: ValueStream | None = None) -> None:
        self.stage, self.stream = stage, stream
        self.points: dict[str, list[float]] = {}
        self.steps: dict[str, list[int]] = {}
        self.sums: dict[str, Any] = {}
        self.counts: dict[str, int] = {}
        # Training often diverges within the first window, whose mean then shows nothing.
        self.initial_values: dict[str, list[torch.Tensor | float]] = {}
        self.latest_values: dict[str, torch.Tensor | float] = {}
        self.last_steps: dict[str, int] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("points", "steps", "sums", "counts", "last_steps")}

    def add(self, name: str, value: torch.Tensor | float, step_index: int) -> None:
        # A copy, since the method may update its tensor in place before the value is read.
        value = value.detach().to(torch.float32, copy=True) if isinstance(value, torch.Tensor) else value
        self.sums[name] = self.sums.get(name, 0.0) + value
        self.counts[name] = self.counts.get(name, 0) + 1
        if len(values := self.initial_values.setdefault(name, [])) < INITIAL_VALUE_COUNT:
            values.append(value)
        self.latest_values[name] = value
        # A name that is logged several times in a step, as in a loop over epochs, is numbered by its calls.
        self.last_steps[name] = max(step_index, self.last_steps.get(name, -1) + 1)
        if self.stream:
            self.stream.add(self.stage, self.last_steps[name], name, value)

    def format_latest_values(self) -> str:
        """For example `loss=0.412 accepted=63%`. It synchronizes the device."""
        values = zip(self.latest_values, read_scalars(list(self.latest_values.values())), strict=True)
        return " ".join(
            f"{name}={value:.0%}" if name == "accepted" and 0 <= value <= 1 else f"{name}={value:.3g}"
            for name, value in values
        )

    def close_window(self, completed_count: int) -> None:
        means = {name: float(total) / self.counts[name] for name, total in self.sums.items()}
        for name, mean in means.items():
            self.points.setdefault(name, []).append(float(f"{mean:.4g}"))
            self.steps.setdefault(name, []).append(completed_count)
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise HarnessError(f"training diverged: {name} is {mean} by step {completed_count}")
        self.sums, self.counts = {}, {}


@dataclass(frozen=True)
class Step:
    index: int
    """Counts from 0."""
    total: int
    _curves: Curves

    @property
    def fraction(self) -> float:
        """`index / total`: 0 at the first step, and just under 1 at the last."""
        return self.index / self.total

    def __index__(self) -> int:
        return self.index

    def log(
        self, values: Mapping[str, torch.Tensor | float] | None = None, /, **named_values: torch.Tensor | float
    ) -> None:
        """Add scalars to the record's curves, the progress display and any tracker, without synchronizing the device.

        Log the fraction of pseudo-labels above their threshold as `accepted`. If it is always 0, the run warns.
        """
        for name, value in {**(values or {}), **named_values}.items():
            self._curves.add(name, value, self.index)
