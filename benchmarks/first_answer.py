"""The time to the first score of `harness compare` from an empty cache, against a timm and scikit-learn script."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

lazy import safetensors.torch
lazy import timm

from benchmarks import data
from benchmarks.commands import HARNESS_ARGUMENTS
from benchmarks.job import JobContext, OutputMismatchError, Row, require_match, use_empty_cache

SCRIPT = Path(__file__).with_name("first_answer_script.py")
# Names class directories with an `unlabeled/`, for a measurement of the default command on real images and weights.
PHOTOS_VARIABLE = "HARNESS_BENCHMARK_PHOTOS"
MODEL = "vit_small_patch14_dinov2.lvd142m"
LABEL_COUNT = 40


def time_first_answer(*arguments: object) -> tuple[float, str]:
    """Run Python until it prints its first answer, and return the seconds and that line."""
    start_time, lines = time.perf_counter(), []
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("First answer"):
                process.kill()
                return time.perf_counter() - start_time, line.strip()
            lines.append(line)
    raise OutputMismatchError(f"a command printed no first answer: {''.join(lines)[-200:]}")


class FirstAnswer:
    def prepare_inputs(self, context: JobContext) -> tuple[Path, list[Path]]:
        """Return the directory of images, and a file of random weights unless the published ones are to be used."""
        if photos := os.environ.get(PHOTOS_VARIABLE):
            return Path(photos), []
        root, weights_path = context.directory / "few-labels", context.directory / "random-dinov2.safetensors"
        if not root.exists():
            photos_directory = data.write_photos(context, LABEL_COUNT + context.scale_count(1000, 10))
            for path in photos_directory.glob("*/*"):
                directory = root / (path.parent.name if int(path.stem) < LABEL_COUNT else "unlabeled")
                directory.mkdir(parents=True, exist_ok=True)
                (directory / path.name).symlink_to(path)
            safetensors.torch.save_file(timm.create_model(MODEL).state_dict(), weights_path)
        return root, [weights_path]

    def time_harness(self, context: JobContext) -> list[Row]:
        root, weights_paths = self.prepare_inputs(context)
        command: tuple[object, ...] = *HARNESS_ARGUMENTS, "compare", root, "--device", context.device_name
        command += "--results", tempfile.mkdtemp(dir=context.directory)
        for path in weights_paths:
            command += "--method", "linear_probe", "--set", f"backbone=timm/{MODEL}@112:{path}"
        with use_empty_cache(context, "first-answer"):
            seconds, line = time_first_answer(*command)
        (context.directory / "first-answer.txt").write_text(line)
        return [Row("`harness compare` until its first answer, from an empty cache", seconds, note=line)]

    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        root, weights_paths = self.prepare_inputs(context)
        return [time_first_answer(SCRIPT, root, context.device, *weights_paths)[0]]

    def check(self, context: JobContext) -> None:
        count = sum(path.parent.name != "unlabeled" for path in self.prepare_inputs(context)[0].glob("*/*"))
        line = (context.directory / "first-answer.txt").read_text()
        require_match(
            f" on {count:,} held-out" in line, f"the script scores {count:,} images, and ours printed {line!r}"
        )
