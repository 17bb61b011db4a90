"""A whole `zsclip` command, from an empty cache and from a full one, against a short open_clip script."""

import json
import os
import tempfile
from pathlib import Path

from PIL import Image
lazy import torch

from benchmarks import data
from benchmarks.commands import HARNESS_ARGUMENTS, time_python, write_random_weights
from benchmarks.job import JobContext, Row, require_match, use_empty_cache
lazy from harness.utils import hardware

SCRIPT = Path(__file__).with_name("zero_shot_script.py")
# Names the directory that holds the unpacked `cifar10-sample`, for a measurement on real images and weights.
SAMPLES_VARIABLE = "HARNESS_BENCHMARK_SAMPLES"
MAX_ACCURACY_DIFFERENCE = 2.0


class ZeroShotCommand:
    def __init__(self) -> None:
        self.script_results: dict[torch.dtype, tuple[float, str]] = {}

    def prepare_inputs(self, context: JobContext) -> tuple[Path, str]:
        """Return a directory with `train/` and `test/`, and a backbone."""
        if samples := os.environ.get(SAMPLES_VARIABLE):
            return Path(samples, "cifar10-sample"), "ViT-B-16-quickgelu:openai"
        root, test_count = context.directory / "small-images", context.scale_count(500, 10)
        if not root.exists():
            names = data.CLASS_NAMES[10].split()
            for index, pixels in enumerate(data.generate_small_images(6 * test_count)):
                directory = root / ("test" if index < test_count else "train") / names[index % len(names)]
                directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(directory / f"{index}.png")
        return root, write_random_weights(context)

    def time_harness(self, context: JobContext) -> list[Row]:
        root, backbone = self.prepare_inputs(context)
        # The default for the published weights, which a file of random ones does not get.
        quantization = "int8" if hardware.is_int8_faster(context.device) else "none"
        command: tuple[object, ...]
        command = *HARNESS_ARGUMENTS, "evaluate", "--protocol", "ssl", "--method", "zsclip", "--data", root
        command += "--set", f"backbone={backbone}", "--set", f"quantization={quantization}", "--seed", "0"
        command += "--device", context.device_name, "--results", tempfile.mkdtemp(dir=context.directory)
        with use_empty_cache(context, "zero-shot"):
            first_seconds, stdout = time_python(*command, "--json")
            cached_seconds, _ = time_python(*command, "--again", repeats=1 if context.is_tiny else 3)
        [record] = json.loads(stdout)
        accuracy, count = record["metrics"]["accuracy"], record["split"]["counts"]["test"]
        (context.directory / "accuracy.txt").write_text(str(accuracy))
        work, note = f"`zsclip` on {count:,} test images", f"quantization={quantization}, accuracy {accuracy:.1f}"
        return [Row(f"{work}, from an empty cache", first_seconds, note=note), Row(f"{work}, cached", cached_seconds)]

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        # The script has no cache, so a second run costs the same.
        return 2 * [self.run_script(context, hardware.compute_dtype(context.device) if tuned else torch.float32)[0]]

    def run_script(self, context: JobContext, dtype: torch.dtype) -> tuple[float, str]:
        """Return its seconds and its stdout. It runs once for each `dtype`."""
        if dtype not in self.script_results:
            root, backbone = self.prepare_inputs(context)
            arguments = root / "test", *backbone.split(":", 1), context.device, str(dtype).removeprefix("torch.")
            self.script_results[dtype] = time_python(SCRIPT, *arguments)
        return self.script_results[dtype]

    def check(self, context: JobContext) -> None:
        actual = float((context.directory / "accuracy.txt").read_text())
        expected = float(self.run_script(context, torch.float32)[1])
        require_match(
            abs(actual - expected) <= MAX_ACCURACY_DIFFERENCE,
            f"the accuracy is {actual:.1f}, and the script's is {expected:.1f}",
        )
