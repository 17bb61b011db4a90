"""Simulate rounds of `harness suggest` on labeled data: `python -m benchmarks.suggestion_rounds DATA IMAGE_COUNT`.

A quarter of the images is held out. The others are the pool, and are labeled from the truth as they are selected.
"""

import argparse

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier

from harness.kit.backbones import load_backbone
from harness.runner.splits import LoadedBenchmark
from harness.suggestion.defaults import DEFAULT_BACKBONE
from harness.suggestion.herding import select_by_coverage
from harness.training_loop.run_metadata import RunMetadata

LABELS_PER_CLASS = (1, 2, 3, 4, 6, 8)
SMALL_BACKBONE = "dinov2-small@112"


def simulate_rounds(
    selection_features: np.ndarray | None, features: np.ndarray, labels: np.ndarray, seed: int
) -> list[float]:
    """The first round's class count, then each round's accuracy. Without `selection_features`, draws at random."""
    pool, held_out = np.split(np.random.default_rng(seed).permutation(len(labels)), [len(labels) * 3 // 4])
    class_count, selected, accuracies = len(np.unique(labels)), pool[:0], []
    for label_count in class_count * np.array(LABELS_PER_CLASS):
        remaining, count = pool[~np.isin(pool, selected)], label_count - len(selected)
        indices = list(range(count))
        if selection_features is not None:
            indices = select_by_coverage(
                selection_features[remaining], selection_features[selected], labels[selected], count
            )
        selected = np.r_[selected, remaining[indices]]
        classifier = RidgeClassifier(0.3 * features[selected].var(0).sum()).fit(features[selected], labels[selected])
        accuracies.append(100 * classifier.score(features[held_out], labels[held_out]))
    return [len(np.unique(labels[selected[:class_count]])), *accuracies]


def print_results(features: dict[str, np.ndarray], labels: np.ndarray, seed_count: int) -> None:
    print(f"Classes found, then accuracy at {LABELS_PER_CLASS} labels per class")
    for name in ("random", SMALL_BACKBONE, DEFAULT_BACKBONE):
        runs = [
            simulate_rounds(features.get(name), features[DEFAULT_BACKBONE], labels, seed) for seed in range(seed_count)
        ]
        print(f"{name:18}", np.mean(runs, 0).round(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class directories, or a registered data set")
    parser.add_argument("image_count", type=int, help="the size of a random sample of its images")
    parser.add_argument("--seeds", type=int, default=10)
    arguments, device = parser.parse_args(), torch.device("cpu")
    data = LoadedBenchmark.resolve("ssl", data=arguments.data).data
    catalog = data.catalog
    indices = np.r_[catalog.train, catalog.test] if data.held_out else catalog.train
    indices = indices[np.lexsort(data.select_images(indices, device).ids.T[::-1])][: arguments.image_count]
    images = data.select_images(indices, device)
    with RunMetadata().activate():
        features = {
            name: load_backbone(name, device, quantization="int8").image_features(images).numpy()
            for name in (SMALL_BACKBONE, DEFAULT_BACKBONE)
        }
    print_results(features, catalog.labels[indices], arguments.seeds)


if __name__ == "__main__":
    main()
