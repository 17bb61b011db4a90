"""Exports of competitions, annotation tools and data frames, against the same images in class directories."""

import csv
import json
import shutil
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

import harness
from data_copies import load_test_dataset
from support import write_image_directory

SPLIT = "split --protocol ssl --shots 2 --json --data"


class Item(NamedTuple):
    source: Path
    number: int
    """Unique among all images. `source.stem` repeats across classes and parts."""
    part: str
    label: str

    @property
    def one_hot(self):
        return {" cat": int(self.label == "cat"), " dog": int(self.label == "dog")}


def create_items(with_test_part):
    """Write `reference/` in the working directory, and list its images."""
    root = Path("reference")
    write_image_directory(root / "train", ["cat", "dog"], 4)
    write_image_directory(root, ["unlabeled"], 3, seed=1)
    if with_test_part:
        write_image_directory(root / "test", ["cat", "dog"], 2, seed=2)
    files = sorted(root.rglob("*.png"), reverse=True)
    return [
        Item(file, number, file.parts[1], "" if file.parts[1] == "unlabeled" else file.parent.name)
        for number, file in enumerate(files)
    ]


def write_export(items, locate_item):
    """Write `export/`. `locate_item(item)` gives the image's path, its table's path or `None`, and its row."""
    tables = defaultdict(list)
    for item in items:
        image, table, row = locate_item(item)
        Path("export", image).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(item.source, Path("export", image))
        if table:
            tables[table].append(row)
    for name, rows in tables.items():
        write_table(Path("export", name), rows)


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)


def describe_kaggle(item):
    # Ids restart in each directory.
    if item.label:
        return f"train_images/{item.number - 3}.png", "labels.csv", {"image_id": item.number - 3, "label": item.label}
    return f"test_images/{item.number}.png", "sample_submission.csv", {"image_id": item.number, "label": "cat"}


def describe_kaggle_with_test_table(item):
    row = {"": item.number + 1, "id": item.number, "site": item.number % 2}
    if item.label:
        return f"train/train/{item.number}.png", "train.csv", row | {"target": item.label}
    return f"test/test/{item.number}.png", "test.csv", row


def describe_label_studio(item, prefix=""):
    row = {"annotator": 1, "choice": item.label, "id": item.number + 1, "lead_time": item.number % 3}
    return f"{prefix}{item.number}.png", "project-1.csv", row | {"image": f"/data/upload/1/0a1b2c3d-{item.number}.png"}


def describe_roboflow(item):
    directory = {"test": "valid"}.get(item.part, "train")
    name = f"{item.number}_png.rf.0a1b.png"
    return f"{directory}/{name}", f"{directory}/_classes.csv", {"filename": name, **item.one_hot}


def describe_hugging_face(item, table="metadata.csv", parent=""):
    directory = parent + {"test": "test"}.get(item.part, "train")
    name = f"{item.label}{item.source.name}"
    return f"{directory}/{name}", f"{directory}/{table}", {"file_name": name, "label": item.label or None}


def describe_decomposed(item):
    name = f"été/café{item.number}.png"
    return unicodedata.normalize("NFD", name), "a.csv", {"file": name, "label": item.label}


def describe_further_labels(item):
    path = f"{item.label if item.label and item.number % 2 else 'unlabeled'}/{item.number}.png"
    return path, "more.csv" if path.startswith("unlabeled") else None, {"file": path, "label": item.label.title()}


def describe_flat(item, **columns):
    return f"images/{item.number}.png", "a.csv", {"name": f"{item.number}.png", **columns}


WITHOUT_TEST_PART = {
    "kaggle": describe_kaggle,
    "kaggle with test.csv": describe_kaggle_with_test_table,
    "label studio": describe_label_studio,
    "label studio with prefixes": lambda item: describe_label_studio(item, "0a1b2c3d-"),
    "pandas": lambda item: describe_flat(item, **{"": item.number, "label": item.label or "nan"}),
    "label studio with sanitized names": lambda item: (
        f"my photo ({item.number}).png",
        "a.csv",
        {"choice": item.label, "image": f"/data/upload/1/0a1b2c3d-my_photo_{item.number}.png"},
    ),
    "pandas lists": lambda item: describe_flat(item, label=[item.label] if item.label else []),
    "pandas dummies": lambda item: describe_flat(item, label_cat=item.label == "cat", label_dog=item.label == "dog"),
    "decomposed names": describe_decomposed,
    "further labels": describe_further_labels,
    "unknown headers": lambda item: describe_flat(item, animal=item.label, width=item.number % 2 + 8),
    "float ids": lambda item: describe_flat(item, name=float(item.number), label=item.label),
    "other extension": lambda item: describe_flat(item, name=f"{item.number}.JPG", label=item.label),
    "urls": lambda item: describe_flat(item, name=f"s3://bucket/a%20b/{item.number}.png?v=1", label=item.label),
    "batch directories": lambda item: (
        f"scans_part_{item.number % 2}/{item.number}.png",
        "meta/a.csv",
        {"image_id": item.number, "dx": item.label},
    ),
}
WITH_TEST_PART = {
    "roboflow": describe_roboflow,
    "hugging face": describe_hugging_face,
    "hugging face jsonl": lambda item: describe_hugging_face(item, "metadata.jsonl", "data/"),
    "set column": lambda item: describe_flat(item, label=item.label, Set=item.part),
    "unknown part header": lambda item: describe_flat(item, label=item.label, use=item.part),
    "abbreviated parts": lambda item: describe_flat(item, label=item.label, set={"test": "te"}.get(item.part, "tr")),
    "is_valid column": lambda item: describe_flat(item, label=item.label, is_valid=item.part == "test"),
    "table for each part": lambda item: (
        f"{item.part}_images/{item.label}{item.source.name}",
        f"{item.part}_labels.csv" if item.label else None,
        {"id": item.label + item.source.stem, "animal": item.label},
    ),
    "part from affixed directory": lambda item: (
        f"cars_{item.part}/{item.number}.png",
        "a.csv",
        {"id": item.number, "label": item.label},
    ),
    "part from directory": lambda item: (
        f"{item.part}/{item.number}.png",
        "a.csv",
        {"id": item.number, "label": item.label},
    ),
    "another machine's paths": lambda item: (
        item.source.relative_to("reference"),
        "a.csv",
        {"path": "C:\\data\\" + "\\".join(item.source.parts), "label": item.label},
    ),
    "class directories with a split table": lambda item: (
        f"{item.label or 'unlabeled'}/{item.number}.png",
        "splits.csv",
        {"file": f"{item.number}.png", "split": item.part},
    ),
    "class directories with a test table": lambda item: (
        (f"test/{item.number}.png", "test.csv", {"file": f"{item.number}.png", "label": item.label})
        if item.part == "test"
        else (item.source.relative_to("reference"), None, {})
    ),
}


@pytest.mark.parametrize("name", WITHOUT_TEST_PART | WITH_TEST_PART)
def test_export_gives_the_fingerprint_of_class_directories(run_cli, name):
    write_export(create_items(name in WITH_TEST_PART), (WITHOUT_TEST_PART | WITH_TEST_PART)[name])
    outcome = run_cli(SPLIT, "export")
    assert outcome.code == 0, outcome.err
    assert outcome.json["fingerprint"] == run_cli(SPLIT, "reference").json["fingerprint"]
    assert (outcome.err.count("Reading "), "Warning" in outcome.err) == (1, False)


def test_one_hot_column_named_label_is_a_class(run_cli):
    names = ["box", "label", "tape"]
    write_export(
        create_items(False),
        lambda item: describe_flat(item, **{name: int(name == names[item.number % 3]) for name in names}),
    )
    assert run_cli(SPLIT, "export").json["classes"] == names


def test_table_without_a_header_is_not_ignored_beside_directories(run_cli):
    items = create_items(False)
    write_export(items, lambda item: (f"camera_{item.number % 2}/{item.number}.png", None, {}))
    Path("export/a.csv").write_text("".join(f"{item.number}.png,{item.label}\n" for item in items))
    assert run_cli(SPLIT, "export").json["fingerprint"] == run_cli(SPLIT, "reference").json["fingerprint"]


def test_log_line_lists_selected_columns(run_cli):
    write_export(
        create_items(True),
        lambda item: describe_flat(item, animal=item.label or "-1", set=item.part.replace("unlabeled", "")),
    )
    expected = "Reading a.csv: files in 'name', labels in 'animal', parts in 'set'; '-1' as unlabeled."
    assert expected in run_cli(SPLIT, "export").err


@pytest.mark.parametrize(
    ("columns", "candidates", "layout"),
    [
        (lambda item: {"animal": item.label, "coat": "ab"[item.number % 2]}, "'animal', 'coat'", {"label": "animal"}),
        (
            lambda item: {"label": item.label, "next": f"{(item.number + 1) % 11}.png"},
            "'name', 'next'",
            {"file": "name"},
        ),
        (lambda item: {"label": item.label, "split": item.number % 5}, "the split is '0'", {"part": "none"}),
        (lambda item: item.one_hot | {"dark": 1}, "Multi-label", {"label": ["cat", "dog"]}),
    ],
)
def test_ambiguous_columns_are_refused_until_layout_chooses(run_cli, columns, candidates, layout):
    write_export(create_items(False), lambda item: describe_flat(item, **columns(item)))
    refused = run_cli(SPLIT, "export")
    assert (refused.code, candidates in refused.err) == (2, True)
    [(key, values)] = layout.items()
    assert f"--layout {key}=" in refused.err
    options = " ".join(f"--layout {key}={value}" for value in ([values] if isinstance(values, str) else values))
    assert run_cli(SPLIT, "export", options).json["fingerprint"] == run_cli(SPLIT, "reference").json["fingerprint"]
    assert load_test_dataset(harness.Folder("export", layout=layout)).catalog.classes == ("cat", "dog")


def test_name_that_matches_two_files_is_refused_until_layout_chooses(run_cli):
    write_export(create_items(False), lambda item: describe_flat(item, label=item.label))
    write_image_directory(Path("export"), ["masks"], 11, seed=3)
    refused = run_cli(SPLIT, "export")
    assert refused.code == 2
    assert all(str(Path(name, "0.png")) in refused.err for name in ("images", "masks"))
    resolved = run_cli(SPLIT, "export --layout images=images")
    assert resolved.json["fingerprint"] == run_cli(SPLIT, "reference").json["fingerprint"]


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("kaggle", "train_images/1.png"),
        ("hugging face", "train/cat1.png"),
        ("table for each part", "train_images/cat1.png"),
    ],
)
def test_missing_file_does_not_match_same_name_in_another_part(run_cli, name, missing):
    write_export(create_items(name in WITH_TEST_PART), (WITHOUT_TEST_PART | WITH_TEST_PART)[name])
    Path("export", missing).unlink()
    outcome = run_cli(SPLIT, "export")
    assert (outcome.code, outcome.err.count("does not exist")) == (2, 1)


def test_export_with_only_a_test_part_names_the_missing_train_directory(run_cli):
    write_export(create_items(True), describe_hugging_face)
    shutil.rmtree("export/train")
    outcome = run_cli(SPLIT, "export")
    assert (outcome.code, "train/ is missing" in outcome.err) == (2, True)


def test_further_labels_prefer_the_pool_where_names_repeat(run_cli):
    create_items(False)
    write_table(Path("reference/more.csv"), [{"file": "0.png", "label": "cat"}, {"file": "1.png", "label": "dog"}])
    data = load_test_dataset(harness.Folder("reference"))
    assert [data.paths[index] for index in data.catalog.extra] == [str(Path("reference/unlabeled/2.png").resolve())]


def test_conflict_between_table_and_class_directory_is_reported_and_skipped(run_cli):
    create_items(False)
    rows = [{"file": "unlabeled/0.png", "label": "cat"}, {"file": "train/cat/0.png", "label": "dog"}]
    write_table(Path("reference/more.csv"), rows)
    outcome = run_cli(SPLIT, "reference")
    assert "0.png is labeled both 'cat' and 'dog' (row 3 of more.csv)" in outcome.err
    assert sum(outcome.json["counts"].values()) == 10


@pytest.mark.parametrize(
    "content",
    [
        "id,name\n0,dog\n1,cat\n",
        "0,dog\n1,cat\n",
        "file,predicted\nunlabeled/0.png,cat\n",
        "file,source\nunlabeled/0.png,web\n",
        "file;class;confidence\nunlabeled/0.png;cat;0.9\n",
        "file,width,camera\n4.png,8,a\n5.png,9,a\n6.png,8,b\n",
        "sample,dark\nx,0\ny,1\nz,1\n",
    ],
)
def test_unrelated_table_beside_class_directories_changes_nothing(run_cli, content):
    write_export(create_items(False), lambda item: (f"{item.label or 'unlabeled'}/{item.number}.png", None, {}))
    Path("export/other.csv").write_text(content)
    assert run_cli(SPLIT, "export").json["fingerprint"] == run_cli(SPLIT, "reference").json["fingerprint"]


def test_table_that_contradicts_class_directories_requires_layout(run_cli):
    items = [item for item in create_items(False) if item.label]
    write_table(
        Path("reference/a.csv"), [{"file": item.source.resolve(), "label": "xy"[item.number % 2]} for item in items]
    )
    assert "--layout table=a.csv or --layout table=none" in run_cli(SPLIT, "reference").err
    assert run_cli(SPLIT, "reference --layout table=a.csv").json["classes"] == ["x", "y"]
    assert run_cli(SPLIT, "reference --layout table=none").json["classes"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("option", "expected"),
    [("tabel=x", "Did you mean: table"), ("label=lable", "Did you mean: label"), ("part=x", "'x'"), ("label", "KEY=")],
)
def test_invalid_layout_is_refused(run_cli, option, expected):
    write_export(create_items(False), describe_kaggle)
    outcome = run_cli(SPLIT, "export --layout", option)
    assert (outcome.code, expected in outcome.err) == (2, True)


def test_a_part_column_of_numbers_is_rejected_as_ambiguous(run_cli):
    rows = [f"{item.source},{item.label},{item.number % 2}" for item in create_items(with_test_part=False)]
    Path("labels.csv").write_text("\n".join(["file,label,set", *rows]))
    result = run_cli(SPLIT, "labels.csv")
    assert (result.code, "numbers its parts" in result.err) == (2, True)
    assert run_cli(SPLIT, "labels.csv --layout part=none").code == 0
