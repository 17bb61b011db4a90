"""Parquet files and the Hugging Face hub. No request is made: `load_dataset` is replaced."""

import shutil

import pytest

from data_copies import (  # noqa: F401
    build_hub_table,
    isolate_data_directory,
    list_labeled_files,
    load_test_dataset,
    make_photo,
    save_image,
    write_cifar,
    write_parquet,
)
from harness.data.datasets.cifar import Cifar10
from harness.data.readers import hub
from harness.runner.splits import LoadedBenchmark
from support import write_image_directory

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("data_directory")
SPLIT = "split --protocol ssl --shots 2 --json --data"


@pytest.fixture
def tree(tmp_path):
    for seed, part in enumerate(["train", "test"]):
        write_image_directory(tmp_path / "tree" / part, ["007", "NA", "cat"], 4, seed=seed)
        save_image(make_photo(200, 150, seed), tmp_path / "tree" / part / "cat/photo.jpg")
    return tmp_path / "tree"


def build_untyped_table(directory, label=lambda name: name):
    """Without the features that the hub's writer adds."""
    rows = [
        {"image": {"bytes": file.read_bytes()}, "label": label(name)} for file, name in list_labeled_files(directory)
    ]
    return datasets.Dataset.from_list(rows)


def test_directory_archive_and_parquet_have_equal_fingerprints(run_cli, samples_directory, tmp_path, monkeypatch):
    tree = samples_directory / "cifar10-sample"
    official = write_cifar(tree, tmp_path / "unpacked")
    shutil.make_archive(tmp_path / "packed/cifar-10-python", "gztar", official.parent)
    (tmp_path / "directories").mkdir()
    (tmp_path / "directories/cifar10").symlink_to(tree)
    fingerprints = [
        run_cli(SPLIT, data).json["fingerprint"] for data in (tree, write_parquet(tree, tmp_path / "parquet"))
    ]
    for directory_name in ("directories", "packed", "unpacked"):
        monkeypatch.setenv("HARNESS_DATA", str(tmp_path / directory_name))
        fingerprints.append(LoadedBenchmark.resolve("ssl", data=Cifar10(), shots=2).create_split(0).summary.fingerprint)
    assert len(set(fingerprints)) == 1


def test_parquet_file_equals_directory_for_any_label_order(run_cli, tree, tmp_path):
    expected = run_cli(SPLIT, tree / "train").json["fingerprint"]
    build_hub_table(tree / "train", ["cat", "NA", "007"]).to_parquet(tmp_path / "test.parquet")
    build_untyped_table(tree / "train").to_parquet(tmp_path / "untyped.parquet")
    (tmp_path / "untyped.parquet").rename(tmp_path / "untyped[1].parquet")
    for name in ("test.parquet", "untyped[1].parquet", "test.parquet@jpeg75"):
        assert run_cli(SPLIT, name).json["fingerprint"] == expected


def test_shards_validation_and_unlabeled_rows_equal_directory(run_cli, tree, tmp_path):
    pool = write_image_directory(tree / "unlabeled", ["any"], 3, seed=5)
    for shard in range(2):
        build_hub_table(tree / "train").shard(2, shard).to_parquet(tmp_path / f"copy/train/{shard}.parquet")
    build_untyped_table(pool, lambda _: None).to_parquet(tmp_path / "copy/train/2.parquet")
    build_hub_table(tree / "test").to_parquet(tmp_path / "copy/validation/0.parquet")
    unlabeled_test_directory = write_image_directory(tmp_path / "hidden", ["any"], 2, seed=6)
    build_untyped_table(unlabeled_test_directory, lambda _: -1).to_parquet(tmp_path / "copy/test/0.parquet")
    outcome = run_cli(SPLIT, "copy")
    assert outcome.json["fingerprint"] == run_cli(SPLIT, tree).json["fingerprint"]
    assert "2 test images" in outcome.err


def test_changed_file_is_read_again(run_cli, tree, tmp_path):
    for part in ("train", "test"):
        build_hub_table(tree / part).to_parquet(tmp_path / "a.parquet")
        assert run_cli(SPLIT, "a.parquet").json["fingerprint"] == run_cli(SPLIT, tree / part).json["fingerprint"]


def test_parquet_metadata_beside_class_directories_is_ignored(run_cli, tree):
    before = run_cli(SPLIT, tree).json
    (tree / "metadata.parquet").touch()
    assert run_cli(SPLIT, tree).json == before


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        (lambda table: table.remove_columns("image"), "is the image: label"),
        (lambda table: table.rename_column("label", "caption"), "is the label: image, caption"),
        (lambda table: table.map(lambda row: {"labels": [1, 2]}, remove_columns="label"), "one class name or number"),
        (lambda table: table.map(lambda row: {"image": {"bytes": b"text"}}), "image 0 is not an image"),
        (None, "cannot be read as Parquet"),
    ],
)
def test_unusable_file_is_explained(run_cli, tree, tmp_path, change, expected_text):
    file = tmp_path / "a.parquet"
    change(build_untyped_table(tree / "train")).to_parquet(file) if change else file.write_text(
        "version https://git-lfs"
    )
    outcome = run_cli(SPLIT, file)
    assert (outcome.code, expected_text in outcome.err) == (2, True)


def test_hub_dataset_is_requested_once(run_cli, tree, monkeypatch):
    requests = []

    def load_dataset(*address):
        requests.append(address)
        return datasets.DatasetDict({part: build_hub_table(tree / part) for part in ("train", "test")})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    expected = run_cli(SPLIT, tree).json["fingerprint"]
    for address in ("hf:me/pets", "hf:me/pets", "hf:me/pets@jpeg75", "hf:me/pets:small"):
        assert run_cli(SPLIT, address).json["fingerprint"] == expected
    assert requests == [("me/pets", None), ("me/pets", "small")]


@pytest.mark.parametrize(
    ("error", "code", "expected_text"),
    [
        (datasets.exceptions.DatasetNotFoundError("doesn't exist"), 2, "doesn't exist"),
        (ConnectionError("Couldn't reach\nthe Hub"), 1, "give their directory to --data"),
    ],
)
def test_hub_failure_is_one_line(run_cli, monkeypatch, error, code, expected_text):
    def load_dataset(*_):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    outcome = run_cli(SPLIT, "hf:me/pets")
    assert (outcome.code, expected_text in outcome.err, outcome.err.count("\n")) == (code, True, 1)


def test_missing_extra_gets_the_install_command(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "find_spec", lambda _: None)
    (tmp_path / "a.parquet").touch()
    outcome = run_cli(SPLIT, "a.parquet")
    assert (outcome.code, "pip install '.[hub]'" in outcome.err) == (2, True)
