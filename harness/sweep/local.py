"""A queue on this machine: one process at a time on each device."""

import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from harness.runner.evaluate import CHECKPOINT_SECONDS
from harness.runner.run import Run
from harness.sweep.plan import PlannedRun
from harness.sweep.process import WorkerProcess, stop_processes
from harness.sweep.status import SweepStatus
from harness.sweep.worker import Job, execute_run
from harness.utils import hardware
from harness.utils.logging import logger

POLL_SECONDS = 0.1


def resolve_devices(names: Sequence[str]) -> list[torch.device]:
    """One device per entry of `names`, including repeats. The default is every GPU, or the CPU without one."""
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [hardware.choose_device(name) for name in names or gpu_names or ["cpu"]]


def run_in_process(status: SweepStatus, device: torch.device) -> None:
    """Saves the start of a process for each run, but cannot survive a crash or end a hung run."""
    for run in status.missing_runs:
        experiment, results = run.experiment, status.record_index.directory
        seed_split = experiment.loaded_benchmark.create_split(run.seed)
        arguments = seed_split, experiment.configured_method, device, results, CHECKPOINT_SECONDS
        reason = execute_run(Run(*arguments, trackers=run.trackers))
        status.report_exit(run, None, reason or "it wrote no valid record")


def run_locally(status: SweepStatus, devices: Sequence[torch.device], timeout_seconds: float | None) -> None:
    results = status.record_index.directory
    pending_runs, idle_devices = deque(status.missing_runs), deque(devices)
    running: dict[WorkerProcess, tuple[PlannedRun, torch.device]] = {}
    # By default, every process would start one thread per core.
    thread_count = max(1, torch.get_num_threads() // max(1, min(len(devices), len(pending_runs))))
    try:
        with _interrupt_on_sigterm():
            while pending_runs or running:
                while pending_runs and idle_devices:
                    run, device = pending_runs.popleft(), idle_devices.popleft()
                    log_path = results / ".partial" / "logs" / f"{run.key}.log"
                    environment = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(thread_count))
                    job = Job.from_run(run, str(device), results, timeout_seconds)
                    running[WorkerProcess(job, log_path, environment)] = run, device
                    logger.info(f"Started {run.title} on {device}; log: {log_path}")
                time.sleep(POLL_SECONDS)
                for process, (run, _) in running.items():
                    for message in process.read_lock_messages():
                        logger.info(f"{run.title}: {message}")
                for process in [worker for worker in running if worker.child.poll() is not None]:
                    run, device = running.pop(process)
                    process.close()
                    idle_devices.append(device)
                    status.report_exit(run, process.log_path, process.exit_reason)
    finally:
        stop_processes(running)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Lets the workers remove their temporary files after `kill`. Only the main thread can set a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
