"""The published sets' loaders, on small copies in the official layouts."""

import hashlib
import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from timm.data import ImageNetInfo
from torchvision.datasets import imagenet

import harness
from data_copies import isolate_data_directory, load_test_dataset, make_photo, save_image, select_images, write_cifar  # noqa: F401
from harness.api import registry
from harness.data.datasets.official import read_class_list
from support import write_image_directory

pytestmark = pytest.mark.usefixtures("data_directory")
STL10 = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]


def build_small_dataset(name, **expected_counts):
    """The data set `name`, with `expected_counts` instead of the published image counts."""
    dataset = registry.find_entry("datasets", name).load()()
    dataset.expected_counts = expected_counts
    return dataset


def write_numbered_image(path, number):
    """A PNG, whatever the suffix of `path`, whose color encodes `number`."""
    return save_image(Image.new("RGB", (6, 4), (number // 256, number % 256, 0)), path, "PNG")


def map_numbers_to_classes(data, part):
    """The number of each image from `write_numbered_image` in a part, and its class."""
    indices = getattr(data.catalog, part)
    pixels = select_images(data, indices).pixels(2)[:, :2, 0, 0].tolist()
    labels = data.catalog.labels[indices]
    return {256 * high + low: data.catalog.classes[label] for (high, low), label in zip(pixels, labels, strict=True)}


def test_cifar100_official_layout_equals_class_directories(data_directory, tmp_path):
    for seed, part in enumerate(["train", "test"]):
        write_image_directory(data_directory / "cifar100" / part, ["apple", "oak_tree"], 3, [(32, 32)], seed)
    from_directories = load_test_dataset("cifar100")
    write_cifar(data_directory / "cifar100", data_directory, is_cifar100=True)
    shutil.rmtree(data_directory / "cifar100")
    official = load_test_dataset("cifar100")
    assert official.names == ("apple", "oak tree")
    for field in ("ids", "labels", "train", "test"):
        assert np.array_equal(getattr(official.catalog, field), getattr(from_directories.catalog, field))


def test_cifar_pickle_runs_no_code(data_directory, tmp_path):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "visited"),)

    (data_directory / "cifar-100-python").mkdir()
    for name in ("meta", "train", "test"):
        (data_directory / "cifar-100-python" / name).write_bytes(pickle.dumps(MaliciousPayload()))
    with pytest.raises(harness.InputError, match=r"calls \w+\.mkdir"):
        load_test_dataset("cifar100")
    assert not (tmp_path / "visited").exists()


def write_stl10(data_directory, binary):
    for start, part in ((0, "train"), (10, "test"), (20, "unlabeled")):
        images = [make_photo(96, 96, start + label) for label in range(10)]
        if binary:
            (data_directory / "stl10_binary").mkdir(exist_ok=True)
            columns_first = b"".join(
                channel.tobytes("F") for image in images for channel in np.dsplit(np.array(image), 3)
            )
            (data_directory / f"stl10_binary/{part}_X.bin").write_bytes(columns_first)
            if part != "unlabeled":
                (data_directory / f"stl10_binary/{part}_y.bin").write_bytes(bytes(range(1, 11)))
        else:
            for image, name in zip(images, STL10, strict=True):
                save_image(image, data_directory / "stl10" / part / name / "0.bmp")


def test_stl10_binary_files_equal_class_directories(data_directory):
    write_stl10(data_directory, binary=False)
    from_directories = load_test_dataset(build_small_dataset("stl10", train=10, test=10, unlabeled=10)).catalog
    assert len(load_test_dataset(build_small_dataset("stl10-labeled", train=10, test=10)).catalog.ids) == 20
    shutil.rmtree(data_directory / "stl10")
    write_stl10(data_directory, binary=True)
    official = load_test_dataset(build_small_dataset("stl10", train=10, test=10, unlabeled=10)).catalog
    assert (list(official.classes), len(official.extra)) == (STL10, 10)
    for field in ("ids", "labels", "train", "test", "extra"):
        assert np.array_equal(getattr(official, field), getattr(from_directories, field))
    assert len(load_test_dataset(build_small_dataset("stl10-labeled", train=10, test=10)).catalog.ids) == 20


@pytest.mark.parametrize("binary", [False, True])
def test_stl10_refuses_to_run_with_a_smaller_pool(data_directory, binary):
    write_stl10(data_directory, binary)
    stl10 = build_small_dataset("stl10", train=10, test=10, unlabeled=100_000)
    with pytest.raises(harness.InputError, match=r"has 10 unlabeled images, and stl10 has 100,000"):
        load_test_dataset(stl10)
    if binary:
        (data_directory / "stl10_binary/unlabeled_X.bin").unlink()
    else:
        shutil.rmtree(data_directory / "stl10/unlabeled")
    with pytest.raises(harness.InputError, match=r"has 0 unlabeled images.*stl10_binary\.tar\.gz.*stl10-labeled-1000"):
        load_test_dataset(build_small_dataset("stl10", train=10, test=10, unlabeled=100_000))


def test_truncated_binary_file_is_reported(data_directory):
    write_stl10(data_directory, binary=True)
    os.truncate(data_directory / "stl10_binary/test_X.bin", 50_000)
    with pytest.raises(harness.InputError, match="stl10_binary is damaged"):
        load_test_dataset(build_small_dataset("stl10-labeled", train=10, test=10))


@pytest.fixture(scope="module")
def imagenet_tree(tmp_path_factory):
    root, ids = tmp_path_factory.mktemp("imagenet"), ImageNetInfo().label_names()
    for number, name in enumerate(ids):
        write_numbered_image(root / "train" / name / f"{name}_1.JPEG", number)
        write_numbered_image(root / "val" / name / f"ILSVRC2012_val_{number}.JPEG", 1000 + number)
    return root, ids


@pytest.mark.parametrize(
    ("name", "count", "first_numbers", "first_name"),
    [
        ("imagenet", 1000, [0, 1, 2, 3, 4], "tench"),
        ("imagenet100", 100, [15, 20, 37, 65, 67], "American robin"),
        ("imagenet100-gcd", 100, [1, 14, 27, 31, 45], "goldfish"),
    ],
)
def test_imagenet_subsets_select_their_classes(data_directory, imagenet_tree, name, count, first_numbers, first_name):
    root, ids = imagenet_tree
    (data_directory / "imagenet").symlink_to(root)
    data = load_test_dataset(build_small_dataset(name, train=count, test=count))
    train = map_numbers_to_classes(data, "train")
    assert sorted(train)[:5] == first_numbers
    assert train == {number: ids[number] for number in train}
    assert map_numbers_to_classes(data, "test") == {1000 + number: class_name for number, class_name in train.items()}
    assert (list(data.catalog.classes), data.names[0]) == (sorted(train.values()), first_name)


def test_gcd_class_list_matches_its_sampling_rule(imagenet_tree):
    class_indices = np.sort(np.random.RandomState(0).choice(1000, 100, replace=False))
    assert read_class_list("imagenet100-gcd.txt") == [imagenet_tree[1][number] for number in class_indices]


def test_imagenet127_merges_classes(data_directory, imagenet_tree):
    (data_directory / "imagenet").symlink_to(imagenet_tree[0])
    data = load_test_dataset(build_small_dataset("imagenet127", train=1000, test=1000), "@32px")
    names = dict(zip(data.catalog.classes, data.names, strict=True))
    merged = {number: names[class_name] for number, class_name in map_numbers_to_classes(data, "train").items()}
    assert [merged[number] for number in (0, 2, 7, 207, 281)] == ["soft-finned fish", "shark", "bird", *["mammal"] * 2]
    assert len(Counter(merged.values())) == 127
    assert select_images(data).size == 32


def test_incomplete_imagenet_is_refused_before_it_is_decoded(run_cli, data_directory, imagenet_tree):
    (data_directory / "imagenet").symlink_to(imagenet_tree[0])
    outcome = run_cli("split --protocol ssl --benchmark imagenet-10pct")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "has 1,000 train images, and imagenet has 1,281,167" in outcome.err


def test_imagenet_archives_are_unpacked(data_directory, tmp_path, monkeypatch):
    root, ids = data_directory / "imagenet", read_class_list("imagenet100.txt")
    for number, name in enumerate(ids):
        shutil.make_archive(
            tmp_path / "train" / name, "tar", write_numbered_image(tmp_path / name / f"{name}_1.JPEG", number).parent
        )
        write_numbered_image(tmp_path / f"val/ILSVRC2012_val_{number + 1:08}.JPEG", 1000 + number)
    devkit = tmp_path / "devkit/ILSVRC2012_devkit_t12/data"
    devkit.mkdir(parents=True)
    fields = [(key, object) for key in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    savemat(devkit / "meta.mat", {"synsets": np.array([(100 - n, ids[n], "a", "b", 0) for n in range(100)], fields)})
    (devkit / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(f"{100 - n}\n" for n in range(100)))
    for part, (name, _) in list(imagenet.ARCHIVE_META.items()):
        archive_path = shutil.make_archive(
            root / name.split(".")[0], "gztar" if part == "devkit" else "tar", tmp_path / part
        )
        monkeypatch.setitem(
            imagenet.ARCHIVE_META, part, (name, hashlib.md5(Path(archive_path).read_bytes()).hexdigest())
        )
    data = load_test_dataset(build_small_dataset("imagenet100"))
    assert map_numbers_to_classes(data, "train") == dict(enumerate(ids))
    assert map_numbers_to_classes(data, "test") == dict(enumerate(ids, 1000))


@pytest.mark.parametrize("parts", [("one_class_train", "one_class_test/{}/n0"), ("train", "test/{}")])
def test_imagenet30_reads_both_layouts(data_directory, parts):
    classes = read_class_list("imagenet30.txt")
    for number, name in enumerate(classes):
        write_numbered_image(data_directory / "imagenet30" / parts[0] / name / "1.JPEG", number)
        write_numbered_image(data_directory / "imagenet30" / parts[1].format(name) / "1.JPEG", 100 + number)
    data = load_test_dataset(build_small_dataset("imagenet30", train=30, test=30))
    assert map_numbers_to_classes(data, "test") == dict(enumerate(sorted(classes), 100))
    assert data.names[3] == "american alligator"


@pytest.mark.parametrize("official", [True, False])
def test_tiny_imagenet_keeps_the_official_200_classes(data_directory, official):
    root = data_directory / ("tiny-imagenet-200" if official else "tiny-imagenet")
    classes = read_class_list("tiny-imagenet.txt")
    rows = []
    for number, name in enumerate([*classes, "n10148035"]):
        write_numbered_image(root / "train" / name / "images" / f"{name}_0.JPEG", number)
        write_numbered_image(root / "val" / ("images" if official else name) / f"val_{number}.JPEG", 1000 + number)
        rows.append(f"val_{number}.JPEG\t{name}\t0\t32\t44\t62\n")
    if official:
        (root / "val/val_annotations.txt").write_text("".join(rows))
        write_numbered_image(root / "test/images/test_0.JPEG", 2000)
    data = load_test_dataset(build_small_dataset("tiny-imagenet", train=200, test=200))
    assert map_numbers_to_classes(data, "train") == dict(enumerate(classes))
    assert map_numbers_to_classes(data, "test") == dict(enumerate(classes, 1000))
    assert data.names[0] == "goldfish"


@pytest.mark.parametrize("official", [True, False])
def test_cub_reads_parts_and_class_names(data_directory, official):
    root, classes = data_directory / "CUB_200_2011", ["001.Black_footed_Albatross", "002.Laysan_Albatross"]
    for number in range(1, 7):
        part = "train" if number <= 4 else "test"
        write_numbered_image(
            (root / "images" if official else data_directory / "cub" / part) / classes[number % 2] / f"{number}.jpg",
            number,
        )
    if official:
        (root / "classes.txt").write_text(f"1 {classes[0]}\n2 {classes[1]}\n")
        (root / "images.txt").write_text("".join(f"{n} {classes[n % 2]}/{n}.jpg\n" for n in range(1, 7)))
        (root / "image_class_labels.txt").write_text("".join(f"{n} {n % 2 + 1}\n" for n in range(1, 7)))
        (root / "train_test_split.txt").write_text("".join(f"{n} {int(n <= 4)}\n" for n in range(1, 7)))
    data = load_test_dataset(build_small_dataset("cub", train=4, test=2))
    assert map_numbers_to_classes(data, "test") == {5: classes[1], 6: classes[0]}
    assert data.names == ("Black footed Albatross", "Laysan Albatross")


def test_cars_uses_devkit_class_order(data_directory):
    root, classes = data_directory / "stanford_cars", ["Acura TL Sedan 2012", "Acura Integra Type R 2001"]
    (root / "devkit").mkdir(parents=True)
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array(classes, object)})
    fields = [(key, object) for key in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname")]
    for start, part, table in ((0, "train", "devkit/cars_train_annos"), (10, "test", "cars_test_annos_withlabels")):
        files = [write_numbered_image(root / f"cars_{part}/0000{n}.jpg", start + n).name for n in range(3)]
        rows = [(1, 1, 5, 3, np.uint8(n % 2 + 1), file) for n, file in enumerate(files)]
        savemat(root / f"{table}.mat", {"annotations": np.array(rows, fields)})
    data = load_test_dataset(build_small_dataset("cars", train=3, test=3))
    assert map_numbers_to_classes(data, "test") == {10: classes[0], 11: classes[1], 12: classes[0]}
    assert data.names == ("2012 Acura TL Sedan", "2001 Acura Integra Type R")
    (root / "cars_test/00001.jpg").unlink()
    with pytest.raises(harness.InputError, match=r"Replace these files:\n.*00001\.jpg"):
        load_test_dataset(build_small_dataset("cars", train=3, test=3))


@pytest.mark.parametrize("layout", ["official", "numbers", "names"])
def test_flowers102_trains_on_the_official_test_split(data_directory, layout):
    root, classes = data_directory / "flowers-102", read_class_list("flowers102.txt")
    numbers = {"train": range(1, 103), "valid": range(103, 205), "test": range(205, 307)}
    for part, number in [(split, number) for split in numbers for number in numbers[split]]:
        name = classes[number % 102] if layout == "names" else str(number % 102 + 1)
        directory = root / "jpg" if layout == "official" else data_directory / "flowers102" / part / name
        write_numbered_image(directory / f"image_{number:05}.jpg", number)
    if layout == "official":
        savemat(root / "imagelabels.mat", {"labels": (np.arange(1, 307) % 102 + 1).astype(np.uint8)})
        savemat(root / "setid.mat", dict(zip(["trnid", "valid", "tstid"], map(list, numbers.values()), strict=True)))
    data = load_test_dataset(build_small_dataset("flowers102", train=102, test=204))
    assert map_numbers_to_classes(data, "train") == {number: classes[number % 102] for number in numbers["test"]}
    assert map_numbers_to_classes(data, "test") == {number: classes[number % 102] for number in range(1, 205)}
    assert data.names[:2] == ("pink primrose", "hard-leaved pocket orchid")


@pytest.mark.parametrize(
    ("options", "source", "directory"),
    [
        ("ssl --benchmark imagenet-2pct", "image-net.org", "imagenet"),
        ("ltssl --benchmark imagenet127-32px", "image-net.org", "imagenet"),
        ("ossl --benchmark imagenet30", "github.com/alinlab/CSI", "imagenet30"),
        ("owssl --benchmark cars-half", "Kaggle", "stanford_cars"),
    ],
)
def test_missing_dataset_error_names_source_and_directory(run_cli, data_directory, options, source, directory):
    outcome = run_cli("split --protocol", options)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert source in outcome.err
    assert str(data_directory / directory) in outcome.err
