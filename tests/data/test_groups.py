"""No split separates copies of one image, or divides a group."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

import harness
from data_copies import load_test_dataset, save_image
from harness.comparison import input_validation
from harness.comparison.folds import Folds
from harness.comparison.image_selection import ImageSelection
from harness.data import near_duplicates
from support import NearestMean, write_image_directory

SPLIT = "split --protocol ssl --shots 1 --json --data"


class NearestNeighbour(harness.Method):
    """Scores 100% on any image whose copy or group it was trained on."""

    name = "nearest_neighbour"

    def fit(self, task):
        self.pixels, self.labels = task.labeled.pixels(4).flatten(1).float(), task.labels

    def predict(self, images):
        pixels = images.pixels(4).flatten(1).float()
        distances = (pixels[:, None] - self.pixels).abs().mean(2)
        labels = self.labels[distances.argmin(1)]
        return (labels[:, None] == self.labels.new_tensor([0, 1])).float()


def make_image(seed, size=(96, 64), noise_seed=None):
    pixels = np.random.default_rng(seed).integers(40, 216, size=(4, 6, 3))
    if noise_seed is not None:
        pixels += np.random.default_rng([seed, noise_seed]).integers(-30, 30, size=pixels.shape)
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_copies(root, count):
    """Each image is in a class that its pixels do not predict, with a smaller JPEG copy."""
    for seed in range(count):
        save_image(make_image(seed), root / "ab"[seed % 2] / f"{seed}_original.png")
        save_image(make_image(seed).resize((48, 32)), root / "ab"[seed % 2] / f"{seed}_copy.jpg")
    return root


def write_patients(
    root, count=12, header="patient_id", get_row=lambda patient, index: ["ab"[patient % 2]], extra_headers=()
):
    """Four different images of each patient. `get_row` gives the label and the cells under `extra_headers`."""
    rows = [["file", header, "label", *extra_headers]]
    for patient in range(count):
        for index in range(4):
            name = f"images/p{patient}/{patient}_{index}.png"
            save_image(make_image(patient, (12, 12), index), root / name)
            rows.append([name, f"p{patient}", *get_row(patient, index)])
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root


def get_origins(data, indices):
    """The source images or patients that these images show."""
    return {Path(data.paths[index]).name.split("_")[0] for index in indices}


def count_shared_origins(dataset):
    data = load_test_dataset(dataset)
    catalog = data.catalog
    return len(get_origins(data, catalog.test) & get_origins(data, [*catalog.train, *catalog.extra]))


@pytest.mark.parametrize(
    ("size", "name"),
    [
        ((192, 128), "a.jpg"),
        ((192, 128), "a.webp"),
        ((48, 32), "a.jpg"),
        ((64, 64), "a.png"),
        ((80, 64), "a.jpg"),
    ],
)
def test_copy_of_test_image_is_excluded_from_training_and_pool(run_cli, tmp_path, size, name):
    write_image_directory(tmp_path / "set/train", "ab", 2)
    for seed, directory in enumerate(["train/a", "unlabeled"]):
        save_image(make_image(seed, (192, 128)), tmp_path / f"set/test/{'ab'[seed]}/{seed}.png")
        save_image(make_image(seed, (192, 128)).resize(size), tmp_path / "set" / directory / name)
    outcome = run_cli(SPLIT, "set")
    assert outcome.json["counts"] == {"labeled": 2, "unlabeled": 2, "test": 2}
    assert "2 training or unlabeled images are excluded" in outcome.err
    assert run_cli(SPLIT, "set --layout exact_copies=true").json["counts"]["unlabeled"] == 4


def test_gif_of_a_photo_matches_its_original(samples_directory, tmp_path):
    root = write_image_directory(tmp_path / "set", "ab", 4)
    photo = Image.open(min((samples_directory / "flowers-sample").glob("*/*")))
    for name in ("a/photo.png", "a/photo.gif"):
        save_image(photo, root / name)
    assert load_test_dataset(harness.Folder(root)).diagnostics.near_duplicate_count == 1


def test_large_jpeg_with_an_orientation_tag_matches_its_upright_copy(tmp_path):
    root, image, exif = write_image_directory(tmp_path / "set", "ab", 4), make_image(0, (757, 501)), Image.Exif()
    exif[0x0112] = 6
    save_image(image.transpose(Image.Transpose.ROTATE_90), root / "a/turned.jpg", exif=exif)
    save_image(image.resize((189, 125)), root / "a/small.webp")
    assert load_test_dataset(harness.Folder(root)).diagnostics.near_duplicate_count == 1


def test_holdout_does_not_separate_copies_and_search_is_cached(tmp_path, monkeypatch):
    root = write_copies(tmp_path / "set", 16)
    for seed in range(16):
        save_image(make_image(seed), root / f"unlabeled/{seed}_pool.webp")
    assert count_shared_origins(harness.Folder(root, layout={"exact_copies": True})) > 0
    assert count_shared_origins(harness.Folder(root)) == 0
    monkeypatch.delattr(near_duplicates, "_find_pairs")
    catalog = load_test_dataset(harness.Folder(root)).catalog
    assert (len(catalog.train), len(catalog.test), len(catalog.extra)) == (24, 8, 12)


def test_copies_with_conflicting_labels_are_named(run_cli, tmp_path):
    root = write_copies(tmp_path / "set", 8)
    (root / "a/0_copy.jpg").rename(root / "b/0_copy.jpg")
    [line] = [line for line in run_cli(SPLIT, "set").err.splitlines() if "labeled both 'a' and 'b'" in line]
    assert "0_original.png" in line
    assert "0_copy.jpg" in line


def test_class_of_nearly_identical_images_is_still_split(run_cli, tmp_path):
    for index in range(16):
        save_image(make_image(index % 2), tmp_path / f"set/{index % 2}/{index}.jpg", quality=70 + index)
    outcome = run_cli(SPLIT, "set")
    assert outcome.json["per_class"]["test"] == [2, 2]
    assert "nearly identical" in outcome.err


def test_similar_digits_and_product_shots_are_not_copies(tmp_path):
    class Digits(harness.Dataset):
        name = "user-digits"

        def read(self):
            digits = load_digits()
            pixels = (digits.images * 255 / 16).astype(np.uint8)
            samples = [harness.Sample(image, int(label)) for image, label in zip(pixels, digits.target, strict=True)]
            return harness.Listing("0123456789", samples)

    assert load_test_dataset(Digits()).catalog.groups is None
    for number in range(24):
        image = Image.new("RGB", (192, 192), "white")
        drawing = ImageDraw.Draw(image)
        drawing.rectangle([66, 30, 126 + number % 2, 160], fill="navy")
        drawing.text((80, 90), str(100 + number), fill="white", font_size=16)
        save_image(image, tmp_path / f"shop/{number % 2}/{number}.jpg")
    assert load_test_dataset(harness.Folder(tmp_path / "shop")).catalog.groups is None


def test_resized_product_shots_with_different_numbers_are_not_copies(tmp_path):
    for number in range(40):
        image = Image.new("RGB", (256, 256), "white")
        drawing = ImageDraw.Draw(image)
        drawing.rectangle([88, 40, 168, 213], fill="navy")
        drawing.text((104, 120), str(100 + number), fill="white", font_size=21)
        size = 100 + number * 7 % 40
        save_image(image.resize((size, size)), tmp_path / f"shop/{number % 2}/{number}.jpg")
    save_image(image, tmp_path / "shop/1/copy.jpg")
    assert load_test_dataset(harness.Folder(tmp_path / "shop")).diagnostics.near_duplicate_count == 1


@pytest.mark.parametrize("kind", ["copies", "patients"])
def test_compare_scores_random_labels_at_chance(tmp_path, kind):
    root = write_copies(tmp_path / "set", 40) if kind == "copies" else write_patients(tmp_path / "set", 40)
    ungrouped = harness.Folder(root, group="none", layout={"exact_copies": True})
    assert harness.compare(ungrouped, NearestNeighbour, results=tmp_path / "out").methods[0].accuracy > 80
    result = harness.compare(root, NearestNeighbour, results=tmp_path / "out")
    assert result.methods[0].accuracy < 65
    assert (result.found.near_duplicates, result.found.groups) == ((40, 0) if kind == "copies" else (0, 40))
    assert "no split" in result.report.read_text()


def test_no_fold_has_a_held_out_group_in_its_labels_or_pool(tmp_path):
    """Patients have several labels and an unlabeled image, and only the first has the class `c`."""

    def get_row(patient, index):
        return ["" if index == 3 else "c" if patient == index == 0 else "ab"[(patient + index) % 2]]

    loaded_benchmark = input_validation.resolve_benchmark(write_patients(tmp_path / "set", get_row=get_row), None, 0)
    data = loaded_benchmark.data
    folds = Folds(loaded_benchmark, ImageSelection.from_dataset(data), 3, shots=2)
    for repeat in range(folds.repeat_count):
        splits = [folds.create_split(fold).split for fold in folds.list_folds(repeat)]
        assert sorted(np.concatenate([split.test for split in splits])) == sorted(folds.scored_indices)
        for split in splits:
            held_out = get_origins(data, split.test)
            assert len(held_out) in (3, 4)
            assert held_out.isdisjoint(get_origins(data, [*split.labeled, *split.unlabeled]))
            assert set(data.catalog.labels[split.labeled]) == {0, 1, 2}
            assert (data.catalog.labels[split.unlabeled] < 0).sum() == 12 - len(held_out)


@pytest.mark.parametrize(
    "header", ["patient_id", "Subject", "case no.", "videoName", "source_video", "subj_id", "group"]
)
def test_group_column_is_detected_by_header(run_cli, tmp_path, header):
    root = write_patients(tmp_path / "set", header=header)
    assert f"12 groups come from the column {header!r}" in run_cli(SPLIT, "set").err
    assert count_shared_origins(harness.Folder(root)) == 0


def test_group_option_overrides_header(run_cli, tmp_path):
    root = write_patients(tmp_path / "set", header="donor")
    ungrouped = run_cli(SPLIT, "set").json["fingerprint"]
    assert count_shared_origins(harness.Folder(root)) > 0
    assert count_shared_origins(harness.Folder(root, group="donor")) == 0
    grouped = run_cli(SPLIT, "set --group donor").json["fingerprint"]
    assert run_cli(SPLIT, "set --group subdirectories").json["fingerprint"] == grouped
    assert run_cli(SPLIT, "set/labels.csv --layout group=donor").json["fingerprint"] == grouped
    misspelt_outcome = run_cli(SPLIT, "set --group doner")
    assert misspelt_outcome.code == 2
    assert "donor" in misspelt_outcome.err
    write_patients(root)
    assert run_cli(SPLIT, "set").json["fingerprint"] == grouped
    assert run_cli(SPLIT, "set --group none").json["fingerprint"] == ungrouped


def test_class_directories_take_groups_from_subdirectories_or_a_table_without_labels(run_cli, tmp_path):
    root, rows = tmp_path / "set", ["file,patient"]
    for patient in range(12):
        for index in range(4):
            save_image(
                make_image(patient, (12, 12), index), root / f"{'ab'[patient % 2]}/p{patient}/{patient}_{index}.png"
            )
            rows.append(f"{patient}_{index}.png,{patient}")
    assert count_shared_origins(harness.Folder(root)) > 0
    assert count_shared_origins(harness.Folder(root, group="subdirectories")) == 0
    assert run_cli(SPLIT, "set --group patient").code == 2
    (root / "metadata.csv").write_text("\n".join(rows))
    assert run_cli(SPLIT, "set").json["classes"] == ["a", "b"]
    assert count_shared_origins(harness.Folder(root)) == 0
    assert count_shared_origins(harness.Folder(root, group="patient")) == 0


def test_group_column_that_repeats_the_label_is_ignored(run_cli, tmp_path):
    write_patients(
        tmp_path / "set", header="donor", get_row=lambda patient, _: ["ab"[patient % 2]] * 2, extra_headers=["group"]
    )
    outcome = run_cli(SPLIT, "set")
    assert outcome.json["counts"]["test"] == 12
    assert "groups come from" not in outcome.err


def test_group_in_both_parts_is_excluded_from_training(run_cli, tmp_path):
    def write_split(test_patient_count):
        def get_row(patient, index):
            return ["ab"[patient % 2], "test" if index == 0 and patient < test_patient_count else "train"]

        write_patients(tmp_path / "set", 6, get_row=get_row, extra_headers=["split"])

    write_split(2)
    outcome = run_cli(SPLIT, "set")
    assert outcome.json["counts"] == {"labeled": 2, "unlabeled": 14, "test": 2}
    assert "6 training or unlabeled images are excluded" in outcome.err
    write_split(6)
    refused = run_cli(SPLIT, "set")
    assert refused.code == 2
    assert "--group none" in refused.err


def test_too_few_groups_are_refused(run_cli, tmp_path):
    write_patients(tmp_path / "set", 2)
    refused = run_cli(SPLIT, "set")
    assert refused.code == 2
    assert "Too few groups" in refused.err
    write_patients(tmp_path / "set", 4)
    assert run_cli(SPLIT, "set").json["per_class"]["test"] == [4, 4]
    assert harness.compare("set", NearestNeighbour).folds == 2


def test_parquet_groups_equal_those_of_a_table(run_cli, tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("datasets")
    root = write_patients(tmp_path / "set")
    frame = pandas.read_csv(root / "labels.csv")
    frame["image"] = [{"bytes": (root / name).read_bytes(), "path": name} for name in frame.pop("file")]
    frame.to_parquet(tmp_path / "set.parquet")
    for option in ["", "", "--group none"]:
        assert (
            run_cli(SPLIT, "set.parquet", option).json["fingerprint"]
            == run_cli(SPLIT, "set", option).json["fingerprint"]
        )


def test_rerun_uses_the_recorded_group_option(run_cli, tmp_path):
    write_patients(tmp_path / "set", header="donor")
    settings = {"steps": 1, "image_size": 8}
    dataset = harness.Folder("set", group="donor", mirror=True)
    [record] = harness.evaluate("ssl", "supervised", data=dataset, seed=0, settings=settings, device="cpu")
    command = f"rerun results/{record.file_name} --json --device cpu --data set"
    repeated = run_cli(command).json
    assert repeated["also_differs"] == {}
    assert repeated["record"]["definition"]["mirror"] is True


class Arrays(harness.Dataset):
    name = "arrays"

    def __init__(self, classes, samples):
        self.listing = harness.Listing(classes, samples)

    def read(self):
        return self.listing


def test_duplicates_are_dropped_unless_dataset_is_curated():
    images = [np.asarray(make_image(seed, (8, 8))) for seed in range(12)]
    samples = [harness.Sample(image, index % 2) for index, image in enumerate(images)]
    dataset = Arrays("ab", samples + [sample._replace(part="test") for sample in samples[:4]])
    assert len(load_test_dataset(dataset).catalog.train) == 8
    dataset.curated = True
    assert len(load_test_dataset(dataset).catalog.train) == 12


def test_dataset_without_files_is_identified_by_its_content(tmp_path):
    def evaluate_arrays(classes, brightness_step):
        noise = np.random.default_rng(0).integers(40, size=(40, 8, 8), dtype=np.uint8)
        samples = [harness.Sample(image + index % 2 * brightness_step, index % 2) for index, image in enumerate(noise)]
        [record] = harness.evaluate("ssl", NearestMean, data=Arrays(classes, samples), seed=0, results=tmp_path)
        return record.split.classes, record.metrics["accuracy"] == 100

    assert evaluate_arrays("ab", 100) == (["a", "b"], True)
    assert evaluate_arrays("ab", 0) == (["a", "b"], False)
    assert evaluate_arrays("xy", 0) == (["x", "y"], False)


def test_mirror_image_classes_are_learned_by_default(run_cli, tmp_path):
    generator = np.random.default_rng(0)
    for index in range(48):
        pixels = (generator.integers(100, size=(8, 8, 3)) + np.linspace(0, 150, 8)[:, None]).astype(np.uint8)
        name, pixels = ("left", pixels[:, ::-1]) if index % 2 else ("right", pixels)
        save_image(Image.fromarray(pixels), tmp_path / f"arrows/{name}/{index}.png")
    command = "evaluate --protocol ssl --data arrows --method supervised --seed 0 --device cpu --json"
    command += " --set steps=40 --set image_size=8"
    [default], [explicit] = run_cli(command).json, run_cli(command, "--no-mirror").json
    assert default["metrics"]["accuracy"] == 100
    assert default == explicit
    assert run_cli(command, "--mirror").json[0]["definition"]["mirror"] is True
