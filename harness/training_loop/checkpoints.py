"""A run's checkpoints: one file per stage, including the RNG state, so that resuming does not change the result."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from harness.api.method import Method
from harness.training_loop import serialization, state_snapshot
from harness.training_loop.random_state import get_random_state, set_random_state
from harness.training_loop.run_metadata import get_run_metadata
from harness.utils.files import hash_json
from harness.utils.logging import logger


def mark_start_time(directory: Path) -> float | None:
    """Record the run's start time, or return the original one if it resumes from checkpoints in `directory`."""
    marker = directory / "started"
    if marker.exists() and any(directory.glob("*.safetensors")):
        return marker.stat().st_mtime
    directory.mkdir(parents=True, exist_ok=True)
    marker.touch()
    return None


class Checkpoints:
    """A resumed run calls `fit` again, and each stage skips to the step of its checkpoint."""

    def __init__(self, directory: Path, method: Method, device: torch.device, interval_seconds: float) -> None:
        self.directory = directory
        self.method = method
        self.device = device
        self.interval_seconds = interval_seconds
        self._stage_start = state_snapshot.Baseline()
        self._next_save_time = time.monotonic() + interval_seconds

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, stage: str, keep: Sequence[object], progress: dict[str, Any]) -> None:
        metadata, start_time = get_run_metadata(), time.monotonic()
        if metadata.resume_error:
            return
        try:
            content = {
                "device": self.device.type,
                "progress": progress,
                "state": state_snapshot.create_snapshot(self._collect_state(keep), self._stage_start),
                "random": get_random_state(self.device),
                "warnings": metadata.warnings,
                "notes": metadata.notes,
            }
            serialization.write_state(self._get_path(stage), content, self.device)
        except serialization.UnserializableStateError as error:
            # Strip the snapshot's wrappers from the attribute path in the message.
            self.disable(re.sub(r"^self\.state|\[\d+\]", "", str(error)).lstrip("."))
        # Save a large model less often, so that saving takes at most 2% of the time.
        now = time.monotonic()
        self._next_save_time = now + (self.interval_seconds and max(self.interval_seconds, 50 * (now - start_time)))

    def resume(self, stage: str, keep: Sequence[object]) -> dict[str, Any] | None:
        """Begin a stage. If it has a checkpoint, restore that state and return its progress."""
        self._stage_start = state_snapshot.capture_baseline(state := self._collect_state(keep))
        if (content := self._read_checkpoint(stage)) is None:
            return None
        self.method.load_state_dict(state_snapshot.restore_snapshot(state, content["state"])["self"])
        set_random_state(content["random"], self.device)
        metadata = get_run_metadata()
        metadata.notes.update(content["notes"])
        for message in content["warnings"]:
            metadata.add_warning(message)
        return content["progress"]

    def disable(self, reason: str) -> None:
        """Stop writing checkpoints: resuming from incomplete state would change the result."""
        if not (metadata := get_run_metadata()).resume_error:
            logger.warning(f"{metadata.title}: this run cannot be resumed: {reason}.")
            metadata.resume_error = reason

    def _collect_state(self, keep: Sequence[object]) -> dict[str, Any]:
        return {"self": dict(self.method.state_dict()), "keep": list(keep)}

    def _get_path(self, stage: str) -> Path:
        return self.directory / f"{hash_json(stage)}.safetensors"

    def _read_checkpoint(self, stage: str) -> dict[str, Any] | None:
        if not self._get_path(stage).exists():
            return None
        try:
            content = serialization.read_state(self._get_path(stage), self.device)
        except serialization.CorruptStateError:
            logger.warning(f"The checkpoint of stage {stage!r} is damaged; that stage starts again.")
            return None
        if content["device"] != self.device.type:
            logger.warning(f"The checkpoint of stage {stage!r} is from another kind of device; it starts again.")
            return None
        return content
