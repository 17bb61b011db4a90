"""Duration estimates for planned runs, from records or from a short probe."""

import json
import platform
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from harness.results.record import Record
from harness.sweep.plan import WORKLOAD_FIELDS, Experiment, PlannedRun
from harness.sweep.process import WorkerProcess, stop_processes
from harness.sweep.record_index import RecordIndex, find_missing_dataset
from harness.sweep.worker import Job
from harness.utils import hardware
from harness.utils.files import get_cache_directory, hash_json, write_atomically
from harness.utils.logging import format_duration, logger

TOTAL_TIMEOUT_FACTOR = 10
"""No probe starts once probing has taken this multiple of one probe's timeout."""


@dataclass(frozen=True)
class Estimate:
    seconds: float | None
    source: str
    """Where the figure comes from, or why there is none."""


def estimate_durations(
    runs: Sequence[PlannedRun],
    record_index: RecordIndex,
    shipped_records: Sequence[Record],
    uses_gpu: bool,
    device: torch.device | None,
    probe_seconds: int,
) -> dict[str, Estimate]:
    """An estimate per experiment key. In order of preference: records of the same device type, a probe, any record.

    `device` is the one to probe, if this machine has the type that the runs will use.
    """
    prober = _Prober(device, probe_seconds) if device else None
    estimates = {}
    for key, run in {run.experiment.key: run for run in runs}.items():
        records = {"local": record_index.list_workload_records(run.experiment), "shipped": shipped_records}
        matching = {
            origin: [record for record in group if _is_same_workload(record, run.experiment)]
            for origin, group in records.items()
        }
        same_device_type = {
            origin: [record for record in group if _is_gpu_record(record) == uses_gpu]
            for origin, group in matching.items()
        }
        estimate = _estimate_from_records(same_device_type, prober.device_name if prober else None)
        estimate = estimate or (prober.probe(run) if prober else Estimate(None, "this machine has no GPU to probe"))
        if estimate.seconds is None:
            estimate = _estimate_from_records(matching, None, ", another kind of device") or estimate
        estimates[key] = estimate
    return estimates


def _is_same_workload(record: Record, experiment: Experiment) -> bool:
    """Edited code still counts: it rarely changes the time much."""
    return all(getattr(record, name) == experiment.identity[name] for name in WORKLOAD_FIELDS)


def _is_gpu_record(record: Record) -> bool:
    return not record.device.startswith("CPU")


def _estimate_from_records(
    records: Mapping[str, Sequence[Record]], preferred_device: str | None, suffix: str = ""
) -> Estimate | None:
    """The mean over one origin and one device: the preferred device if it has records, and the first origin."""
    candidates = [(origin, record.device) for origin, group in records.items() for record in group]
    if not candidates:
        return None
    origin, device = min(candidates, key=lambda candidate: candidate[1] != preferred_device)
    seconds = [record.seconds for record in records[origin] if record.device == device]
    count = f"{len(seconds)} {origin} record{'s' * (len(seconds) > 1)}"
    return Estimate(statistics.fmean(seconds), f"{count} on {device}{suffix}")


class _Prober:
    """Times a few steps in a subprocess, which is stopped at the timeout. Measurements are cached."""

    def __init__(self, device: torch.device, timeout: int) -> None:
        self.device, self.device_name, self.timeout = device, hardware.get_device_name(device), timeout
        self.elapsed_seconds = 0.0

    def probe(self, run: PlannedRun) -> Estimate:
        loaded_benchmark = run.experiment.loaded_benchmark
        cache_path = (
            get_cache_directory()
            / "probes"
            / f"{hash_json([run.experiment.key, platform.node(), self.device_name])}.json"
        )
        if cache_path.exists():
            cached = json.loads(cache_path.read_text())
            # A probe that timed out is retried only with a longer timeout.
            if cached["estimate"]["seconds"] is not None or cached["limit"] >= self.timeout:
                return Estimate(**cached["estimate"])
        if name := find_missing_dataset(loaded_benchmark):
            return Estimate(None, f"{name} is not on this machine")
        if self.timeout == 0:
            return Estimate(None, "no record, and probes are off")
        if self.elapsed_seconds >= TOTAL_TIMEOUT_FACTOR * self.timeout:
            return Estimate(None, "not probed yet; repeat the command")
        logger.info(f"Probing {run.experiment.title} for at most {format_duration(self.timeout)} (--probe-seconds)")
        start_time = time.monotonic()
        result, is_cacheable = self._run_probe(run)
        self.elapsed_seconds += time.monotonic() - start_time
        if is_cacheable:
            with write_atomically(cache_path) as temporary:
                temporary.write_text(json.dumps({"estimate": asdict(result), "limit": self.timeout}))
        return result

    def _run_probe(self, run: PlannedRun) -> tuple[Estimate, bool]:
        """The estimate, and whether to cache it. A failure is not cached, since its cause may be fixed."""
        with tempfile.TemporaryDirectory() as directory:
            output = Path(directory, "seconds")
            job = Job.from_run(run, str(self.device), output, is_probe=True)
            process = WorkerProcess(job, Path(directory, "log"), {"HF_HUB_OFFLINE": "1"})
            try:
                process.child.wait(self.timeout)
            except subprocess.TimeoutExpired:
                return Estimate(None, f"the probe needs more than --probe-seconds {self.timeout}"), True
            finally:
                stop_processes([process])
            if not output.exists():
                return Estimate(None, f"the probe failed: {process.exit_reason}"), False
            return Estimate(float(output.read_text()), f"probe on {self.device_name}"), True
