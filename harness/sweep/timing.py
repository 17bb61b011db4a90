"""How long a run would take, from a few of its steps."""

import statistics
from dataclasses import dataclass
from itertools import pairwise

import torch

from harness.runner.configured_method import ConfiguredMethod
from harness.runner.execution import run_method
from harness.runner.splits import SeedSplit
from harness.training_loop.loop import WARM_UP_STEPS
from harness.training_loop.run_metadata import Note
from harness.training_loop.step import Step
from harness.utils import hardware

SCORED_IMAGE_COUNTS = {"cpu": 32, "cuda": 1024}
MAX_WINDOW_COUNT = 8


@dataclass(frozen=True)
class Timing:
    step_seconds: dict[str, float]
    """For each stage, the median over windows of steps, without the first two, which load and compile."""
    total_seconds: float
    """The extrapolated duration of the whole run, including scoring."""
    notes: dict[str, Note]


def time_run(
    configured_method: ConfiguredMethod, seed_split: SeedSplit, device: torch.device, steps: int = 5
) -> Timing:
    """Run the first `steps` steps of each stage, and score a few images. Work outside a loop is done in full."""
    start_times: dict[str, list[float]] = {}
    step_counts: dict[str, int] = {}
    # Reading the clock synchronizes, so the host and the device overlap as in a real run only within a window.
    window_size = max(1, steps // MAX_WINDOW_COUNT)

    def before_step(stage: str, step: Step) -> None:
        if step.index % window_size == 0:
            start_times.setdefault(stage, []).append(hardware.get_synchronized_time(device))
        step_counts[stage] = step.total

    test = seed_split.load_images("test", device)
    # The first call of `predict` includes whatever is loaded on first use.
    image_sets = {"warm_up": test[:1], "sample": test[-SCORED_IMAGE_COUNTS[device.type] :]}
    task, has_novel_classes = seed_split.build_task(configured_method.advantages, device), bool(seed_split.split.novel)
    result = run_method(
        configured_method,
        task,
        image_sets,
        step_limit=steps,
        before_step=before_step,
        has_novel_classes=has_novel_classes,
    )
    sample_seconds = result.scoring_seconds["sample"]
    durations = {
        stage: [(end - start) / window_size for start, end in pairwise(times)] for stage, times in start_times.items()
    }
    step_seconds = {
        stage: statistics.median(values[WARM_UP_STEPS:] or values[-1:]) for stage, values in durations.items() if values
    }
    skipped_seconds = sum(seconds * max(0, step_counts[stage] - steps) for stage, seconds in step_seconds.items())
    scored_count = len(test) + seed_split.split.score_pool * len(seed_split.split.unlabeled)
    scoring_seconds = sample_seconds * scored_count / len(image_sets["sample"])
    return Timing(
        step_seconds, result.seconds - sample_seconds + skipped_seconds + scoring_seconds, result.metadata.notes
    )
