"""Directory layouts other than the documented default, the cache key, and class-names files."""

import os
import shutil

import pytest

import harness
from data_copies import load_test_dataset, make_photo, save_image
from harness.data.readers.class_names import read_class_names
from support import write_image_directory

SPLIT = "split --protocol ssl --shots 2 --json --data"


def copy_tree(source, target, pattern, train="train", test="test"):
    """Copy `<part>/<class>/<file>` to `pattern`."""
    for file in source.glob("*/*/*"):
        part = {"train": train, "test": test}[file.parts[-3]]
        path = target / pattern.format(part=part, label=file.parent.name) / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, path)


@pytest.fixture
def reference(tmp_path):
    write_image_directory(tmp_path / "reference/train", ["cat", "train"], 4)
    write_image_directory(tmp_path / "reference/test", ["cat", "train"], 3, seed=1)
    return tmp_path / "reference"


@pytest.mark.parametrize(
    ("pattern", "train", "test"),
    [
        ("{label}/{part}", "train", "test"),
        ("{label}/{part}/2024", "Training", "val"),
        ("{label}/{part}", "train_images", "test_images"),
        ("{label}/{part}", "seg_train", "seg_test"),
        ("{label}/{part}", "train", "val_small"),
        ("{label}/{part}", "train", "eval"),
        ("{part}/{label}", "train", "hold-out"),
        ("{part}/{label}", "training_set", "test_set"),
        ("{part}/{label}", "TrainData", "Validation Data"),
        ("{part}/{label}", "train2017", "val2017"),
        ("{part}/{part}/{label}", "seg_train", "seg_test"),
    ],
)
def test_part_directories_define_the_split(run_cli, tmp_path, reference, pattern, train, test):
    copy_tree(reference, tmp_path / "data", pattern, train, test)
    outcome = run_cli(SPLIT, "data")
    assert outcome.json["fingerprint"] == run_cli(SPLIT, reference).json["fingerprint"]
    assert "Warning" not in outcome.err


@pytest.mark.parametrize(
    "directories",
    [
        ["bus/2024", "test tube", "train"],
        ["invalid", "valid"],
        ["bus", "dev", "train"],
        ["test1", "test2"],
        ["fist", "thumbs"],
        ["A", "B", "a", "b"],
    ],
)
def test_class_names_that_resemble_parts_or_thumbnails_stay_classes(run_cli, tmp_path, directories):
    summary = run_cli(SPLIT, write_image_directory(tmp_path / "data", directories, 4)).json
    assert summary["classes"] == [name.split("/")[0] for name in directories]


def test_loose_test_images_are_not_a_class(run_cli, tmp_path):
    outcome = run_cli(SPLIT, write_image_directory(tmp_path / "data", ["cat", "dog", "test"], 4))
    assert outcome.json["classes"] == ["cat", "dog"]
    assert "4 images, such as" in outcome.err


def test_class_directories_that_differ_in_case_are_one_class(run_cli, reference):
    expected = run_cli(SPLIT, reference).json
    (reference / "test/cat").rename(reference / "test/Cat")
    assert run_cli(SPLIT, reference).json == expected


def test_missing_train_directory_is_named(run_cli, reference):
    shutil.rmtree(reference / "train")
    outcome = run_cli(SPLIT, reference)
    assert (outcome.code, "train/ is missing" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    "name",
    [
        "cat/@eaDir/1.png/SYNOPHOTO_THUMB_M.jpg",
        "@eaDir/cat/a.jpg",
        "#recycle/a.png",
        "cat/Thumbnails/1_small.jpg",
        "cat/thumbs/thumb1.jpg",
    ],
)
def test_thumbnail_and_trash_directories_are_ignored(run_cli, reference, name):
    expected = run_cli(SPLIT, reference).json
    save_image(make_photo(8, 8), reference / "train" / name)
    assert run_cli(SPLIT, reference).json == expected


def test_empty_names_file_is_refused(tmp_path):
    (tmp_path / "names.txt").write_text("# 0 = seal\n")
    with pytest.raises(harness.InputError, match="has no names"):
        read_class_names(tmp_path / "names.txt")


def test_swapping_files_of_equal_size_and_mtime_invalidates_the_cache(run_cli, tmp_path):
    root = write_image_directory(tmp_path / "data", ["cat", "dog"], 4)
    first, second = (
        save_image(make_photo(8, 8, seed), root / name / "a.bmp") for seed, name in enumerate(["cat", "dog"])
    )
    for file in (first, second):
        os.utime(file, (1e9, 1e9))
    before = run_cli(SPLIT, root).json["fingerprint"]
    temporary = first.rename(tmp_path / "a.bmp")
    second.rename(first)
    temporary.rename(second)
    uncached = run_cli(SPLIT, shutil.copytree(root, tmp_path / "copy")).json["fingerprint"]
    assert run_cli(SPLIT, root).json["fingerprint"] == uncached != before


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("0", '0 = "sea lion"', "sea lion"),
        ("0", "'0' = “sea lion”  # a = b", "sea lion"),
        ("0", "# 0 = seal\n0\u00a0=\u00a0sea\u00a0lion\u200b #checked", "sea lion"),
        ("0", '"0 = lion, of the sea"', "lion, of the sea"),
        ("0", "0 = devil's cat # it's rare", "devil's cat"),
        ("0", '0 = "the # sign"', "the # sign"),
        ("#1", "#1 = C# jersey #7", "C# jersey #7"),
        ("=1+1", "=1+1 = two", "two"),
        ("a\u00a0b", "a\u00a0b = two", "two"),
    ],
)
def test_names_file_syntax_is_not_part_of_the_names(tmp_path, name, line, expected):
    root = write_image_directory(tmp_path / "data", [name, "zebra"], 2)
    (tmp_path / "names.txt").write_text(line, "utf-8")
    dataset = harness.Folder(root, names=read_class_names(tmp_path / "names.txt"))
    assert load_test_dataset(dataset).names == (expected, "zebra")
