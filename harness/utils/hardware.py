"""Device selection, numeric precision, timing and memory limits."""

import ctypes
import gc
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
lazy import resource

import torch

from harness.utils.errors import InputError

RESIDENT_CPU_BYTES = 1 << 30
PRECISION_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or CUDA when present."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(name).partition(":")
    if device_type not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {str(name)!r}. Use cpu, cuda or cuda:N.")
    if device_type == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"Cannot use {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices. Try --device cpu.")
    return torch.device("cuda", int(index or 0))


@contextmanager
def configure_device(device: torch.device) -> Iterator[None]:
    """Set the device up for a run, and start measuring its peak memory."""
    if device.type != "cuda":
        with _retain_freed_memory():
            yield
        return
    was_benchmark_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with torch.cuda.device(device):
            # Memory cached by an earlier run would count as used, and force this run to stream its pixels.
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            yield
    finally:
        torch.backends.cudnn.benchmark = was_benchmark_enabled


@contextmanager
def _retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning large tensors to the kernel: the page faults cost a quarter of a training step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Other threads allocate from heaps of 64 MB, and unmap an empty one unless the padding is that large.
    libc.mallopt(_M_TOP_PAD, 64 << 20)
    try:
        yield
    finally:
        libc.mallopt(_M_TOP_PAD, 128 << 10)
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        # Any `mallopt` call disables the dynamic threshold, so set it to that threshold's upper limit.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.malloc_trim(0)


def get_synchronized_time(device: torch.device) -> float:
    """The time in seconds, after all queued device work has completed."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@cache
def compute_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit dtype that the hardware multiplies natively, or float32, which is faster than emulation."""
    if device.type != "cuda":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    # The tensor cores of compute capability 7 (V100, T4) support float16 only.
    major_version = torch.cuda.get_device_capability(device)[0]
    return torch.bfloat16 if major_version >= 8 else torch.float16 if major_version == 7 else torch.float32


def has_int8_kernel(device: torch.device) -> bool:
    """Whether oneDNN multiplies 8-bit integers quickly on `device`: an x86 CPU with AVX2 or later."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def is_int8_faster(device: torch.device) -> bool:
    """With AMX, bf16 products are so fast that quantizing their inputs would cost about as much as it saves."""
    return has_int8_kernel(device) and not torch.cpu._is_amx_tile_supported()


def autocast(device: torch.device, dtype: torch.dtype | None = None) -> torch.autocast:
    """Mixed precision in `dtype`, by default `compute_dtype(device)`. float32 disables it."""
    dtype = dtype or compute_dtype(device)
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to `device` without synchronizing. Pin a large tensor first, or the driver may block."""
    return tensor.to(device, non_blocking=True)


def fits_on(device: torch.device, size_in_bytes: int) -> bool:
    """Whether `size_in_bytes` can stay resident on `device` and leave enough memory for training."""
    if device.type == "cuda":
        return size_in_bytes <= torch.cuda.mem_get_info(device)[0] // 4
    return size_in_bytes <= RESIDENT_CPU_BYTES


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    return f"CPU ({thread_count} thread{'s' * (thread_count > 1)})"


def get_peak_memory_mb(device: torch.device) -> float | None:
    """On CUDA, the peak since the last reset. On a CPU, the peak of the process; `None` on Windows."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated(device) / 2**20, 1)
    if sys.platform == "win32":
        return None
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), 1)
