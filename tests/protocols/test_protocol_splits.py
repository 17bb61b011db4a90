import numpy as np
import pytest

import harness
from harness_protocols.ltssl import LongTailed, compute_tail_counts
from harness_protocols.ossl import OpenSet
from harness_protocols.owssl import OpenWorld
from harness_protocols.ssl import Standard
from support import write_image_directory

PROTOCOLS = [Standard, OpenSet, OpenWorld, LongTailed]


def build_random_catalog(seed, class_count=None, class_size=None):
    """Classes of unequal size, a test part, an unlabeled part, and some duplicate images."""
    generator = np.random.default_rng(seed)
    class_count = class_count or int(generator.integers(3, 9))
    sizes = [class_size] * class_count if class_size else generator.integers(40, 80, class_count)
    labels = np.r_[
        np.repeat(np.arange(class_count), sizes),
        np.tile(np.arange(class_count), 5),
        np.full(0 if class_size else 7, -1),
    ]
    ids = generator.integers(256, size=(len(labels), 16), dtype=np.uint8)
    ids[1], ids[50] = ids[0], ids[2]
    train, test, extra = np.split(np.arange(len(labels)), [sum(sizes), sum(sizes) + 5 * class_count])
    return harness.Catalog(tuple("abcdefghij"[:class_count]), ids, labels, train, test, extra)


def create_split(protocol, catalog, seed=0, **settings):
    return protocol(protocol.Config(**settings)).split(catalog, seed)


def count_by_class(catalog, indices):
    return np.bincount(catalog.labels[indices] + 1, minlength=len(catalog.classes) + 1)[1:].tolist()


def compute_fingerprint(catalog, split):
    return catalog.compute_fingerprint(catalog.classes, catalog.labels, [split.labeled, split.unlabeled, split.test])


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("seed", range(8))
class TestAnyCatalog:
    def test_roles_are_disjoint_and_test_images_are_held_out(self, protocol, seed):
        catalog = build_random_catalog(seed)
        split = create_split(protocol, catalog, seed, shots=10)
        used = np.r_[split.labeled, split.unlabeled, split.test]
        assert len(set(used)) == len(used)
        assert set(split.labeled) <= set(catalog.train)
        assert set(split.test) <= set(catalog.test)
        assert not set(split.unlabeled) & set(catalog.test)

    def test_counts_are_exact(self, protocol, seed):
        catalog = build_random_catalog(seed)
        class_count = len(catalog.classes)
        known_count = class_count if protocol is Standard else (class_count + 1) // 2
        expected = (
            compute_tail_counts(10, 10, class_count)
            if protocol is LongTailed
            else [10] * known_count + [0] * (class_count - known_count)
        )
        split = create_split(protocol, catalog, seed, shots=10)
        assert count_by_class(catalog, split.labeled) == expected
        if protocol is not LongTailed:
            assert len(split.unlabeled) == len(catalog.train) + len(catalog.extra) - sum(expected)

    def test_smaller_budgets_nest_in_larger_ones(self, protocol, seed):
        catalog = build_random_catalog(seed)
        small, large = (create_split(protocol, catalog, seed, shots=shots).labeled for shots in (10, 25))
        assert set(small) < set(large)

    def test_split_depends_on_seed_but_not_file_order(self, protocol, seed):
        catalog = build_random_catalog(seed)
        order = np.random.default_rng(seed).permutation(len(catalog.ids))
        parts = (np.sort(np.argsort(order)[part]) for part in (catalog.train, catalog.test, catalog.extra))
        reordered = harness.Catalog(catalog.classes, catalog.ids[order], catalog.labels[order], *parts)
        expected = compute_fingerprint(catalog, create_split(protocol, catalog, seed, shots=10))
        assert compute_fingerprint(reordered, create_split(protocol, reordered, seed, shots=10)) == expected
        assert compute_fingerprint(catalog, create_split(protocol, catalog, seed + 1, shots=10)) != expected


def test_fingerprint_covers_content_label_role_and_class_order():
    catalog = build_random_catalog(0)
    roles = [catalog.train[:5], catalog.train[5:], catalog.test]
    other_ids, other_labels = catalog.ids.copy(), catalog.labels.copy()
    other_ids[9, 15] ^= 1
    other_labels[9] += 1
    altered = harness.Catalog(catalog.classes, other_ids, catalog.labels, catalog.train, catalog.test)
    fingerprints = {
        catalog.compute_fingerprint(catalog.classes, catalog.labels, roles),
        altered.compute_fingerprint(catalog.classes, catalog.labels, roles),
        catalog.compute_fingerprint(catalog.classes, other_labels, roles),
        catalog.compute_fingerprint(
            catalog.classes, catalog.labels, [catalog.train[:6], catalog.train[6:], catalog.test]
        ),
        catalog.compute_fingerprint(catalog.classes[::-1], catalog.labels, roles),
    }
    assert len(fingerprints) == 5


def test_sampling_is_approximately_uniform():
    catalog = build_random_catalog(0, class_count=3, class_size=20)
    labeled = np.concatenate([create_split(Standard, catalog, seed, shots=5).labeled for seed in range(400)])
    assert 60 < np.bincount(labeled).min() <= np.bincount(labeled).max() < 140


def test_open_set_tests_known_classes_only_and_open_world_all():
    catalog = build_random_catalog(1, class_count=4, class_size=21)
    open_set = create_split(OpenSet, catalog, shots=2, known=["d", 1])
    assert (open_set.known, count_by_class(catalog, open_set.test)) == ([1, 3], [0, 5, 0, 5])
    assert count_by_class(catalog, open_set.unlabeled) == [21, 19, 21, 19]
    open_world = create_split(OpenWorld, catalog, share=0.5, known=1)
    assert (open_world.known, open_world.novel) == ([0], [1, 2, 3])
    assert (count_by_class(catalog, open_world.labeled), count_by_class(catalog, open_world.test)) == (
        [10, 0, 0, 0],
        [5] * 4,
    )


def test_long_tail_counts():
    assert compute_tail_counts(500, 100, 10) == [500, 299, 179, 107, 64, 38, 23, 13, 8, 5]
    assert compute_tail_counts(1000, 1000, 4) == [1000, 100, 10, 1]
    assert compute_tail_counts(49, 49, 3) == [49, 7, 1]


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pool_head": 40}, [40, 20, 10]),
        ({"pool_head": 40, "pool": "reversed"}, [10, 20, 40]),
        ({"pool_head": 40, "pool": "uniform"}, [40, 40, 40]),
        ({"pool_head": 99, "pool": "uniform"}, [52, 52, 52]),
        ({}, [52, 26, 13]),
        ({"pool": "reversed"}, [14, 29, 58]),
    ],
)
def test_long_tailed_pools(settings, pool):
    catalog = build_random_catalog(0, class_count=3, class_size=60)
    split = create_split(LongTailed, catalog, shots=8, gamma=4, **settings)
    assert (count_by_class(catalog, split.labeled), count_by_class(catalog, split.unlabeled)) == ([8, 4, 2], pool)


@pytest.mark.parametrize(
    ("protocol", "settings", "message"),
    [
        (Standard, {"shots": 61}, "'a' has 60 training images"),
        (LongTailed, {"shots": 8, "pool_head": 53}, "'a' has 60 training images"),
        (LongTailed, {"shots": 8, "gamma": 9}, "leaves the last class no label"),
        (OpenWorld, {"shots": 1, "known": 3}, "needs a novel class"),
        (OpenSet, {"shots": 1, "known": 4}, "do not include 3"),
        (OpenSet, {"shots": 1, "known": ["a", "z"]}, "do not include 'z'"),
    ],
)
def test_impossible_splits_raise_input_error(protocol, settings, message):
    with pytest.raises(harness.InputError, match=message):
        create_split(protocol, build_random_catalog(0, class_count=3, class_size=60), **settings)


@pytest.mark.parametrize("setting", ["shots", "pool_head"])
def test_count_that_overflows_float_is_rejected(run_cli, tmp_path, setting):
    dataset_directory = write_image_directory(tmp_path / "data", ["cat", "dog"], 8)
    outcome = run_cli(f"split --protocol ltssl --split {setting}={10**400} --data", dataset_directory)
    assert outcome.code == 2
    assert setting in outcome.err


@pytest.mark.parametrize(
    ("protocol", "labeled", "test"),
    [
        ("ssl", [4] * 10, [50] * 10),
        ("ossl", [4] * 6 + [0] * 4, [50] * 6 + [0] * 4),
        ("owssl", [64, 66, 63, 66, 65, 0, 0, 0, 0, 0], [50] * 10),
        ("ltssl", [20, 15, 11, 9, 7, 5, 4, 3, 2, 2], [50] * 10),
    ],
)
def test_digits_benchmarks(run_cli, protocol, labeled, test):
    summary = run_cli("split --json --protocol", protocol).json
    assert summary["classes"] == list("0123456789")
    assert (summary["per_class"]["labeled"], summary["per_class"]["test"]) == (labeled, test)
    assert sum(summary["counts"].values()) + summary["left_out"] == 1797


def test_export_has_the_same_test_images_for_every_seed(run_cli, tmp_path):
    def export_rows(seed, role):
        assert run_cli(f"split --protocol ssl --seed {seed} --export ids.csv").code == 0
        return {line for line in (tmp_path / "ids.csv").read_text().splitlines() if f",{role}," in line}

    assert export_rows(0, "test") == export_rows(1, "test")
    assert len(export_rows(0, "labeled")) == 40
    assert export_rows(0, "labeled") != export_rows(1, "labeled")
    (tmp_path / "ids.csv").write_text("my labels")
    assert run_cli("split --protocol ssl --export ids.csv").code == 2
    assert (tmp_path / "ids.csv").read_text() == "my labels"
