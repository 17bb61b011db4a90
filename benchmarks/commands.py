"""End-to-end timings of commands, including process start-up, and of the Python API. These jobs have no baseline."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

lazy import open_clip
lazy import safetensors.torch
lazy import torch

import harness
from benchmarks import data
from benchmarks.job import JobContext, Row, require_match, use_empty_cache
from harness.utils.files import get_data_directory
lazy from harness.data import pack
lazy from harness.data.datasets.cifar import Cifar100
lazy from harness.data.variants import Variant
lazy from harness.kit.pretrained import backbone as backbone_module

HARNESS_ARGUMENTS = "-m", "harness"
# Seeds 0 to 2 are pinned to the real images.
SPLIT_OPTIONS = "--protocol", "ssl", "--benchmark", "cifar100-400", "--seed", "10"
# A process inherits its parent's peak memory usage, so a small intermediate process starts the command.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def time_python(*arguments: object, repeats: int = 1) -> tuple[float, str]:
    """Run Python in a new process `repeats` times, and return the median seconds and the last stdout."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
        times.append(time.perf_counter() - start_time)
        require_match(
            process.returncode == 0, f"a command exited with status {process.returncode}: {process.stderr[-200:]}"
        )
    return statistics.median(times), process.stdout


def time_command(context: JobContext, work: str, expected: str, *arguments: object) -> Row:
    seconds, stdout = time_python(*arguments, repeats=1 if context.is_tiny else 3)
    require_match(expected in stdout, f"{work} did not print {expected!r}")
    return Row(work, seconds)


def install_cifar(context: JobContext) -> int:
    """Write a synthetic CIFAR-100 pack to the data directory, and return its image count."""
    images, variant = data.Cifar(100, context.scale_count(50_000, 500)), Variant("")
    if not (path := get_data_directory() / pack.get_file_name(Cifar100(), variant)).exists():
        pack.write_pack(path, Cifar100(), variant, images.read())
        os.sync()
    return images.train_count + images.test_count


def write_random_weights(context: JobContext) -> str:
    """Return a backbone with a weights file, whose cached description, unlike `:random`, needs no open_clip."""
    model = "ViT-S-32-alt" if context.is_tiny else "ViT-B-16-quickgelu"
    if not (path := context.directory / "random.safetensors").exists():
        safetensors.torch.save_file(open_clip.create_model(model).state_dict(), path)
    return f"{model}:{path}"


class StartUp:
    def time_harness(self, context: JobContext) -> list[Row]:
        return [
            time_command(context, "`harness --help`", "evaluate", *HARNESS_ARGUMENTS, "--help"),
            time_command(context, "`harness list methods`", "fixmatch", *HARNESS_ARGUMENTS, "list", "methods"),
            time_command(context, "`import harness`", "harness", "-c", "import harness; print(harness.__name__)"),
            time_command(
                context, "importing `harness.evaluate`", "evaluate", "-c", "import harness; print(harness.evaluate)"
            ),
        ]


class Split:
    def time_harness(self, context: JobContext) -> list[Row]:
        count = install_cifar(context)
        script = (
            "from harness.runner.splits import LoadedBenchmark\n"
            "print(LoadedBenchmark.resolve('ssl', 'cifar100-400').create_split(10).summary.fingerprint)"
        )
        with use_empty_cache(context, "split"):
            seconds, stdout = time_python(*HARNESS_ARGUMENTS, "split", *SPLIT_OPTIONS, "--json")
            fingerprint = json.loads(stdout)["fingerprint"]
            return [
                Row(f"the first `harness split`, which prepares {count:,} packed images", seconds),
                time_command(
                    context, "`harness split` from then on", fingerprint, *HARNESS_ARGUMENTS, "split", *SPLIT_OPTIONS
                ),
                time_command(context, "the same from Python", fingerprint, "-c", script),
            ]


class CachedFeatures:
    def time_harness(self, context: JobContext) -> list[Row]:
        count, probe = install_cifar(context), f"{Path(__file__).with_name('probe.py')}:Probe"
        backbone, results = write_random_weights(context), tempfile.mkdtemp(dir=context.directory)
        options = {"benchmark": "cifar100-400", "seed": 10, "settings": {"backbone": backbone}}
        options |= {"device": context.device_name, "results": results, "again": True}
        command: tuple[object, ...]
        command = *HARNESS_ARGUMENTS, "evaluate", *SPLIT_OPTIONS, "--set", f"backbone={backbone}"
        command += "--device", context.device_name
        command += "--results", results, "--again", "--json", "--method"
        script = f"import harness; print(harness.evaluate('ssl', {probe!r}, **{options!r})[0].model_dump_json())"
        with use_empty_cache(context, "features"):
            probe_record, zero_shot_record = self.fill_cache([probe, "zsclip"], options)
            # An equal confusion matrix shows that the command read the cached features and encoded nothing.
            cells = [
                record.confusions["test"].model_dump(mode="json")["cells"]
                for record in (probe_record, zero_shot_record)
            ]
            work = f"`harness evaluate` with soft k-means on {count:,} cached features"
            return [
                time_command(context, work, json.dumps(cells[0]), *command, probe),
                time_command(
                    context, "the same from Python", json.dumps(cells[0], separators=(",", ":")), "-c", script
                ),
                time_command(
                    context, "`harness evaluate` with `zsclip`, all cached", json.dumps(cells[1]), *command, "zsclip"
                ),
            ]

    def fill_cache(self, methods: list[str], options: dict[str, Any]) -> list[harness.Record]:
        """Fill the feature cache with random values, since encoding would take an hour on a CPU."""
        feature_dim = open_clip.get_model_config(options["settings"]["backbone"].partition(":")[0])["embed_dim"]
        cached_features = backbone_module.cached_features

        def cache_random_features(key: object, ids: Any, encode: object, **_: object) -> torch.Tensor:
            return cached_features(
                key, ids, lambda rows: torch.randn(len(rows), feature_dim) / feature_dim**0.5, batch_size=4096
            )

        with patch.object(backbone_module, "cached_features", cache_random_features):
            return harness.evaluate("ssl", methods, **options)


class Leaderboard:
    def time_harness(self, context: JobContext) -> list[Row]:
        count, directory = context.scale_count(10_000, 100), Path(tempfile.mkdtemp(dir=context.directory))
        self.write_records(directory, count)
        seconds, _ = time_python(*HARNESS_ARGUMENTS, "leaderboard", "--results", directory)
        link_count = (directory / "ssl.md").read_text("utf-8").count(".json)")
        require_match(link_count == count, f"the page links {link_count} of {count} records")
        return [Row(f"`harness leaderboard` on {count:,} records", seconds, note="20 benchmarks, 5 seeds")]

    def write_records(self, directory: Path, count: int) -> None:
        """Write `count` modified copies of five real records, with full curves."""
        settings = {"steps": 50, "batch_size": 8, "image_size": 8}
        with tempfile.TemporaryDirectory() as temporary_directory, patch.dict(os.environ, HARNESS_COMPILE="never"):
            source_records = harness.evaluate(
                "ssl", "supervised", seed=range(5), settings=settings, device="cpu", results=temporary_directory
            )
        generator = random.Random(0)
        for index in range(count):
            record = source_records[index % 5]
            names = {"benchmark": f"digits-{index // 5 % 20}", "method": f"method-{index // 100}"}
            record = record.model_copy(update=names | {"metrics": {record.headline: generator.uniform(10, 90)}})
            (directory / record.file_name).write_text(record.model_dump_json(), "utf-8")


class Reports:
    def time_harness(self, context: JobContext) -> list[Row]:
        count, directory = context.scale_count(1_000, 20), Path(tempfile.mkdtemp(dir=context.directory))
        self.write_records(directory, count)
        table_command = *HARNESS_ARGUMENTS, "table", directory, "--format", "latex", "--baseline", "method-0"
        plot_command = *HARNESS_ARGUMENTS, "plot", directory
        return [
            time_command(
                context, f"`harness table` on {count:,} records", f"method-{count // 20 - 1} ", *table_command
            ),
            time_command(context, "`harness plot` on them: nine PNG files", "budget-ssl-digits", *plot_command),
        ]

    def write_records(self, directory: Path, count: int) -> None:
        """Write `count` renamed copies of real records of four label budgets and five seeds. All pass verification."""
        options: dict[str, Any] = {"shots": [1, 2, 4, 8], "seed": range(5), "device": "cpu"}
        options["settings"] = {"steps": 50, "batch_size": 8, "image_size": 8, "unlabeled_ratio": 1}
        with tempfile.TemporaryDirectory() as temporary_directory, patch.dict(os.environ, HARNESS_COMPILE="never"):
            source_records = harness.evaluate("ssl", "fixmatch", results=temporary_directory, **options)
        for index in range(count):
            record = source_records[index % 20].model_copy(update={"method": f"method-{index // 20}"})
            (directory / record.file_name).write_text(record.model_dump_json(), "utf-8")


class Memory:
    def time_harness(self, context: JobContext) -> list[Row]:
        count, results = context.scale_count(10_000, 100), Path(tempfile.mkdtemp(dir=context.directory))
        photos, csv_path = data.write_photos(context, count), results / "predictions.csv"
        command: tuple[object, ...]
        command = *HARNESS_ARGUMENTS, "evaluate", "--protocol", "ssl", "--data", photos, "--seed", "0"
        command += "--method", "fixmatch", "--preset", "quick", "--set", "steps=10", "--set", "image_size=64"
        command += "--device", context.device_name, "--results", results, "--save-models"
        work = f"`harness evaluate` on {count:,} new photos: 10 steps of `fixmatch` at 64 px, and scoring"
        with use_empty_cache(context, "memory"):
            evaluate_row = self.measure_command(work, command)
            [model] = results.glob("*.safetensors")
            command = *HARNESS_ARGUMENTS, "predict", model, photos, "--output", csv_path
            command += "--device", context.device_name
            predict_row = self.measure_command("`harness predict` on them, with that model", command)
        require_match(
            len(csv_path.read_text().splitlines()) == count + 1, f"expected {count} predictions in {csv_path}"
        )
        return [evaluate_row, predict_row]

    def measure_command(self, work: str, command: tuple[object, ...]) -> Row:
        seconds, stdout = time_python("-c", PEAK_MEMORY_SCRIPT, sys.executable, *command)
        return Row(work, seconds, note=f"peak memory {int(stdout) / 1e9:.2f} GB")
