"""Prints how many of FixMatch's `paper` steps take two minutes on a device. For `gpu.sh`."""

import sys

from harness.runner.configured_method import configure_methods
from harness.runner.splits import LoadedBenchmark
from harness.sweep.timing import time_run
from harness.utils import hardware

if __name__ == "__main__":
    loaded_benchmark, device = LoadedBenchmark.resolve("ssl", "cifar10-250@jpeg75"), hardware.choose_device(sys.argv[1])
    [configured_method] = configure_methods(["fixmatch"], "paper", {"short_run": True}, loaded_benchmark.benchmark)
    timing = time_run(
        configured_method, loaded_benchmark.create_split(0), device, steps=40 if device.type == "cuda" else 5
    )
    print(max(1, round(120 / timing.step_seconds["train"])))
