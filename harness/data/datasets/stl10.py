"""STL-10 (Coates, Lee and Ng)."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from harness.api.dataset import Listing, Part, Sample
from harness.data.datasets.official import OfficialDataset, index_classes, relabel_samples
from harness.utils.files import get_data_directory

CLASSES = ("airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck")


class Stl10Labeled(OfficialDataset):
    """The labeled parts alone, read from the same copy as `stl10`."""

    name = "stl10-labeled"
    downloads = {"http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz": "91f7769df0f17e558f3565bffb0c7dfb"}
    official_directory_name = "stl10_binary"
    required_entries = ("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin")
    expected_counts: Mapping[Part, int] = {"train": 5000, "test": 8000}

    @property
    def directory(self) -> Path:
        return get_data_directory() / "stl10"

    def list_official_files(self, root: Path) -> list[Path]:
        return sorted(root.glob("*.bin"))

    def read_files(self, root: Path) -> Listing:
        samples = []
        for part in self.expected_counts:
            if (path := root / f"{part}_X.bin").exists():
                # Each channel is stored column by column.
                images = np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)
                labels = [None] * len(images) if part == "unlabeled" else _read_labels(root / f"{part}_y.bin")
                samples += [Sample(image, label, part) for image, label in zip(images, labels, strict=True)]
        return Listing(CLASSES, samples)

    def remap_classes(self, tree: Listing) -> Listing:
        return Listing(
            CLASSES,
            [sample for sample in relabel_samples(tree, index_classes(CLASSES)) if sample.part in self.expected_counts],
        )


class Stl10(Stl10Labeled):
    name = "stl10"
    expected_counts = {**Stl10Labeled.expected_counts, "unlabeled": 100_000}

    @property
    def error_hint(self) -> str:
        return f"{super().error_hint} (the benchmark stl10-labeled-1000 needs no unlabeled images)."


def _read_labels(path: Path) -> list[int | None]:
    return [label - 1 for label in path.read_bytes()]
