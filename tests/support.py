"""Methods, image directories and fault injection that several test files use."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.kit import consistency
from harness.results.package_source import PackageSource
from harness.runner import execution
from harness.training_loop import loop
from harness.training_loop.loop import steps


class NearestMean(harness.Method):
    name = "nearest_mean"

    def fit(self, task):
        pixels = task.labeled.pixels(8).flatten(1).float()
        self.means = torch.stack([pixels[task.labels == label].mean(0) for label in range(task.num_known)])
        self.missing = task.num_outputs - task.num_known

    def predict(self, images):
        distances = (images.pixels(8).flatten(1).float()[:, None] - self.means).norm(dim=2)
        return torch.nn.functional.pad(-distances, (0, self.missing), value=-1e9)


def add_source(record, url="https://github.com/lab/plugin", **fields):
    """A copy of `record` whose method was installed from the git repository `url`."""
    source = PackageSource(package="plugin", provides=["method"], url=url, **{"commit": "a" * 40} | fields)
    return record.model_copy(update={"package": "plugin", "sources": [source], "origin": source.origin})


class SimulatedInterrupt(BaseException):
    """Like KeyboardInterrupt, it is not caught as a run failure."""


def patch_steps(monkeypatch, replacement):
    """Replace the step iterator for plugins, which call `harness.steps`, and for the kit, which calls `loop.steps`."""
    for module in (harness, loop):
        monkeypatch.setattr(module, "steps", replacement)


@contextmanager
def interrupt_training(*stages, at):
    """Raise `Interrupted` when any of `stages` reaches step index `at`."""

    def interrupt_steps(total, *, stage="train", keep=()):
        for step in steps(total, stage=stage, keep=keep):
            if stage in stages and step.index == at:
                raise SimulatedInterrupt
            yield step

    with pytest.MonkeyPatch.context() as patch:
        patch_steps(patch, interrupt_steps)
        yield


def record_predictions(cls, monkeypatch):
    """Return a list to which each `cls.predict` call outside the independence check appends (images, scores)."""
    calls, predict, check = [], cls.predict, execution.check_batch_independence

    def check_without_recording(*arguments):
        call_count = len(calls)
        check(*arguments)
        del calls[call_count:]

    def record_predict(self, images):
        calls.append((images, predict(self, images)))
        return calls[-1][1]

    monkeypatch.setattr(cls, "predict", record_predict)
    monkeypatch.setattr(execution, "check_batch_independence", check_without_recording)
    return calls


def build_consistency_batch(labeled_logits, labels, weak_logits, strong_logits):
    """The logits are also used as the features."""
    logits = torch.cat([labeled_logits, weak_logits, strong_logits])
    return consistency.Batch.split_outputs(logits, logits, labels, torch.arange(len(weak_logits)), torch.zeros(()))


def has_static_shapes(graph):
    """Whether a graph from `torch.compile` has no symbolic size or scalar."""
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    sizes = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
    return not any(isinstance(value, torch.SymInt | torch.SymFloat) for value in [*values, *sizes])


def generate_noise(count, size, seed=0):
    return torch.randint(256, (count, 3, size, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def write_image_directory(root, classes, count, sizes=((8, 8),), seed=0):
    """Write noisy PNG images with one brightness per class, and return `root`."""
    generator = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count[label] if isinstance(count, list) else count):
            width, height = sizes[index % len(sizes)]
            pixels = generator.integers(40, size=(height, width, 3)) + 200 * label // len(classes)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root
