"""A suite's runs in a results directory: what `harness sweep` does."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.results import rendering
from harness.results.bundled_records import read_bundled_records
from harness.results.record import Record
from harness.results.record_list import RecordList
from harness.results.summary_cache import update_summary_cache
from harness.runner.arguments import check_mapping, list_integers, list_values
from harness.runner.evaluate import DEFAULT_RESULTS_DIRECTORY
from harness.sweep.estimates import estimate_durations
from harness.sweep.executor import Executor, get_settings_device
from harness.sweep.plan import PlannedRun, PlanOptions, plan_runs
from harness.sweep.preview import Preview
from harness.sweep.record_index import RecordIndex
from harness.sweep.sbatch import SlurmRequest, parse_target
from harness.sweep.status import SweepStatus
from harness.sweep.suite import find_suite
from harness.utils.errors import HarnessError
from harness.utils.files import expand_user
from harness.utils.logging import logger

PAGE_INTERVAL_SECONDS = 60

type Names = str | Iterable[str] | None


def run_sweep(
    suite: str | Path,
    *,
    protocol: Names = None,
    benchmark: Names = None,
    method: Names = None,
    seed: int | Iterable[int] | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    shots: int | Iterable[int] | None = None,
    validate: bool = False,
    log: Names = None,
    device: Names = None,
    results: str | Path = DEFAULT_RESULTS_DIRECTORY,
    timeout: float | None = None,
    slurm: bool = False,
    partition: str | None = None,
    minutes: int | None = None,
    parallel: int | None = None,
    sbatch: Names = None,
) -> list[Record]:
    """Run what is missing of a suite, and return all its records. The arguments are the options of `harness sweep`.

    If some runs fail, the others still finish, and `RunsFailed` is raised at the end.
    """
    target = parse_target(list_names(device), slurm, partition, minutes, parallel, list_names(sbatch))
    options = PlanOptions(
        list_names(protocol),
        list_names(benchmark),
        list_names(method),
        preset,
        () if seed is None else list_integers("seed", seed),
        check_mapping("settings", settings),
        () if shots is None else list_integers("shots", shots),
        validate,
        list_names(log),
    )
    runs = plan_runs(find_suite(str(suite)), options, get_settings_device(target))
    sweep = Sweep(runs, expand_user(results), target, timeout)
    sweep.run_missing()
    sweep.status.raise_if_failed()
    return RecordList(sweep.status.records)


def list_names(names: Names) -> list[str]:
    return [] if names is None else list(map(str, list_values(names)))


class Sweep:
    """The constructor validates its arguments, and writes nothing."""

    def __init__(
        self,
        runs: Sequence[PlannedRun],
        results: Path,
        target: Sequence[str] | SlurmRequest,
        timeout_seconds: float | None = None,
    ) -> None:
        self.results, self.executor = results, Executor(results, target, timeout_seconds)
        self.status = SweepStatus(runs, RecordIndex(results))

    def build_preview(self, probe_seconds: int) -> Preview:
        executor, runs = self.executor, self.status.missing_runs
        queued = executor.cluster.find_queued_jobs(runs) if executor.cluster else {}
        device = executor.devices[0] if executor.devices else None
        estimates = estimate_durations(
            runs, self.status.record_index, read_bundled_records(), executor.uses_gpu, device, probe_seconds
        )
        return Preview(self.status, set(queued), estimates, executor.worker_count)

    def run_missing(self) -> None:
        """Run what is missing, and return when each run has finished or failed."""
        logger.info(self.status.describe_counts())
        stop_event = threading.Event()
        page_thread = threading.Thread(target=self._update_page_until, args=[stop_event], daemon=True)
        page_thread.start()
        try:
            self.executor.run_missing(self.status)
        finally:
            stop_event.set()
            page_thread.join()
            if self.status.records:
                rendering.write_results_page(self.results)

    def submit(self) -> list[dict[str, Any]]:
        """Queue what is missing on the cluster, and describe each unfinished run's job."""
        assert self.executor.cluster
        logger.info(self.status.describe_counts())
        jobs = self.executor.cluster.submit(self.status)
        return [run.describe() | {"job": job.id, "log": str(job.log_path)} for run, job in jobs.items()]

    def _update_page_until(self, stop_event: threading.Event) -> None:
        """Parse uncached records while the workers run, and keep the page current. The final write reports errors."""
        written_count = 0
        with suppress(HarnessError, OSError):
            if self.results.is_dir():
                update_summary_cache(self.results)
            while not stop_event.wait(PAGE_INTERVAL_SECONDS):
                if written_count < self.status.new_record_count:
                    written_count = self.status.new_record_count
                    rendering.write_results_page(self.results)
