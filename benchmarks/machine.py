"""The hardware's name and peak FLOP/s, and a device-synchronized timer."""

import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.job import JobContext, count_cores
from harness.utils import hardware


def measure_seconds(function: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the mean seconds of `repeats` calls of `function`, with `device` synchronized."""
    start_time = hardware.get_synchronized_time(device)
    for _ in range(repeats):
        function()
    return (hardware.get_synchronized_time(device) - start_time) / repeats


def describe_machine(context: JobContext) -> dict[str, Any]:
    device = context.device
    precision = hardware.compute_dtype(device)
    return {
        "device": str(device),
        "name": f"{hardware.get_device_name(device)}, on {count_cores()} cores of {_get_processor_name()}",
        "torch": str(torch.__version__),
        "precision": _format_dtype(precision),
        "peaks": {
            _format_dtype(dtype): _measure_peak_flops(context, dtype)
            for dtype in dict.fromkeys([torch.float32, precision])
        },
    }


def _measure_peak_flops(context: JobContext, dtype: torch.dtype) -> float:
    """Return the highest FLOP/s of several square matrix products of random values."""

    def measure_flops(size: int) -> float:
        first, second, product = torch.randn(3, size, size, device=context.device).to(dtype)
        times = [measure_seconds(lambda: torch.mm(first, second, out=product), context.device, 3) for _ in range(5)]
        return 2 * size**3 / min(times)

    return max(map(measure_flops, [256] if context.is_tiny else [4096, 8192] if context.on_gpu else [1024, 2048]))


def _format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    return match[1] if match else platform.machine()
