"""The shipped benchmarks, on catalogs with the real class sizes and, if available, on the real data."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.api import registry
from harness.runner.splits import LoadedBenchmark

SHIPPED_BENCHMARKS = [
    entry.item for entry in registry.list_entries("benchmarks") if entry.package == "fewshot-ssl-harness"
]
PINNED_DATASETS = ("digits", "cifar10", "cifar100", "stl10-labeled")
# Classes, and training images in each. The fine-grained sets and ImageNet's subsets are approximated as balanced.
DATASET_SIZES = {
    "cifar10": (10, 5000),
    "cifar100": (100, 500),
    "stl10": (10, 500),
    "stl10-labeled": (10, 500),
    "tiny-imagenet": (200, 500),
    "imagenet": (1000, 100),
    "imagenet30": (30, 1300),
    "imagenet100": (100, 1300),
    "imagenet100-gcd": (100, 1300),
    "imagenet127": (127, 100),
    "cub": (200, 30),
    "cars": (196, 40),
    "flowers102": (102, 60),
}
EXTRA_IMAGE_COUNTS = {"stl10": 100_000, "cifar100": 60_000}


@cache
def build_catalog(data, pool_data):
    (class_count, images_per_class), extra_count = (
        DATASET_SIZES[data],
        EXTRA_IMAGE_COUNTS[pool_data or data] if pool_data or data == "stl10" else 0,
    )
    labels = np.r_[np.arange(class_count * (images_per_class + 1)) % class_count, np.full(extra_count, -1)]
    ids = np.random.default_rng(0).integers(256, size=(len(labels), 16), dtype=np.uint8)
    parts = np.split(np.arange(len(labels)), [class_count * images_per_class, class_count * (images_per_class + 1)])
    return harness.Catalog(tuple(map(str, range(class_count))), ids, labels, *parts)


def create_split(protocol, name):
    loaded_benchmark = LoadedBenchmark.resolve(protocol, name)
    catalog = build_catalog(loaded_benchmark.benchmark.data, loaded_benchmark.benchmark.pool_data)
    return loaded_benchmark.protocol.split(catalog, 0), catalog.labels


# Labeled images, the rarest class's, and the pool, as CCL's split code counts them.
LONG_TAILED_COUNTS = {
    "cifar10-lt100-500": (1236, 5, 9922),
    "cifar10-lt100-1500": (3720, 15, 7443),
    "cifar10-lt150-500": (1162, 3, 9329),
    "cifar10-lt150-1500": (3496, 10, 6996),
    "cifar10-lt100-500-reversed": (1236, 5, 9922),
    "cifar10-lt100-1500-reversed": (3720, 15, 7443),
    "cifar10-lt100-500-uniform": (1236, 5, 40_000),
    "cifar10-lt100-1500-uniform": (3720, 15, 30_000),
    "cifar100-lt10-50": (1911, 5, 15_651),
    "cifar100-lt10-150": (5835, 15, 11_720),
    "cifar100-lt20-50": (1545, 2, 12_719),
    "cifar100-lt20-150": (4741, 7, 9527),
    "stl10-lt10-150": (609, 15, 100_000),
    "stl10-lt10-450": (1835, 45, 100_000),
    "stl10-lt20-150": (507, 7, 100_000),
    "stl10-lt20-450": (1528, 22, 100_000),
    "imagenet127-32px": (1270, 10, 11_430),
    "imagenet127-64px": (1270, 10, 11_430),
}
# Labeled images, the pool, and known and novel classes.
BALANCED_COUNTS = {
    ("ssl", "cifar10-40"): (40, 49_960, 10, 0),
    ("ssl", "cifar10-250"): (250, 49_750, 10, 0),
    ("ssl", "cifar10-4000"): (4000, 46_000, 10, 0),
    ("ssl", "cifar100-100"): (100, 49_900, 100, 0),
    ("ssl", "cifar100-400"): (400, 49_600, 100, 0),
    ("ssl", "cifar100-2500"): (2500, 47_500, 100, 0),
    ("ssl", "cifar100-10000"): (10_000, 40_000, 100, 0),
    ("ssl", "stl10-1000"): (1000, 104_000, 10, 0),
    ("ssl", "stl10-labeled-1000"): (1000, 4000, 10, 0),
    ("ssl", "imagenet-2pct"): (2000, 98_000, 1000, 0),
    ("ssl", "imagenet-10pct"): (10_000, 90_000, 1000, 0),
    ("ossl", "cifar10-cifar100"): (1000, 60_000, 10, 0),
    ("ossl", "imagenet30"): (1300, 37_700, 20, 0),
    ("ossl", "imagenet100"): (6500, 123_500, 50, 0),
    ("owssl", "cifar10-half"): (12_500, 37_500, 5, 5),
    ("owssl", "cifar10-16shot"): (80, 49_920, 5, 5),
    ("owssl", "cifar100-half"): (12_500, 37_500, 50, 50),
    ("owssl", "cifar100-16shot"): (800, 49_200, 50, 50),
    ("owssl", "imagenet100-half"): (32_500, 97_500, 50, 50),
    ("owssl", "imagenet100-16shot"): (800, 129_200, 50, 50),
    ("owssl", "tiny-imagenet-half"): (25_000, 75_000, 100, 100),
    ("owssl", "imagenet100-gcd-half"): (32_500, 97_500, 50, 50),
    ("owssl", "flowers102-half"): (1530, 4590, 51, 51),
    ("owssl", "cub-half"): (1500, 4500, 100, 100),
    ("owssl", "cars-half"): (1960, 5880, 98, 98),
}


@pytest.mark.parametrize("name", LONG_TAILED_COUNTS)
def test_long_tailed_counts(name):
    split, labels = create_split("ltssl", name)
    labeled = np.bincount(labels[split.labeled])
    assert (labeled.sum(), labeled[-1], len(split.unlabeled)) == LONG_TAILED_COUNTS[name]
    if name.startswith("cifar"):
        pool = np.bincount(labels[split.unlabeled])
        assert np.sign(pool[-1] - pool[0]) == {"reversed": 1, "uniform": 0}.get(name.split("-")[-1], -1)


@pytest.mark.parametrize(("protocol", "name"), BALANCED_COUNTS)
def test_balanced_counts(protocol, name):
    split, _ = create_split(protocol, name)
    assert (
        tuple(map(len, (split.labeled, split.unlabeled, split.known, split.novel))) == BALANCED_COUNTS[protocol, name]
    )
    scores_pool = name in ("imagenet100-gcd-half", "flowers102-half", "cub-half", "cars-half")
    assert split.score_pool == scores_pool
    assert (registry.find_entry("benchmarks", name, protocol).item.headline == "gcd_all") == scores_pool


def test_every_benchmark_is_counted_and_documented():
    names = {(benchmark.protocol, benchmark.name) for benchmark in SHIPPED_BENCHMARKS if benchmark.data != "digits"}
    assert names == set(BALANCED_COUNTS) | {("ltssl", name) for name in LONG_TAILED_COUNTS}
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text("utf-8")
    assert [name for _, name in names if f"`{name}`" not in page] == []


def test_only_verified_datasets_are_pinned():
    for benchmark in SHIPPED_BENCHMARKS:
        assert len(set(benchmark.fingerprints)) == (3 if benchmark.data in PINNED_DATASETS else 0), benchmark.name


def test_imagenet127_sizes_are_pixel_variants():
    assert [LoadedBenchmark.resolve("ltssl", f"imagenet127-{size}px").variant.image_size for size in (32, 64)] == [
        32,
        64,
    ]


@pytest.mark.parametrize("protocol", ["ssl", "ossl", "owssl", "ltssl"])
def test_digits_matches_pinned_fingerprints(protocol):
    loaded_benchmark = LoadedBenchmark.resolve(protocol, "digits")
    assert (
        tuple(loaded_benchmark.create_split(seed).summary.fingerprint for seed in range(3))
        == loaded_benchmark.benchmark.fingerprints
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "directory"), [("cifar10",) * 2, ("cifar100",) * 2, ("stl10-labeled", "stl10")])
def test_full_datasets_match_pinned_fingerprints(run_cli, use_full_datasets, name, directory):
    use_full_datasets(directory)
    assert run_cli("data verify", name).out.endswith("pinned fingerprints match.\n")
