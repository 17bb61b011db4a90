"""Helpers for the data tests, mainly writers of one data set in each distribution format."""

import pickle
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
lazy import datasets

from harness.api import registry
from harness.data.loaded_dataset import load_dataset
from harness.data.variants import Variant


def list_labeled_files(directory):
    """(path, class name) of each image, in an order that is neither by class nor by name."""
    files = sorted(Path(directory).glob("*/*"))
    return [(files[i], files[i].parent.name) for i in np.random.default_rng(0).permutation(len(files))]


def write_cifar(tree, target, is_cifar100=False):
    """The official layout of CIFAR-10 or CIFAR-100, from train/ and test/ directories of 32 px images."""
    classes = sorted(directory.name for directory in (tree / "train").iterdir())
    root = target / ("cifar-100-python" if is_cifar100 else "cifar-10-batches-py")
    root.mkdir(parents=True)
    prefix, train, test = "fine_" * is_cifar100, list_labeled_files(tree / "train"), list_labeled_files(tree / "test")
    batches = {"train": train, "test": test}
    if not is_cifar100:
        batches = {"test_batch": test} | {f"data_batch_{n + 1}": train[n::5] for n in range(5)}
    for name, files in batches.items():
        data = np.stack([np.asarray(Image.open(file)).transpose(2, 0, 1).ravel() for file, _ in files])
        labels = [classes.index(label) for _, label in files]
        (root / name).write_bytes(pickle.dumps({"data": data, f"{prefix}labels": labels}, protocol=4))
    (root / ("meta" if is_cifar100 else "batches.meta")).write_bytes(pickle.dumps({f"{prefix}label_names": classes}))
    return root


def build_hub_table(directory, classes=None):
    """The Hub's CIFAR-10 schema: `img` and an integer `label`."""
    files = list_labeled_files(directory)
    classes = classes or sorted({label for _, label in files})
    columns = {
        "img": [{"bytes": file.read_bytes(), "path": None} for file, _ in files],
        "label": [classes.index(label) for _, label in files],
    }
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=classes))
    return datasets.Dataset.from_dict(columns, features)


def write_parquet(tree, target):
    for part in ("train", "test"):
        build_hub_table(tree / part).to_parquet(target / "plain_text" / f"{part}-00000-of-00001.parquet")
    return target


def make_photo(width, height, seed=0):
    """A smooth random image, which JPEG compression changes little."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def save_image(image, path, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, *arguments, **options)
    return path


def load_test_dataset(dataset, suffix=""):
    """`dataset` is a registered name or an instance."""
    dataset = registry.find_entry("datasets", dataset).load()() if isinstance(dataset, str) else dataset
    return load_dataset(dataset, Variant(suffix))


def select_images(data, indices=None):
    return data.select_images(np.arange(len(data.catalog.ids)) if indices is None else indices, torch.device("cpu"))


@pytest.fixture(name="data_directory")
def isolate_data_directory(tmp_path, monkeypatch):
    """An empty HARNESS_DATA and cache for each test. A request to any host but 127.0.0.1 fails the test."""
    monkeypatch.setenv("HARNESS_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def open_local_url(url, **options):
        if not url.startswith("http://127.0.0.1:"):
            pytest.fail(f"unexpected request for {url}")
        return opener.open(url, **options)

    monkeypatch.setattr(urllib.request, "urlopen", open_local_url)
    return tmp_path / "data"
