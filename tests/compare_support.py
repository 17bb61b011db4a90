"""Mock methods with configurable accuracy and duration, and data sets for them."""

from collections import UserList
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.comparison import folds
from harness.comparison.time_budget import TimeBudget

CLASS_PIXEL_STEP = 2
# A built-in list would be reset after each run.
MOCK_TIME = UserList([0.0])
FIT_CALLS = UserList()


def create_budget(seconds):
    """On the mock clock, which only the mock methods advance."""
    FIT_CALLS.clear()
    return TimeBudget(seconds, lambda: MOCK_TIME[0])


@pytest.fixture(autouse=True)
def use_mock_clock_and_two_repeats(monkeypatch, tmp_path):
    """Applies to every test of a module that imports it, and changes to an empty directory."""
    monkeypatch.setattr(folds, "MAX_REPEAT_COUNT", 2)
    monkeypatch.setattr(folds, "MAX_HALVING_COUNT", 0)
    # A run's cost is at least its record's seconds, so a slow machine would change the schedule.
    monkeypatch.setattr("harness.runner.execution.time", SimpleNamespace(monotonic=lambda: MOCK_TIME[0]))
    # A rejector encodes the labeled images with real backbones.
    monkeypatch.setattr("harness.runner.run.fit_rejector", lambda *_: None)
    monkeypatch.chdir(tmp_path)


def write_images(directory, label, count, seed=0):
    """The first pixel encodes the class, and the second a difficulty that is uniform from 0 to 99."""
    directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng([seed, label])
    for index in range(count):
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        pixels[0, 0], pixels[0, 1] = CLASS_PIXEL_STEP * label, 100 * index // count
        Image.fromarray(pixels).save(directory / f"{index}.png")


def write_dataset(root, counts, unlabeled=0, test=0, novel=0):
    for label, (name, count) in enumerate(counts.items()):
        write_images((root / "train" if test else root) / name, label, count)
        if test:
            write_images(root / "test" / name, label, test, seed=1)
        if unlabeled:
            write_images(root / "unlabeled" / str(label), label, unlabeled, seed=2)
    if novel:
        write_images(root / "unlabeled" / "other", len(counts), novel, seed=2)
    return root


class OracleConfig(harness.Config):
    accuracy: int = 100
    """The percentage of the images that it classifies correctly."""
    pool_gain: int = 0
    gain_per_label: int = 0
    steps: int = 0
    """Each takes a second."""


class PixelOracle(harness.Method):
    """Reads each image's class from its first pixel."""

    name = "oracle"
    Config = OracleConfig
    advantages = harness.Advantages(unlabeled=False)

    def fit(self, task):
        FIT_CALLS.append((self.name, task))
        if self.advantages.pretrained:
            harness.used_weights("weights", "0" * 64)
        for _ in harness.steps(self.config.steps) if self.config.steps else ():
            MOCK_TIME[0] += 1
        self.accuracy = self.config.accuracy + self.config.pool_gain * bool(len(task.unlabeled))
        self.accuracy += self.config.gain_per_label * len(task.labels) // task.num_known
        self.output_count = task.num_outputs

    def predict(self, images):
        classes, difficulties = images.pixels(4)[:, 0, 0, :2].long().T
        outputs = (classes // CLASS_PIXEL_STEP + (difficulties >= self.accuracy)) % self.output_count
        return 5 * torch.eye(self.output_count)[outputs]


class OtherOracle(PixelOracle):
    name = "other"


class PoolOracle(PixelOracle):
    name = "pooled"
    advantages = harness.Advantages()


class PretrainedOracle(PixelOracle):
    name = "pretrained"
    advantages = harness.Advantages(pretrained=True, unlabeled=False)


class PretrainedPoolOracle(PixelOracle):
    name = "both"
    advantages = harness.Advantages(pretrained=True)


class NamedOracle(PixelOracle):
    name = "named"
    advantages = harness.Advantages(class_names=True, novel_class_names=True, unlabeled=False)


class KnownOnlyOracle(PixelOracle):
    name = "known_only"
    advantages = harness.Advantages(class_count=False)


class FailingMethod(PixelOracle):
    name = "failing"

    def fit(self, task):
        print("unexpected output")
        raise RuntimeError("<b>fit failed</b>")


class RejectingMethod(PixelOracle):
    name = "rejecting"

    def fit(self, task):
        raise harness.InputError("it needs a pool")


def format_method_option(cls):
    """A path, so that `run` does not split it at a space in the checkout's."""
    return Path(f"--method={__file__}:{cls.__name__}")


def get_image_ids(images):
    return {image_id.tobytes() for image_id in images.ids}
