"""A comparison's output directory: runs, models, reports, and the decisions that a rerun must repeat."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import NonNegativeInt

from harness.api.settings import Config
from harness.comparison.folds import Fold
from harness.runner.splits import LoadedBenchmark
from harness.utils.errors import InputError
from harness.utils.files import acquire_lock, hash_json, write_atomically


class Outcome(Config):
    """What a finished comparison ran. A rerun would otherwise spend the time that it saves on further runs."""

    pool_size: NonNegativeInt
    folds_by_name: dict[str, list[Fold]]
    left_out: dict[str, str]


class Workspace:
    """The directory's name has a hash of the data and the options, so that other data never overwrites its files."""

    def __init__(self, results_directory: Path, loaded_benchmark: LoadedBenchmark, shots: int | None) -> None:
        identity = [
            loaded_benchmark.data_fingerprint,
            loaded_benchmark.identity,
            loaded_benchmark.definition.names_hash,
            shots,
        ]
        self.directory = (
            results_directory / f"{_sanitize_file_name(loaded_benchmark.dataset.title)}-{hash_json(identity)[:8]}"
        )
        self.runs_directory = self.directory / "runs"
        self.partial_directory = self.runs_directory / ".partial"
        try:
            self.partial_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot write to {results_directory}: {error.strerror}. Choose another with --results."
            ) from None

    def get_model_path(self, method: str, key: str) -> Path:
        return self.directory / f"{_sanitize_file_name(method)}-{key[:8]}.safetensors"

    def save_output(self, stem: str, suffix: str, content: bytes) -> Path:
        """Write `report.html`, or else `report-2.html` and so on. No file is replaced, and an equal one is reused."""
        path, numbers = self.directory / f"{stem}{suffix}", count(2)
        with acquire_lock(self.partial_directory / "report.lock", activity="writing the report"):
            while path.exists():
                if path.read_bytes() == content:
                    return path
                path = self.directory / f"{stem}-{next(numbers)}{suffix}"
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        return path

    def get_or_compute_count(self, key: object, compute: Callable[[], int]) -> int:
        with suppress(OSError, ValueError):
            return int(self._get_decision_path(key).read_bytes())
        image_count = compute()
        self._write_decision(key, str(image_count))
        return image_count

    def read_outcome(self, key: object) -> Outcome | None:
        with suppress(OSError, ValueError):
            return Outcome.model_validate_json(self._get_decision_path(key).read_bytes())
        return None

    def write_outcome(self, key: object, outcome: Outcome) -> None:
        self._write_decision(key, outcome.model_dump_json())

    def _write_decision(self, key: object, text: str) -> None:
        with write_atomically(self._get_decision_path(key)) as temporary_path:
            temporary_path.write_text(text, "utf-8")

    def _get_decision_path(self, key: object) -> Path:
        return self.runs_directory / f"choice-{hash_json(key)}.json"


def _sanitize_file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text)[:40].strip("-") or "images"
