"""The process of one run or one probe: `python -m harness.sweep.worker`, with a `Job` on its standard input."""

import faulthandler
import pickle
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.api.method import Method
from harness.api.tracker import Tracker
from harness.runner.configured_method import configure_methods
from harness.runner.evaluate import CHECKPOINT_SECONDS, report_failure
from harness.runner.run import Run
from harness.sweep.plan import BenchmarkRequest, PlannedRun
from harness.utils import hardware
from harness.utils.errors import HarnessError, describe_error
from harness.utils.logging import logger
lazy from harness.sweep import timing

START_MESSAGE = "Starting the run"


@dataclass(frozen=True)
class Job:
    """A run as picklable values, which reach its process without passing through a shell or an argument parser."""

    title: str
    request: BenchmarkRequest
    method: str | type[Method]
    preset: str
    settings: dict[str, Any]
    seed: int
    device: str
    output: Path
    """The results directory, or for a probe the output file of its estimate."""
    timeout_seconds: float | None = None
    is_probe: bool = False
    trackers: tuple[type[Tracker], ...] = ()

    @classmethod
    def from_run(
        cls, run: PlannedRun, device: str, output: Path, timeout_seconds: float | None = None, is_probe: bool = False
    ) -> Job:
        experiment = run.experiment
        # The controller has chosen the defaults that depend on the hardware, and the worker's may differ.
        settings = experiment.overrides | experiment.configured_method.device_settings
        method = experiment.method, experiment.configured_method.preset, settings
        options = timeout_seconds, is_probe, run.trackers
        return cls(run.title, experiment.request, *method, run.seed, device, output.absolute(), *options)

    def __call__(self) -> None:
        logger.info(f"{START_MESSAGE} {self.title} on {self.device}")
        if self.timeout_seconds:
            # It needs no GIL, so it also ends a hang in native code, and it logs each thread's stack.
            faulthandler.dump_traceback_later(self.timeout_seconds, exit=True)
        if self.is_probe:
            sys.addaudithook(_block_network)
        try:
            self._execute()
        except (HarnessError, OSError) as error:
            logger.error(describe_error(error))
            sys.exit(1)

    def _execute(self) -> None:
        loaded_benchmark, device = self.request.resolve(), hardware.choose_device(self.device)
        [configured_method] = configure_methods([self.method], self.preset, self.settings, loaded_benchmark.benchmark)
        seed_split = loaded_benchmark.create_split(self.seed)
        if self.is_probe:
            self.output.write_text(str(timing.time_run(configured_method, seed_split, device).total_seconds))
            return
        run = Run(seed_split, configured_method, device, self.output, CHECKPOINT_SECONDS, trackers=self.trackers)
        if execute_run(run) is not None:
            sys.exit(1)


def execute_run(run: Run) -> str | None:
    """Write the run's record. If the run fails, log the reason and return it."""
    try:
        run.get_or_create_record()
    except Exception as error:
        return report_failure(run.title, error)
    return None


def _block_network(event: str, arguments: tuple[Any, ...]) -> None:
    """Whichever library a method fetches its weights with, a dry run downloads nothing."""
    is_connection = event == "socket.connect" and arguments[0].family in (socket.AF_INET, socket.AF_INET6)
    if is_connection or event == "socket.getaddrinfo":
        raise OSError("a dry run downloads nothing")


if __name__ == "__main__":
    pickle.load(sys.stdin.buffer)()
