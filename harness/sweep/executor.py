"""Where planned runs execute: on this machine's devices, or on a Slurm cluster."""

from collections.abc import Sequence
from pathlib import Path

import torch

from harness.results import rendering
from harness.runner.arguments import build_type_error
from harness.sweep.local import resolve_devices, run_locally
from harness.sweep.sbatch import SlurmRequest
from harness.sweep.status import SweepStatus
from harness.utils import hardware
from harness.utils.errors import InputError
lazy from harness.sweep import slurm

MAX_TIMEOUT_SECONDS = 10**9


def get_settings_device(target: Sequence[str] | SlurmRequest) -> torch.device:
    """The device type that defaults are chosen for. Any run may go to any device, so it is CUDA if one of them is."""
    if isinstance(target, SlurmRequest):
        return torch.device(target.device)
    return torch.device("cuda" if any(device.type == "cuda" for device in resolve_devices(target)) else "cpu")


class Executor:
    """The constructor validates the results directory, the devices and the cluster, and writes nothing."""

    def __init__(self, results: Path, target: Sequence[str] | SlurmRequest, timeout_seconds: float | None) -> None:
        """`target` is the names of local devices, or a Slurm request."""
        rendering.check_results_directory(results)
        if not isinstance(timeout_seconds, int | float | None):
            raise build_type_error("timeout", timeout_seconds, "a number of seconds")
        if timeout_seconds is not None and not 0 < timeout_seconds <= MAX_TIMEOUT_SECONDS:
            raise InputError(f"--timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS:,}, got {timeout_seconds}.")
        self.timeout_seconds = timeout_seconds
        self.cluster = slurm.Cluster(results, target, timeout_seconds) if isinstance(target, SlurmRequest) else None
        if isinstance(target, SlurmRequest):
            self.uses_gpu, self.worker_count = target.device == "cuda", target.parallel
            can_probe = torch.cuda.is_available() or not self.uses_gpu
            self.devices = [hardware.choose_device(target.device)] if can_probe else []
        else:
            self.devices = resolve_devices(target)
            self.uses_gpu, self.worker_count = self.devices[0].type == "cuda", len(self.devices)

    def run_missing(self, status: SweepStatus) -> None:
        """Return when each missing run has finished or failed."""
        if self.cluster:
            self.cluster.wait(status, self.cluster.submit(status))
        else:
            run_locally(status, self.devices, self.timeout_seconds)
