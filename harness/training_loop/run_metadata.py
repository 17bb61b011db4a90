"""What a method reports for its record. Outside a run, warnings are shown and everything else is discarded."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

lazy import torch

from harness.utils.logging import logger

Note = bool | int | float | str | list[int] | list[float]

# `dataclass` resolves the lazy imports in field annotations, even quoted ones, but does not evaluate a type alias.
type _Tensor = torch.Tensor


@dataclass
class RunMetadata:
    """One run's output besides its scores. It is held in a context variable, so that no `Task` refers to it."""

    title: str = ""
    """The prefix of the run's messages."""
    check_weights: Callable[[str, str | None], None] | None = None
    """Receives the arguments of `used_weights`, and raises if the method must not load those weights."""
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, Note] = field(default_factory=dict)
    weights: dict[str, str | None] = field(default_factory=dict)
    curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    curve_steps: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    initial_values: dict[str, dict[str, list[_Tensor | float]]] = field(default_factory=dict)
    """The first logged values of each stage, unaveraged, for diagnosing a failed run."""
    pictures: dict[str, _Tensor] = field(default_factory=dict)
    resumed_seconds: float = 0.0
    unchanged_stages: list[str] = field(default_factory=list)
    """The stages whose optimizers changed no weight."""
    resume_error: str = ""
    """Why the run writes no checkpoints, if it cannot."""
    loaders: list[object] | None = field(default_factory=list)
    """Each `ResumableLoader`, for checkpoints. `None` inside a loop, since a resumed run skips that code."""
    logs_warnings: bool = True

    @contextmanager
    def activate(self) -> Iterator[RunMetadata]:
        token = _active_metadata.set(self)
        try:
            yield self
        finally:
            _active_metadata.reset(token)

    def add_warning(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            if self.logs_warnings:
                logger.warning(f"{self.title}: {message}" if self.title else message)


_active_metadata: ContextVar[RunMetadata | None] = ContextVar("run_metadata", default=None)


def get_run_metadata() -> RunMetadata:
    return _active_metadata.get() or RunMetadata()


def warn(message: str) -> None:
    """Show a warning once, and put it in the run's record."""
    get_run_metadata().add_warning(message)


def note(**values: Note) -> None:
    """Add values to the run's record. `labels_used` is shown in tables, and defaults to the number of labels."""
    # Serialize now, so that a value that JSON cannot hold fails before training.
    serialized = json.dumps(values, allow_nan=False, default=lambda number: number.tolist())
    get_run_metadata().notes.update(json.loads(serialized))


def used_weights(name: str, sha256: str | None) -> None:
    """Record the hash of pre-trained weights. `sha256=None` means random weights, which tables mark."""
    metadata = get_run_metadata()
    if metadata.check_weights:
        metadata.check_weights(name, sha256)
    metadata.weights[name] = sha256
    if sha256 is None:
        warn(f"{name} has random weights, so this is not the score of a pre-trained model.")


def save_picture(name: str, pixels: torch.Tensor) -> None:
    """Save uint8 `[3, H, W]` pixels as `<record>.<name>.png` beside the run's record."""
    if not name.isidentifier():
        raise ValueError(f"A picture's name may hold only letters, digits and underscores, got {name!r}")
    get_run_metadata().pictures[name] = pixels.cpu()
