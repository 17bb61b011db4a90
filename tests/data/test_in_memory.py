"""In-memory data gives the fingerprints, scores and predictions of the same images as files."""

import io
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import MNIST, ImageFolder
from torchvision.transforms import v2

import harness
from harness import InputError
from harness.runner.splits import LoadedBenchmark
from support import NearestMean

CLASSES = ["dog", "cat"]
LABELS = np.arange(12) % 2
NAMES = [CLASSES[label] for label in LABELS]
IMAGES = np.random.default_rng(0).integers(256, size=(12, 8, 10, 3), dtype=np.uint8)
FLOATS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
GREY = IMAGES[..., 0]
RGBA = np.concatenate([IMAGES, IMAGES[::-1, ..., :1]], 3)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(images, labels, root="files", suffix="png", **options):
    paths = [Path(root, str(label), f"{index:02}.{suffix}") for index, label in enumerate(labels)]
    for image, path in zip(images, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path, **options)
    return paths


def resolve_benchmark(data):
    return LoadedBenchmark.resolve("ssl", data=data, shots=1)


def summarize_data(data):
    """The split's fingerprint, and all that a method receives."""
    benchmark = resolve_benchmark(data)
    seed_split = benchmark.create_split(0)
    images = seed_split.load_images("unlabeled", torch.device("cpu"))
    return seed_split.summary, benchmark.data.names, images.side, images.ids.tobytes(), images.pixels(8).tolist()


def evaluate_data(data, **options):
    return harness.evaluate("ssl", NearestMean, data=data, shots=2, seed=0, **options)[0]


class ItemDataset(torch.utils.data.Dataset):
    def __init__(self, get_item, length=12):
        self.get_item, self.length = get_item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get_item(index)


def create_memory_map():
    np.save("images.npy", IMAGES)
    return np.load("images.npy", mmap_mode="r")


def create_table(images=IMAGES, labels=LABELS, **columns):
    table = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images)), "label": labels, **columns})
    return table.cast_column("label", datasets.ClassLabel(names=CLASSES))


@pytest.mark.parametrize(
    ("pixels", "create_images"),
    [
        (IMAGES, lambda: IMAGES),
        (IMAGES, lambda: IMAGES.transpose(0, 3, 1, 2)),
        (IMAGES, lambda: np.asfortranarray(IMAGES)),
        (IMAGES, lambda: IMAGES.astype(np.int64)),
        (IMAGES, lambda: IMAGES / 255),
        (IMAGES, lambda: FLOATS.half()),
        (IMAGES, lambda: FLOATS.bfloat16()),
        (IMAGES, lambda: FLOATS.clone().requires_grad_()),
        (IMAGES, lambda: [transforms.ToTensor()(image) for image in IMAGES]),
        (IMAGES, lambda: list(map(Image.fromarray, IMAGES))),
        (IMAGES, lambda: pd.Series(write_files(IMAGES, LABELS, "paths"), index=range(12, 0, -1))),
        (IMAGES, create_memory_map),
        (GREY, lambda: GREY),
        (GREY, lambda: GREY[:, None]),
        (GREY, lambda: GREY[..., None]),
        (GREY > 127, lambda: GREY > 127),
        (GREY * np.uint16(9), lambda: GREY * np.uint16(9)),
        (GREY * np.uint16(9), lambda: list(map(Image.fromarray, GREY * np.uint16(9)))),
        (RGBA, lambda: RGBA),
        (RGBA, lambda: torch.from_numpy(RGBA).permute(0, 3, 1, 2) / 255),
    ],
)
def test_images_equal_their_files(pixels, create_images):
    write_files(pixels, LABELS)
    assert summarize_data((create_images(), LABELS)) == summarize_data("files")


@pytest.mark.parametrize("sizes", [[(130, 130)], [(6, 9), (200, 120)]])
def test_large_and_differently_sized_images_equal_their_files(sizes):
    images = [
        np.asarray(Image.fromarray(image).resize(sizes[index % len(sizes)])) for index, image in enumerate(IMAGES)
    ]
    write_files(images, LABELS)
    assert summarize_data((images, LABELS)) == summarize_data("files")


def test_16_bit_color_is_scaled_to_the_range_of_the_data_set():
    images = IMAGES.copy()
    images[:, :2] = 255
    data = resolve_benchmark((images * np.uint16(16), LABELS)).data
    assert {data.load_image(index).tobytes() for index in range(12)} == {image.tobytes() for image in images}


@pytest.mark.parametrize(
    "labels",
    [
        [10, 2] * 5 + [None, -1],
        ["10", "2"] * 5 + ["unlabeled", ""],
        torch.tensor([10, 2] * 5 + [-1, -1])[:, None],
        list(torch.tensor([10, 2] * 5 + [-1, -1])),
        pd.Series([10, 2] * 5 + [None, None], index=range(12, 0, -1)),
        pd.Series([10, 2] * 5 + [None, None], dtype="Int64"),
        pd.Series(["10", "2"] * 5 + [None, None], dtype="category"),
    ],
)
def test_labels_equal_their_directories(labels):
    write_files(IMAGES, [10, 2] * 5 + ["unlabeled"] * 2)
    assert summarize_data((IMAGES, labels)) == summarize_data("files")


def test_parts_give_the_scores_of_their_directories():
    parts = {"train": slice(4), "val": slice(4, 6), "test": slice(6, 10)}
    for part, rows in parts.items():
        write_files(IMAGES[rows], NAMES[rows], f"files/{part}")
    write_files(IMAGES[10:], ["unlabeled"] * 2)
    data = {part: (FLOATS[rows], LABELS[rows]) for part, rows in parts.items()} | {"unlabeled": IMAGES[10:]}
    record = evaluate_data(harness.Arrays(data, classes=CLASSES, title="pets", template="a {}.", mirror=True))
    expected = evaluate_data(harness.Folder("files", template="a {}.", mirror=True))
    assert (record.split, record.metrics, record.definition) == (expected.split, expected.metrics, expected.definition)
    assert record.benchmark == "data:pets"


@pytest.mark.parametrize(
    "create_data",
    [
        lambda: ImageFolder("files", transforms.Lambda(transforms.ToTensor())),
        lambda: harness.Arrays(TensorDataset(FLOATS, torch.from_numpy(LABELS)), classes=CLASSES),
        lambda: ItemDataset(lambda index: {"image": IMAGES[index], "label": NAMES[index]}),
        lambda: list(zip(IMAGES, NAMES, strict=True)),
        lambda: create_table().shuffle(0),
        lambda: Subset(create_table(), range(11, -1, -1)),
        lambda: datasets.Dataset.from_dict({"image": list(IMAGES), "label": NAMES}).with_format("torch"),
    ],
)
def test_data_sets_equal_their_files(create_data):
    write_files(IMAGES, NAMES)
    assert summarize_data(create_data()) == summarize_data("files")


def test_mnist_style_data_set_uses_its_class_names():
    dataset = MNIST.__new__(MNIST)
    dataset.data, dataset.targets = torch.from_numpy(GREY.copy()), torch.from_numpy(LABELS)
    dataset.transform, dataset.target_transform = transforms.ToTensor(), None
    write_files(GREY, [MNIST.classes[label] for label in LABELS])
    assert summarize_data(dataset) == summarize_data("files")


def test_rotated_jpegs_equal_their_files():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    paths = write_files(IMAGES, NAMES, suffix="jpg", exif=exif)
    images = [Image.open(path if index % 4 else io.BytesIO(path.read_bytes())) for index, path in enumerate(paths)]
    images[1].load()
    images[2].close()
    folder = ImageFolder("files", v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]))
    table = datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": NAMES})
    expected = summarize_data("files")
    assert summarize_data((images, NAMES)) == expected
    assert summarize_data(ImageFolder("files", transforms.ToTensor())) == expected
    assert summarize_data(ConcatDataset([Subset(folder, range(5)), Subset(folder, torch.arange(5, 12))])) == expected
    assert summarize_data(table.cast_column("image", datasets.Image())) == expected

    images[3].paste("red", (0, 0, 10, 8))
    data = resolve_benchmark((images, NAMES)).data
    assert Image.new("RGB", (8, 10), "red").tobytes() in {data.load_image(index).tobytes() for index in range(12)}
    for image in images:
        image.close()


def test_deterministic_transform_is_applied():
    write_files(IMAGES, NAMES)
    dataset = ImageFolder("files", transforms.CenterCrop(8))
    assert summarize_data(dataset) == summarize_data((IMAGES[:, :, 1:9], NAMES))


def test_dataset_dict_equals_its_directories():
    write_files(IMAGES[:8], NAMES[:8], "files/train")
    write_files(IMAGES[8:], NAMES[8:], "files/test")
    table = create_table()
    splits = datasets.DatasetDict(train=table.select([7, 1, 2, 3, 4, 5, 6, 0]), validation=table.select([11, 8, 9, 10]))
    assert summarize_data(splits) == summarize_data("files")


def test_groups_are_never_divided_and_edits_to_them_apply():
    patients = list(np.arange(12) // 4)
    arrays = harness.Arrays(IMAGES, NAMES, groups=patients)
    assert summarize_data(arrays) == summarize_data(create_table(patient_id=patients).shuffle(0))
    for _ in range(2):
        data = resolve_benchmark(arrays).data
        patient_by_name = {f"data[{index}]": patient for index, patient in enumerate(patients)}
        train, test = (
            {patient_by_name[data.get_image_name(index)] for index in part}
            for part in (data.catalog.train, data.catalog.test)
        )
        assert test
        assert train.isdisjoint(test)
        patients[:] = np.arange(12) % 3


def test_edited_arrays_are_read_again_and_do_not_alter_loaded_data():
    images, labels = IMAGES.copy(), LABELS.copy()
    arrays = harness.Arrays(images, labels)
    first = resolve_benchmark(arrays)
    fingerprints = [first.data_fingerprint]
    assert (images == IMAGES).all()
    assert (labels == LABELS).all()
    for array in (images[5, 3, 3], labels):
        array[0] ^= 1
        fingerprints.append(resolve_benchmark(arrays).data_fingerprint)
    assert len(set(fingerprints)) == 3
    assert {first.data.load_image(index).tobytes() for index in range(12)} == {image.tobytes() for image in IMAGES}


def test_channels_first_resolves_an_ambiguous_shape():
    images = IMAGES[:, :4, :6]
    write_files(images, LABELS)
    assert summarize_data(harness.Arrays(images, LABELS, channels_first=False)) == summarize_data("files")


def create_changing_data_set(first_changing_index):
    generator = np.random.default_rng(0)

    def get_item(index):
        return generator.random((8, 8)) if index >= first_changing_index else GREY[index % 12], index % 2

    return ItemDataset(get_item, 40)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (7, "type int; expected a path"),
        (MNIST, "the class MNIST; expected an instance"),
        (IMAGES, r"data\[0\] has no label"),
        (DataLoader(TensorDataset(FLOATS)), "loader.dataset"),
        (iter(IMAGES), "cannot be indexed"),
        (pd.DataFrame({"label": LABELS}), "type DataFrame"),
        ({"images": IMAGES, "labels": LABELS}, "the key 'images'"),
        ({"test": (IMAGES, LABELS)}, "no train part"),
        (((IMAGES, LABELS), (IMAGES, LABELS)), "tuple of two parts"),
        ((IMAGES, None), "type NoneType"),
        ({"train": (IMAGES, LABELS), "unlabeled": (IMAGES, IMAGES)}, "labels of unlabeled have shape"),
        ((IMAGES, LABELS[:5]), "length 5, but there are 12"),
        ((IMAGES, np.eye(2)[LABELS]), "argmax"),
        ((IMAGES, LABELS / 2), r"data\[1\] is 0.5"),
        ((IMAGES, LABELS * 2 - 1), "-1 means unlabeled"),
        ((IMAGES, [0, "cat"] * 6), "others are integers"),
        ((IMAGES, ["train", "test"] * 6), "which are parts"),
        ((IMAGES[:0], []), "0 classes"),
        ((IMAGES[:, :3], LABELS), "channels_first"),
        ((IMAGES[..., :2], LABELS), "1, 3 or 4 channels"),
        ((IMAGES.reshape(12, -1), LABELS), "Reshape"),
        ((IMAGES * 1.0, LABELS), "divide by"),
        ((IMAGES.astype(int) * 9, LABELS), "uint16"),
        ((FLOATS * torch.nan, LABELS), "NaN"),
        (([None] * 12, LABELS), r"data\[0\] has type NoneType"),
        (([b"text"] * 12, LABELS), r"data\[11\] is not an image"),
        (ItemDataset(lambda index: (transforms.Normalize(0.5, 0.5)(FLOATS[index]), 0)), "Remove the normalization"),
        (ItemDataset(lambda index: 1 / 0), "item 0 of data raised ZeroDivisionError"),
        (create_changing_data_set(0), r"data\[0\] differs.*transform=None"),
        (create_changing_data_set(39), r"data\[39\] differs.*transform=None"),
    ],
)
def test_invalid_data_is_refused_with_its_cause(data, message):
    with pytest.raises(InputError, match=message):
        evaluate_data(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["cat"]}, "1 class names"),
        ({"classes": "ab"}, "classes must be a list"),
        ({"groups": [1, 2]}, "groups of data have length 2"),
        ({"groups": {"test": LABELS}}, "keys of data"),
        ({"group": "patient"}, "groups="),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        evaluate_data(harness.Arrays(IMAGES, LABELS, **options))


def test_compare_names_images_by_index_and_prints_a_working_call():
    with pytest.raises(InputError, match="NoneType"):
        harness.compare(None)
    result = harness.compare({"train": (IMAGES[:6], NAMES[:6]), "test": (IMAGES[6:], NAMES[6:])}, NearestMean)
    assert result.report.parent.name.startswith("arrays-")
    assert "test[" in result.report.read_text("utf-8")
    predictions = eval(result.predict_command, {"harness": harness, "NearestMean": NearestMean, "images": FLOATS})

    model, paths = harness.load(result.model, method=NearestMean), write_files(IMAGES, NAMES)
    assert predictions == model.classify_all(iter(paths))
    for images in (IMAGES, create_table(), TensorDataset(FLOATS), (FLOATS, LABELS)):
        assert model.classify(images) == predictions
    for image in (IMAGES[0], FLOATS[0], Image.fromarray(IMAGES[0])):
        assert model.classify(image) == model.classify(paths[0])
    for invalid, message in [(None, "NoneType"), (DataLoader(FLOATS), "loader.dataset"), (GREY, "channel axis")]:
        with pytest.raises(InputError, match=message):
            model.classify(invalid)
    with pytest.raises(InputError, match="which is one image"):
        model.classify_all(IMAGES[0])
    with pytest.raises(InputError, match=r"images\[1\] is not an image"):
        model.classify([IMAGES[0], b"text"])
