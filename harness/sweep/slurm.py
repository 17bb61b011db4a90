"""Runs as a Slurm job array.

The queue is read with `squeue`, since submitit's states come from `sacct`, which needs an accounting database. Each
array has a unique job name, and a manifest of that name lists its runs. The manifest is written before submission, so
the next command recognizes every queued job.
"""

import faulthandler
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

lazy import submitit

from harness.results import rendering
from harness.sweep.plan import PlannedRun
from harness.sweep.process import PYTHON_COMMAND, read_last_error
from harness.sweep.sbatch import CLUSTER_VARIABLES, SlurmRequest
from harness.sweep.status import SweepStatus
from harness.sweep.worker import Job
from harness.utils.errors import HarnessError, InputError
from harness.utils.files import acquire_lock, write_atomically
from harness.utils.logging import logger

ARRAY_SIZE = 1000
"""Slurm's default limit."""
MAX_TIMEOUTS = 20
"""Without a limit, a method that has no checkpoints would restart indefinitely."""
MAX_POLL_SECONDS = 30
CLUSTERS_PREFIX = "clusters-"
# Inherited by a job, these would make submitit use the submitting job's id, or handle a signal other than USR2.
_SUBMITIT_VARIABLES = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SUBMITIT_PREEMPT_SIGNAL")


@dataclass(frozen=True)
class SlurmJob:
    id: str
    directory: Path

    @property
    def log_path(self) -> Path:
        return submitit.core.utils.JobPaths(self.directory, self.id).stdout


class _RequeueableCall:
    """submitit requeues a callable that has `checkpoint` at the time limit. The run then loads its checkpoint."""

    _start_time: float | None = None

    def __call__(self, job: Job) -> None:
        self._start_time = time.monotonic()
        job()
        faulthandler.cancel_dump_traceback_later()
        # The command that submitted the job may have returned.
        rendering.write_results_page(job.output)

    def checkpoint(self, job: Job) -> submitit.helpers.DelayedSubmission:
        if job.timeout_seconds and self._start_time is not None:
            job = replace(job, timeout_seconds=max(1, job.timeout_seconds - (time.monotonic() - self._start_time)))
        return submitit.helpers.DelayedSubmission(_RequeueableCall(), job)


class Cluster:
    def __init__(self, results: Path, request: SlurmRequest, timeout_seconds: float | None) -> None:
        self.results, self.request, self.timeout_seconds = results, request, timeout_seconds
        self.root_directory = results.absolute() / ".partial" / "slurm"
        if not importlib.util.find_spec("submitit"):
            raise InputError("--slurm needs the extra `slurm`. Install it with: pip install 'submitit>=1.5'")
        if missing := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
            raise InputError(f"--slurm needs Slurm's commands, and this machine has no {' or '.join(missing)}.")
        if {"%", "\\"} & set(str(self.root_directory)) or not str(self.root_directory).isprintable():
            raise InputError("Slurm cannot log to a path with %, \\ or a line break. Choose another with --results.")
        for name, option in request.find_conflicting_variables().items():
            if os.environ[name] != request.options.get(option):
                logger.warning(f"Ignoring {name}={os.environ[name]}: it conflicts with the sweep's sbatch options.")

    def find_queued_jobs(self, runs: Iterable[PlannedRun]) -> dict[PlannedRun, SlurmJob]:
        """The pending or running job of each of `runs` that has one, on the cluster that it was submitted to."""
        runs_by_key = {run.key: run for run in runs}
        manifests: dict[Path, dict[str, list[str]]] = defaultdict(dict)
        for path in self.root_directory.rglob("harness-*.json"):
            run_keys = json.loads(path.read_text())
            if not runs_by_key.keys().isdisjoint(run_keys):
                manifests[path.parent][path.stem] = run_keys
        jobs = {}
        for directory, arrays in manifests.items():
            clusters = "" if directory == self.root_directory else directory.name.removeprefix(CLUSTERS_PREFIX)
            for job_id, job_name in _read_queue(clusters):
                if job_name in arrays:
                    # submitit submits a single run as a non-array job, whose id has no index.
                    run_key = arrays[job_name][int(job_id.partition("_")[2] or 0)]
                    if run_key in runs_by_key:
                        jobs[runs_by_key[run_key]] = SlurmJob(job_id, directory)
        return jobs

    def submit(self, status: SweepStatus) -> dict[PlannedRun, SlurmJob]:
        """Submit the runs that are neither finished nor queued. Returns the job of each unfinished run."""
        with acquire_lock(self.root_directory / "submit.lock", activity="submitting jobs"):
            # The queue is read before the records, so a job that ends in between is found in one of them.
            queued_jobs = self.find_queued_jobs(status.missing_runs)
            status.record_index.refresh()
            jobs = {run: queued_jobs[run] for run in status.missing_runs if run in queued_jobs}
            new_runs = [run for run in status.missing_runs if run not in jobs]
            if jobs:
                logger.info(f"Already in the queue, and not submitted again: {len(jobs)}.")
            if new_runs:
                self._check_clusters()
            for start in range(0, len(new_runs), ARRAY_SIZE):
                jobs |= self._submit_array(new_runs[start : start + ARRAY_SIZE])
        return jobs

    def wait(self, status: SweepStatus, jobs: dict[PlannedRun, SlurmJob]) -> None:
        unfinished, poll_seconds = dict(jobs), 1.0
        if unfinished:
            logger.info("Waiting. Ctrl-C leaves the jobs in the queue, and the same command finds them again.")
        while unfinished:
            time.sleep(poll_seconds)
            poll_seconds = min(1.2 * poll_seconds, MAX_POLL_SECONDS)
            try:
                queued_jobs = self.find_queued_jobs(unfinished)
            except HarnessError as error:
                logger.warning(f"{error}. Retrying.")
                continue
            for run in [run for run in unfinished if run not in queued_jobs]:
                job = unfinished.pop(run)
                status.report_exit(
                    run, job.log_path, read_last_error(job.log_path) or f"job {job.id} left the queue without a record"
                )

    def _check_clusters(self) -> None:
        """A manifest for a cluster that squeue cannot query would make every later command fail."""
        try:
            _read_queue(self.request.clusters)
        except HarnessError as error:
            if self.request.clusters:
                raise InputError(str(error)) from None
            raise

    def _submit_array(self, runs: Sequence[PlannedRun]) -> dict[PlannedRun, SlurmJob]:
        job_name, clusters = f"harness-{uuid.uuid4().hex[:12]}", self.request.clusters
        # submitit names its files by job id, which is unique only within a cluster.
        directory = self.root_directory / f"{CLUSTERS_PREFIX}{clusters}" if clusters else self.root_directory
        with write_atomically(directory / f"{job_name}.json") as temporary:
            temporary.write_text(json.dumps([run.key for run in runs]))
        # One process needs no srun, which in some releases would also drop --cpus-per-task.
        executor = submitit.SlurmExecutor(directory, MAX_TIMEOUTS, python=f"exec {shlex.join(PYTHON_COMMAND)}")
        executor.update_parameters(
            job_name=job_name,
            time=self.request.minutes,
            array_parallelism=self.request.parallel,
            use_srun=False,
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters=self.request.options,
        )
        arguments = [Job.from_run(run, self.request.device, self.results, self.timeout_seconds) for run in runs]
        try:
            with _unset_variables([*self.request.find_conflicting_variables(), *_SUBMITIT_VARIABLES]):
                jobs = executor.map_array(_RequeueableCall(), arguments)
        except submitit.core.utils.FailedJobError:
            raise InputError("sbatch rejected the jobs, for the reason above.") from None
        array_id = jobs[0].job_id.partition("_")[0]
        selector = array_id
        if clusters:
            # scancel takes one cluster, and on the wrong one this id could be another of the user's jobs.
            selector = f"--clusters={'CLUSTER' if clusters == 'all' or ',' in clusters else clusters} --name={job_name}"
        logger.info(f"Submitted {len(jobs)} as job {array_id}; `scancel {selector}` stops them. Logs: {directory}")
        return {run: SlurmJob(job.job_id, directory) for run, job in zip(runs, jobs, strict=True)}


def _read_queue(clusters: str) -> list[tuple[str, str]]:
    """The id and name of each of the user's jobs on `clusters`, or on the local cluster if that is empty."""
    # Variables such as SQUEUE_PARTITION and SLURM_CLUSTERS would hide jobs.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SQUEUE_") and name not in CLUSTER_VARIABLES
    }
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %j"]
    if clusters:
        command.append(f"--clusters={clusters}")
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if process.returncode:
        raise HarnessError(f"squeue failed for clusters={clusters or '(local)'}: {process.stderr.strip()}")
    return [line.strip().partition(" ")[::2] for line in process.stdout.splitlines()]


@contextmanager
def _unset_variables(names: Iterable[str]) -> Iterator[None]:
    """Remove `names` from `os.environ` temporarily: submitit has no parameter for sbatch's environment."""
    removed = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(removed)
