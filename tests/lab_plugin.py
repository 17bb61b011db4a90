"""A lab's plugin for tests/test_installation.py: an ordinary PyTorch loop, arrays and a noisy-label protocol."""

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import harness


class LabLoop(harness.Method):
    name = "lab_loop"
    advantages = harness.Advantages(unlabeled=False)

    class Config(harness.Config):
        epochs: int = 10

    def fit(self, task):
        loader = DataLoader(TensorDataset(self.flatten_pixels(task.labeled), task.labels), batch_size=8, shuffle=True)
        self.model = torch.nn.Linear(3 * 8 * 8, task.num_outputs)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        for _ in range(self.config.epochs):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(self.model(inputs), labels).backward()
                optimizer.step()

    def predict(self, images):
        return self.model(self.flatten_pixels(images))

    def flatten_pixels(self, images):
        return images.pixels(8).flatten(1) / 255 - 0.5


class Stripes(harness.Dataset):
    name = "stripes"

    def read(self):
        labels = np.arange(120) % 3
        images = np.random.default_rng(0).integers(128, size=(120, 8, 8), dtype=np.uint8)
        images[np.arange(120), 3 * labels] += 100
        samples = [harness.Sample(image, int(label)) for image, label in zip(images, labels, strict=True)]
        return harness.Listing(["top", "middle", "bottom"], samples)


class NoisyLabels(harness.Protocol):
    name = "noisy"
    default_benchmark = "stripes-noisy"

    class Config(harness.Config):
        shots: int
        noise: float = 0.0

    def split(self, catalog, seed):
        class_count = len(catalog.classes)
        labeled = np.concatenate([indices[: self.config.shots] for indices in catalog.by_class(seed)])
        is_noisy = catalog.draw_uniform(labeled, f"noise {seed}") < self.config.noise
        labels = (catalog.labels[labeled] + is_noisy) % class_count
        pool = np.setdiff1d(catalog.train, labeled)
        return harness.Split(
            labeled=labeled, labels=labels, unlabeled=pool, test=catalog.test, known=range(class_count)
        )

    @classmethod
    def metrics(cls, confusions, split):
        return {"accuracy": 100 * confusions["test"].trace() / confusions["test"].sum()}


@harness.hookimpl
def harness_methods():
    return [LabLoop]


@harness.hookimpl
def harness_datasets():
    return [Stripes]


@harness.hookimpl
def harness_protocols():
    return [NoisyLabels]


@harness.hookimpl
def harness_benchmarks():
    settings = {"shots": 12, "noise": 0.2}
    return [harness.Benchmark(name="stripes-noisy", protocol="noisy", data="stripes", settings=settings)]
