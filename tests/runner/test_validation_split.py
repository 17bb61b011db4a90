"""`--validate`, and the count of tuning trials."""

import csv
import json
import shutil

import numpy as np
import pytest

import harness
from harness.data.loaded_dataset import LoadedDataset
from harness.results.record_checks import read_verified_record
from harness.runner.splits import LoadedBenchmark
from harness.runner.validation_split import create_validation_split
from support import NearestMean, write_image_directory

PROTOCOLS = ["ssl", "ossl", "owssl", "ltssl"]
CLASSES = ["ant", "bee", "cow", "doe"]


class Tunable(NearestMean):
    name = "tunable"

    class Config(harness.Config):
        threshold: float = 0.5


def build_catalog(class_sizes, groups=None, ids=None):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    ids = np.random.default_rng(0).integers(256, size=(len(labels), 16), dtype=np.uint8) if ids is None else ids
    indices = np.arange(len(labels))
    return harness.Catalog(tuple(CLASSES[: len(class_sizes)]), ids, labels, indices, indices[:0], groups=groups)


def hold_out(catalog, shots=1, seed=0):
    labeled = np.concatenate([indices[:shots] for indices in catalog.by_class(seed)])
    pool, known = np.setdiff1d(catalog.train, labeled), range(len(catalog.classes))
    split = harness.Split(labeled=labeled, unlabeled=pool, test=catalog.test, known=known)
    return create_validation_split(catalog, split, seed, is_balanced=False)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_validation_keeps_the_labeled_set_and_holds_out_training_images(protocol):
    loaded_benchmark = LoadedBenchmark.resolve(protocol, validate=True)
    catalog, test_split = loaded_benchmark.data.catalog, LoadedBenchmark.resolve(protocol).create_split(1).split
    split = loaded_benchmark.create_split(1).split
    held_out = np.r_[split.test, split.outliers]
    assert np.array_equal(split.labeled, test_split.labeled)
    assert set(held_out) <= set(catalog.train) - set(split.labeled)
    assert set(split.unlabeled) == set(test_split.unlabeled) - set(held_out)
    scored_classes = [*split.known, *split.novel]
    assert np.bincount(catalog.labels[split.test]).tolist() == [25] * len(scored_classes)
    assert set(catalog.labels[split.outliers]) == set(range(10)) - set(scored_classes)


def test_long_tail_loses_pool_images_only_where_none_are_unused():
    test_counts, validation_counts = (
        LoadedBenchmark.resolve("ltssl", validate=validate).create_split(0).summary.per_class["unlabeled"]
        for validate in (False, True)
    )
    # The head class has 128 images: 20 labeled, 100 in the pool, and 8 unused.
    assert validation_counts == [100 - (25 - 8), *test_counts[1:]]


@pytest.mark.parametrize(
    ("class_sizes", "expected_counts"),
    [
        ([20, 20], [5, 5]),
        ([200, 200], [25, 25]),
        ([5000, 5000], [500, 500]),
        ([2000, 200, 4], [200, 20, 1]),
    ],
)
def test_held_out_counts_follow_the_training_part(class_sizes, expected_counts):
    catalog = build_catalog(class_sizes)
    assert np.bincount(catalog.labels[hold_out(catalog).test]).tolist() == expected_counts


def test_at_most_half_of_a_pool_is_held_out():
    catalog = build_catalog([20, 20])
    split = hold_out(catalog, shots=16)
    assert [np.bincount(catalog.labels[indices]).tolist() for indices in (split.test, split.unlabeled)] == [[2, 2]] * 2


@pytest.mark.parametrize("kind", ["groups", "copies", "large groups"])
def test_held_out_images_share_no_group_with_other_roles(kind):
    groups = np.arange(120) % 4 if kind == "large groups" else np.arange(120) // 3
    ids = np.random.default_rng(0).integers(256, size=(40, 16), dtype=np.uint8)[groups]
    catalog = build_catalog([60, 60], **({"ids": ids} if kind == "copies" else {"groups": groups}))
    for seed in range(5):
        split = hold_out(catalog, seed=seed)
        assert not set(groups[split.test]) & set(groups[np.r_[split.labeled, split.unlabeled]])
        assert np.bincount(catalog.labels[split.test]).tolist() == [15, 15]


def test_held_out_images_are_independent_of_file_order():
    catalog = build_catalog([30, 30], groups=np.arange(60) // 2)
    order = np.random.default_rng(0).permutation(60)
    reordered = harness.Catalog(
        catalog.classes, catalog.ids[order], catalog.labels[order], catalog.train, catalog.test, groups=order // 2
    )
    assert set(order[hold_out(reordered).test]) == set(hold_out(catalog).test)


@pytest.mark.parametrize(
    ("catalog", "shots", "message"),
    [
        (build_catalog([20, 4]), 4, "class 'bee': of its 4 training images, 4 are labeled. Use fewer labels"),
        (build_catalog([20, 5]), 4, "4 are labeled, and holding out any other would leave a class without pool"),
        (build_catalog([9, 9], groups=np.arange(18).clip(max=9)), 1, "8 share a group with a labeled image"),
    ],
)
def test_class_with_too_few_images_is_an_input_error(catalog, shots, message):
    with pytest.raises(harness.InputError, match=message):
        hold_out(catalog, shots)


@pytest.fixture(scope="module")
def data_directories(tmp_path_factory):
    """Two data sets with one training part, whose test parts differ in pixels and class counts."""
    root = tmp_path_factory.mktemp("validation")
    write_image_directory(root / "a" / "data" / "train", CLASSES, 20)
    shutil.copytree(root / "a", root / "b")
    write_image_directory(root / "a" / "data" / "test", CLASSES, 30, seed=1)
    write_image_directory(root / "b" / "data" / "test", CLASSES[::-1], [45, 5, 50, 20], seed=2)
    return root / "a" / "data", root / "b" / "data"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_validation_record_is_independent_of_the_test_part(protocol, data_directories, tmp_path, monkeypatch):
    class Spy(NearestMean):
        def fit(self, task):
            received_pixels.append(task.labeled.pixels().tolist())
            super().fit(task)

    received_pixels, loaded_test_counts, select_images = [], [], LoadedDataset.select_images

    def count_test_images(self, indices, device):
        loaded_test_counts.append(np.isin(indices, self.catalog.test).sum())
        return select_images(self, indices, device)

    monkeypatch.setattr(LoadedDataset, "select_images", count_test_images)
    split = {"score_pool": True} if protocol == "owssl" else {}
    [first], [second] = (
        harness.evaluate(protocol, Spy, data=data, split=split, validate=True, seed=0, results=tmp_path / str(index))
        for index, data in enumerate(data_directories)
    )
    assert set(loaded_test_counts) == {0}
    assert received_pixels[0] == received_pixels[1]
    assert (first.key, first.split, first.metrics) == (second.key, second.split, second.metrics)
    assert first.confusions == second.confusions


def test_pool_metrics_are_computed_from_the_held_out_images(tmp_path):
    [record] = harness.evaluate("owssl", NearestMean, validate=True, seed=0, results=tmp_path)
    assert record.confusions["pool"] == record.confusions["test"]
    assert record.metrics["gcd_all"] == record.metrics["orca_all"]
    assert (record.definition.validation, record.pinned) == (True, False)
    assert read_verified_record(tmp_path / record.file_name) == record


def test_split_command_shows_and_exports_the_validation_images(run_cli, tmp_path):
    result = run_cli("split --protocol ssl --validate --export split.csv")
    assert result.out.split()[:4] == ["class", "labeled", "unlabeled", "validation"]
    roles = [row["role"] for row in csv.DictReader((tmp_path / "split.csv").read_text().splitlines())]
    assert (roles.count("validation"), roles.count("test")) == (250, 0)


def test_rerun_repeats_a_validation_run_with_changed_settings(run_cli, tmp_path):
    options = "--protocol owssl --shots 3 --split score_pool=false --validate --seed 0 --json"
    [record] = run_cli("evaluate --method supervised --set steps=1", options).json
    [path] = (tmp_path / "results").glob("*.json")
    assert run_cli("rerun", path, "--results again").code == 0
    [repeated] = harness.read_records(tmp_path / "again")
    assert (repeated.file_name, repeated.metrics) == (path.name, record["metrics"])


@pytest.fixture
def evaluate_threshold(tmp_path):
    def evaluate(threshold, **options):
        options = {"seed": 0, "results": tmp_path} | options
        return harness.evaluate("ssl", Tunable, settings={"threshold": threshold}, **options)[0]

    return evaluate


def test_test_run_counts_the_distinct_settings_that_were_validated(evaluate_threshold):
    evaluate_threshold(0.9, validate=True, seed=[0, 1])
    evaluate_threshold("0.90", validate=True)
    assert evaluate_threshold(0.9).tuning_trials is None, "one setting is no search"
    evaluate_threshold(0.8, validate=True)
    assert evaluate_threshold(0.7, validate=True).tuning_trials is None
    assert evaluate_threshold("0.8", seed=2).tuning_trials == 3
    assert evaluate_threshold(0.6).tuning_trials is None
    assert evaluate_threshold(0.8, shots=2).tuning_trials is None


def test_finished_record_gains_the_count_and_no_other_change(evaluate_threshold, tmp_path):
    path = tmp_path / evaluate_threshold(0.9).file_name
    original_fields = json.loads(path.read_text())
    for threshold in (0.8, 0.9):
        evaluate_threshold(threshold, validate=True)
    for declared_count, expected_count in [(None, 2), (1, 2), (40, 40), (None, 40)]:
        assert evaluate_threshold(0.9, tuning_trials=declared_count).tuning_trials == expected_count
        assert json.loads(path.read_text()) == original_fields | {"tuning_trials": expected_count}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tuning-trials 0", "at least 1"),
        ("--tuning-trials 5 --validate", "cannot be combined with --validate"),
        ("--tuning-trials 5 --method fixmatch", "describes one method"),
    ],
)
def test_invalid_tuning_trials_exit_2(run_cli, options, message):
    result = run_cli("evaluate --protocol ssl --method supervised", options)
    assert (result.code, message in result.err) == (2, True)
