"""The contract between the harness and an experiment tracker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar


@dataclass(frozen=True, kw_only=True)
class TrackedRun:
    """What a tracker is told about a run. It holds no images or labels."""

    name: str
    """Readable, unique within a results directory, and unchanged when the run resumes."""
    directory: Path
    """An existing directory for this tracker's files of this run."""
    protocol: str
    benchmark: str
    method: str
    seed: int
    settings: Mapping[str, Any]


class Tracker(ABC):
    """Subclass this, set `name`, and write `log`. Each run gets a new instance, and so does each resumption."""

    name: ClassVar[str]

    def __init__(self, run: TrackedRun) -> None:
        self.run = run

    @classmethod  # noqa: B027
    def check_available(cls) -> None:
        """Called before any run. Raise `harness.InputError` if a package or a setting is missing."""

    @abstractmethod
    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """Receive values of `step.log`. For each stage and name, `step` increases strictly, also across resumptions."""

    def log_metrics(self, metrics: Mapping[str, float]) -> None:  # noqa: B027
        """Receive the metrics of the run's record."""

    def flush(self) -> None:  # noqa: B027
        """Called after each batch of `log` calls. A resumed run does not repeat the values that were flushed."""

    def close(self) -> None:  # noqa: B027
        """Called last, also when the run fails or is interrupted."""
