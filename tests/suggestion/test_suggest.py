import base64
import csv
import io
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

import harness
from blobs import normalize_features
from harness.data.readers.user_data import open_data
from harness.suggestion import pipeline, sampling
from support import NearestMean

CLASSES = ("ant", "bee", "cat", "dog")
CLASS_MEANS = np.random.default_rng(0).uniform(40, 200, (len(CLASSES), 8, 8, 3))


@pytest.fixture(autouse=True)
def encoded_counts(monkeypatch):
    """Replaces the backbone by the pixels, and returns the number of images in each call."""
    counts = []

    class PixelBackbone:
        def image_features(self, images):
            counts.append(len(images))
            return normalize_features(images.pixels(8))

    monkeypatch.setattr(pipeline, "load_backbone", lambda name, device, quantization: PixelBackbone())
    return counts


def write_images(directory, classes=CLASSES, count=6, seed=0):
    """Each file is named after its class, as in `cat-0-3.png`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in classes:
        generator = np.random.default_rng([seed, CLASSES.index(name)])
        for index in range(count):
            pixels = CLASS_MEANS[CLASSES.index(name)] + generator.normal(0, 25, (8, 8, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{name}-{seed}-{index}.png")
    return directory


def get_class(file):
    return Path(file).name[:3]


def list_classes(suggestions):
    return sorted(map(get_class, suggestions.files))


def read_rows(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def fill_table(table, row_count=None, get_label=get_class, delimiter=","):
    header, *rows = read_rows(table)
    for row in rows[:row_count]:
        row[2] = get_label(row[1])
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])


def read_labels(data, **options):
    """What `compare` reads: the class, or `None`, by file."""
    listing = open_data(data, **options).read()
    labels = {Path(item.image): item.label is not None and listing.classes[item.label] for item in listing.samples}
    assert len(labels) == len(listing.samples)
    return {file: label or None for file, label in labels.items()}


def count_labels(data, **options):
    return Counter(read_labels(data, **options).values())


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos")


@pytest.mark.parametrize(
    "directories",
    [
        ["."],
        ["unlabeled"],
        ["train"],
        ["holiday"],
        [".", "holiday"],
        ["2023/rome", "2024-06 Paris"],
        ["day 1", "day 2"],
        ["100CANON", "101CANON"],
        ["unlabeled/holiday", "unlabeled/work"],
    ],
)
def test_without_labels_each_class_is_suggested_and_the_other_images_become_the_pool(tmp_path, directories):
    for seed, name in enumerate(directories):
        write_images(tmp_path / name, seed=seed)
    suggestions = harness.suggest(tmp_path, 4)
    assert list_classes(suggestions) == list(CLASSES)
    fill_table(suggestions.table)
    labels = read_labels(tmp_path)
    assert {file for file, label in labels.items() if label} == set(suggestions.files)
    assert Counter(labels.values()) == dict.fromkeys(CLASSES, 1) | {None: 24 * len(directories) - 4}


def test_compare_reads_two_rounds_and_leaves_empty_rows_unlabeled(photos, tmp_path):
    first = harness.suggest(photos, 6)
    fill_table(first.table, row_count=2, delimiter=";")
    content = first.table.read_bytes()
    second = harness.suggest(photos, 8)
    assert (second.table.name, second.skipped_count, first.table.read_bytes()) == ("suggestions-2.csv", 4, content)
    assert set(first.files).isdisjoint(second.files)
    assert sorted(map(get_class, first.files[:2] + second.files[:2])) == list(CLASSES)
    fill_table(second.table)
    summary = harness.compare(photos, NearestMean, results=tmp_path / "results").found
    assert (sum(summary.labeled.values()), summary.unlabeled) == (10, 14)
    assert read_labels(second.table) == read_labels(photos)


def test_unedited_round_is_replaced_and_any_edit_is_kept(photos, run_cli):
    first = harness.suggest(photos, 3)
    assert "suggestions-1.csv had not been filled in" in run_cli("suggest", photos, "--count 5").out
    assert [photos / row[1] for row in read_rows(first.table)[1:4]] == first.files
    assert sorted(path.name for path in photos.glob("suggestions*")) == ["suggestions-1.csv", "suggestions-1.html"]
    first.table.write_bytes(content := first.table.read_bytes().replace(b"label\r\n", b"label,my notes\r\n"))
    second = harness.suggest(photos, 3)
    assert (second.table.name, second.files, first.table.read_bytes()) == ("suggestions-2.csv", first.files, content)


def test_workbook_beside_the_empty_csv_is_read_and_conflicts_are_named(photos, capsys):
    first = harness.suggest(photos, 4)
    workbook = openpyxl.Workbook()
    for number, file, label in read_rows(first.table):
        workbook.active.append([number, file, label or get_class(file)])
    workbook.save(photos / "suggestions-1.xlsx")
    assert count_labels(photos) == dict.fromkeys(CLASSES, 1) | {None: 20}
    assert harness.suggest(photos, 4).table.name == "suggestions-2.csv"
    fill_table(first.table, row_count=1, get_label=lambda file: "eel")
    assert first.files[0] not in read_labels(photos)
    assert f"{first.files[0]} is labeled both 'eel' and" in capsys.readouterr().err


def test_compare_explains_an_empty_table_and_a_numbers_document(photos, run_cli):
    harness.suggest(photos, 4)
    (photos / "suggestions-1.numbers").write_bytes(b"PK")
    result = run_cli("compare", photos)
    assert result.code == 2
    assert "No row of suggestions-1.csv has a label" in result.err
    assert "In Numbers, export it" in result.err


@pytest.mark.parametrize(("pool_name", "labeled_count"), [("unlabeled", 1), ("unlabeled", 2), (".", 2)])
def test_class_directories_count_as_covered_and_are_merged_with_the_table(tmp_path, pool_name, labeled_count, capsys):
    for name in CLASSES[:labeled_count]:
        write_images(tmp_path / name, [name], count=3, seed=1)
    write_images(tmp_path / pool_name)
    suggestions = harness.suggest(tmp_path, 4 - labeled_count)
    assert list_classes(suggestions) == list(CLASSES[labeled_count:])
    fill_table(suggestions.table)
    expected = {name: 3 if index < labeled_count else 1 for index, name in enumerate(CLASSES)}
    assert count_labels(tmp_path) == expected | {None: 20 + labeled_count}
    assert "Warning" not in capsys.readouterr().err


def test_row_added_for_a_labeled_image_keeps_the_class_directories(tmp_path):
    for name in CLASSES[:2]:
        write_images(tmp_path / name, [name], count=3, seed=1)
    table = harness.suggest(write_images(tmp_path), 1).table
    table.write_bytes(table.read_bytes() + b",ant/ant-1-0.png,ant\r\n")
    assert count_labels(tmp_path) == {"ant": 3, "bee": 3, None: 24}


def test_suggested_images_may_be_moved_into_class_directories_or_deleted(photos):
    deleted_file, *moved_files = harness.suggest(photos, 4).files
    deleted_file.unlink()
    for file in moved_files:
        (photos / get_class(file)).mkdir()
        shutil.move(file, photos / get_class(file))
    assert count_labels(photos) == dict.fromkeys(map(get_class, moved_files), 1) | {None: 20}
    assert list_classes(harness.suggest(photos, 1)) == [get_class(deleted_file)]


def test_ignore_directories_is_needed_only_in_the_first_round(tmp_path, run_cli):
    for seed, name in enumerate(["holiday", "work"]):
        write_images(tmp_path / "photos" / name, seed=seed)
    refused = run_cli("suggest photos")
    assert refused.code == 2
    assert "holiday/, work/. If they are not classes, pass --ignore-directories" in refused.err
    assert run_cli("suggest photos --count 4 --ignore-directories").code == 0
    fill_table(tmp_path / "photos" / "suggestions-1.csv")
    assert count_labels(tmp_path / "photos") == dict.fromkeys(CLASSES, 1) | {None: 44}
    assert harness.suggest("photos", 4).label_counts == dict.fromkeys(CLASSES, 1)


def test_existing_label_table_counts_as_covered(photos):
    (photos / "labels.csv").write_text("file,label\nant-0-0.png,Ant\nbee-0-0.png,Bee\ncat-0-0.png,\n")
    suggestions = harness.suggest(photos, 4)
    assert sorted(map(get_class, suggestions.files[:2])) == ["cat", "dog"]
    fill_table(suggestions.table)
    assert {name and name.lower() for name in count_labels(photos)} == {*CLASSES, None}
    assert len(count_labels(photos)) == 5


def test_metadata_table_gives_groups_and_no_labels(photos):
    rows = [f"{file.name},p{index // 2}" for index, file in enumerate(sorted(photos.iterdir()))]
    (photos / "metadata.csv").write_text("\n".join(["file,patient_id", *rows]))
    fill_table(harness.suggest(photos, 4).table)
    assert count_labels(photos) == dict.fromkeys(CLASSES, 1) | {None: 20}
    assert len({group for _, group in harness.Folder(photos).read_groups().members}) == 12


def test_group_column_added_to_the_table_is_read(photos):
    table = harness.suggest(photos, 4).table
    table.write_text("file,label,patient_id\nant-0-0.png,ant,p1\nant-0-1.png,ant,p1\nbee-0-0.png,bee,p2\n")
    assert [group[-2:] for _, group in harness.Folder(photos).read_groups().members] == ["p1", "p1", "p2"]


@pytest.mark.parametrize("has_test_classes", [False, True])
def test_test_images_and_their_copies_are_not_suggested(tmp_path, has_test_classes):
    expected = set(write_images(tmp_path / "train", count=2).iterdir())
    for name in CLASSES:
        directory = write_images(tmp_path / "test" / (name if has_test_classes else ""), [name], count=2, seed=1)
        shutil.copy(directory / f"{name}-1-0.png", tmp_path / "train")
    suggestions = harness.suggest(tmp_path, 50)
    assert set(suggestions.files) == expected
    fill_table(suggestions.table)
    assert sum(sample.part == "test" for sample in harness.Folder(tmp_path).read().samples) == 8 * has_test_classes


def test_copies_of_labeled_and_suggested_images_are_not_suggested(tmp_path, capsys):
    for name in ["ant", "bee", "unlabeled"]:
        (tmp_path / name).mkdir()
    for index, name in enumerate(["ant", "bee", "unlabeled", "unlabeled"]):
        image = Image.fromarray(CLASS_MEANS[index].astype(np.uint8)).resize((128, 128), Image.Resampling.BICUBIC)
        image.save(tmp_path / name / f"{index}.png")
        image.save(tmp_path / "unlabeled" / f"{index}-identical.bmp")
        image.resize((96, 96)).save(tmp_path / "unlabeled" / f"{index}-small.jpg", quality=90)
    files = harness.suggest(tmp_path, 10).files
    assert sorted(file.name[0] for file in files) == ["2", "3"]
    assert not any("small" in file.name for file in files)
    assert "only 2 distinct images" in capsys.readouterr().err


def test_file_names_stay_text_and_thumbnails_match_the_rows(tmp_path):
    names = ["=1+1.png", "<b>&.png", " café, 猫.png", "'a.png", "007.png"]
    for index, name in enumerate([*names, "back\\slash.png"]):
        Image.new("RGB", (8, 8), (40 * index, 90, 0)).save(tmp_path / name)
    suggestions = harness.suggest(tmp_path, 10)
    assert sorted(file.name for file in suggestions.files) == sorted(names)
    assert "'=1+1.png" in [row[1] for row in read_rows(suggestions.table)]
    page = suggestions.contact_sheet.read_text("utf-8")
    assert "&lt;b&gt;&amp;.png" in page
    assert not re.search("<script|http:|https:", page)
    thumbnails = re.findall(r'base64,([^"]+)".*?<b>(\d+)</b>', page)
    for number, (file, (jpeg, caption)) in enumerate(zip(suggestions.files, thumbnails, strict=True), 1):
        red = Image.open(io.BytesIO(base64.b64decode(jpeg))).getpixel((0, 0))[0]
        assert (round(red / 40), caption) == (names.index(file.name), str(number))
    fill_table(suggestions.table, get_label=lambda file: "x")
    assert {file for file, label in read_labels(tmp_path).items() if label} == set(suggestions.files)


def test_json_lists_the_table_rows(photos, run_cli):
    objects = run_cli("suggest photos --count 3 --json").json
    table = photos / "suggestions-1.csv"
    assert table.read_bytes().startswith(b"\xef\xbb\xbfnumber,file,label\r\n")
    expected = [(int(number), str(photos / file)) for number, file, _ in read_rows(table)[1:]]
    assert [(item["number"], item["file"]) for item in objects] == expected
    assert len(expected) == 3


def test_large_pool_is_sampled_before_decoding(photos, monkeypatch, encoded_counts, run_cli):
    monkeypatch.setattr(sampling, "MAX_POOL_SIZE", 10)
    assert "from a random sample of 10" in run_cli("suggest photos --count 10").out
    files = [harness.suggest(photos, 10, seed=seed).files for seed in (0, 1)]
    assert set(files[0]) != set(files[1])
    next(file for file in photos.glob("*.png") if file not in files[0]).write_bytes(b"")
    assert harness.suggest(photos, 10).files == files[0]
    assert encoded_counts == [10] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos --count 0", "--count must be from 1 to 5,000, not 0"),
        ("photos --backbone dinov2-smal", "dinov2-small"),
        ("photos/broken.png", "is not a directory. Give the directory"),
        ("empty", "has no images"),
        ("photos", "broken.png is not an image"),
    ],
)
def test_invalid_input_is_refused_before_encoding(photos, run_cli, encoded_counts, arguments, message):
    (photos.parent / "empty").mkdir()
    (photos / "broken.png").write_bytes(b"")
    result = run_cli("suggest", arguments)
    assert (result.code, encoded_counts, list(photos.glob("suggestions*"))) == (2, [], [])
    assert message in result.err
