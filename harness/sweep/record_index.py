"""Which planned runs have a record already."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from harness.results.record import FILE_NAME, MAX_RECORD_BYTES, Identity, Record
from harness.results.record_checks import read_verified_record
from harness.results.summary_cache import read_cached_fields
from harness.runner.dataset_management import DatasetVariant
from harness.runner.splits import LoadedBenchmark
from harness.sweep.plan import Experiment, PlannedRun, compute_workload_key
from harness.utils.errors import HarnessError, InputError
from harness.utils.files import hash_json
from harness.utils.logging import logger


class _Header(BaseModel):
    """The fields that select a record. Validating these alone is much cheaper than reading the record."""

    protocol: str
    benchmark: str
    method: str
    settings: dict[str, Any]
    seed: int


class RecordIndex:
    """The records in a results directory. Only those of a planned run's workload are read whole and verified."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._indexed_names: set[str] = set()
        self._names_by_workload: dict[str, dict[int, list[str]]] = {}
        self._records: dict[str, tuple[str, Record] | None] = {}
        self._benchmarks: dict[str, LoadedBenchmark] = {}
        self._split_hashes: dict[tuple[str, int], tuple[str, str] | None] = {}
        for name, fields in read_cached_fields(directory, _Header.model_fields):
            self._add_file(name, fields)
        self.refresh()

    def refresh(self) -> None:
        names = set(os.listdir(self.directory)) if self.directory.is_dir() else set()
        for name in sorted(filter(FILE_NAME.fullmatch, names - self._indexed_names)):
            self._indexed_names.add(name)
            # An invalid file is reported when the results page is written.
            with suppress(ValidationError, FileNotFoundError), open(os.path.join(self.directory, name), "rb") as file:
                if os.fstat(file.fileno()).st_size <= MAX_RECORD_BYTES:
                    self._add_file(name, vars(_Header.model_validate_json(file.read())))

    def _add_file(self, name: str, header: dict[str, Any]) -> None:
        self._indexed_names.add(name)
        names_by_seed = self._names_by_workload.setdefault(compute_workload_key(header), {})
        names_by_seed.setdefault(header["seed"], []).append(name)

    def list_workload_records(self, experiment: Experiment) -> list[Record]:
        """The records of any seed and code revision with the experiment's benchmark, method and settings."""
        names_by_seed = self._names_by_workload.get(experiment.workload_key, {})
        return [entry[1] for names in names_by_seed.values() for name in names if (entry := self._read_record(name))]

    def _read_record(self, name: str) -> tuple[str, Record] | None:
        """The record's experiment key, and the record."""
        if name not in self._records:
            try:
                record = read_verified_record(self.directory / name)
                self._records[name] = _compute_experiment_key(record), record
            except InputError as error:
                logger.warning(str(error))
                self._records[name] = None
        return self._records[name]

    def find_record(self, run: PlannedRun) -> Record | None:
        """The run's first attempt on the current split."""
        experiment = run.experiment
        names = self._names_by_workload.get(experiment.workload_key, {}).get(run.seed, [])
        current = [
            record
            for key, record in filter(None, map(self._read_record, names))
            if key == experiment.key and self._has_current_split(record, experiment.loaded_benchmark)
        ]
        return min(current, key=lambda record: record.attempt, default=None)

    def _has_current_split(self, record: Record, loaded_benchmark: LoadedBenchmark) -> bool:
        if pinned_fingerprint := loaded_benchmark.benchmark.get_pinned_fingerprint(record.seed):
            return record.split.fingerprint == pinned_fingerprint
        key = hash_json(loaded_benchmark.identity)
        if (key, record.seed) not in self._split_hashes:
            # Equal benchmarks share one instance, so that their data is read once.
            loaded_benchmark = self._benchmarks.setdefault(key, loaded_benchmark)
            if find_missing_dataset(loaded_benchmark):
                return False  # Planning never downloads. The worker process does, and reuses a matching record.
            self._split_hashes[key, record.seed] = _compute_split_hashes(loaded_benchmark, record.seed)
        return self._split_hashes[key, record.seed] == (record.split.fingerprint, record.definition.names_hash)


def find_missing_dataset(loaded_benchmark: LoadedBenchmark) -> str | None:
    """The name of a data set that the benchmark needs and that is not on this machine."""
    if loaded_benchmark.name.startswith("data:"):
        return None
    names = filter(None, [loaded_benchmark.benchmark.data, loaded_benchmark.benchmark.pool_data])
    return next(
        (name for name in names if not DatasetVariant.parse(name + loaded_benchmark.variant.suffix).is_available()),
        None,
    )


def _compute_split_hashes(loaded_benchmark: LoadedBenchmark, seed: int) -> tuple[str, str] | None:
    try:
        return loaded_benchmark.create_split(seed).summary.fingerprint, loaded_benchmark.definition.names_hash
    except HarnessError:
        return None  # The run counts as missing, and its worker process reports the error.


def _compute_experiment_key(record: Record) -> str:
    fields = record.model_dump(mode="json", include=set(Identity.model_fields) - {"split", "seed"})
    del fields["definition"]["names_hash"]
    return hash_json(fields)
