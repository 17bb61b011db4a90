"""A saved model rejects images that show none of its classes."""

import csv
import io
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from blobs import CLUSTER_CENTERS, install_mock_backbone
from data_copies import load_test_dataset
from harness.data.readers.user_data import open_data
from harness.runner import rejection
from harness.runner.calibration import Calibration
from harness.runner.export.graph import ExportGraph
from support import NearestMean, write_image_directory
from tiny_clip import write_weights

CLASSES = ["class", "file", "=1"]
NOVEL_CENTERS = CLUSTER_CENTERS[3:] + np.array([[-100], [80]])
FOREIGN_CENTERS = np.random.RandomState(5).randint(256, size=(100, 48))


def generate_images(centers, seed=0):
    values = np.asarray(centers) + 8 * np.random.RandomState(seed).standard_normal(np.shape(centers))
    return [Image.fromarray(pixels) for pixels in values.clip(0, 255).astype(np.uint8).reshape(-1, 4, 4, 3)]


def write_images(directory, images):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        image.save(f"{directory}/{index}.png")


def compute_rejected_fraction(model, centers):
    return np.mean([name is None for name, _ in model.classify_all(generate_images(centers, seed=99))])


def fit_model(method, data, **options):
    [record] = harness.evaluate("ssl", method, data=data, shots=3, seed=0, save_models=True, results="runs", **options)
    return Path("runs", record.file_name).with_suffix(".safetensors")


@pytest.fixture(autouse=True)
def write_data(tmp_path, monkeypatch):
    """Three labels a class, and a pool of which half is foreign."""
    monkeypatch.chdir(tmp_path)
    for label, name in enumerate(CLASSES):
        write_images(f"data/{name}", generate_images(CLUSTER_CENTERS[[label] * 3], seed=label))
    write_images("data/unlabeled", generate_images([*CLUSTER_CENTERS[[0, 1, 2] * 3], *FOREIGN_CENTERS[:9]], seed=9))
    monkeypatch.setattr("harness.comparison.folds.MAX_REPEAT_COUNT", 1)


@pytest.mark.parametrize("method", [NearestMean, "linear_probe"])
def test_foreign_images_are_rejected_although_the_pool_held_them(method, monkeypatch):
    install_mock_backbone(monkeypatch)
    settings = {"backbone": "tiny-clip:random"} if method == "linear_probe" else {}
    model = harness.load(harness.compare("data", method, settings=settings).model, method=method)
    assert compute_rejected_fraction(model, FOREIGN_CENTERS) >= 0.95
    assert compute_rejected_fraction(model, CLUSTER_CENTERS[[0, 1, 2] * 50]) <= 0.03


@pytest.mark.parametrize(("group_size", "is_rejected"), [(1, True), (2, False)])
def test_threshold_is_the_farthest_held_out_distance_given_enough_groups(group_size, is_rejected):
    # Orthogonal features of two lengths: the distances are about 1 and 4, so 2.25 semideviations reach about 6.
    features = torch.eye(41)[:40] * torch.tensor([1.0, 2.0]).repeat(20)[:, None]
    rejector = rejection.fit_to_features(None, features, np.arange(40) // group_size, 40, features[:1])
    distances = rejector.compute_distances(torch.eye(41)[40:] * torch.tensor([[1.9], [2.2]]))
    assert (distances > rejector.threshold).tolist() == [False, is_rejected]


def test_rejected_row_is_unlabeled_in_csv_json_and_python(run_cli):
    path = harness.compare("data", NearestMean).model
    write_images("new", generate_images([*CLUSTER_CENTERS[[0, 1, 2] * 2], FOREIGN_CENTERS[0]], seed=7))
    command = ["predict", path, "new --method", Path(f"{Path(__file__).parents[1]}/support.py:NearestMean")]
    outcome = run_cli(*command, "--json --probabilities --output out.csv")
    rows, table = outcome.json, list(csv.DictReader(io.StringIO(Path("out.csv").read_text())))
    assert [row["class"] for row in rows] == [*CLASSES, *CLASSES, None]
    assert "Rejected 1 of 7" in outcome.err
    assert "not calibrated" not in outcome.err
    assert list(table[0]) == [
        "file",
        "class",
        "confidence",
        "nearest_class",
        *(f"probability_{name}" for name in sorted(CLASSES)),
    ]
    assert table[-1]["class"] == ""
    for row, cells in zip(rows, table, strict=True):
        assert row["probabilities"] == {name: float(cells[f"probability_{name}"]) for name in CLASSES}
        assert row["probabilities"][row["nearest_class"]] == row["confidence"] == max(row["probabilities"].values())
        assert sum(row["probabilities"].values()) == pytest.approx(1, abs=1e-3)
    catalog = load_test_dataset(open_data("out.csv")).catalog
    assert (catalog.classes, len(catalog.extra)) == (tuple(sorted(CLASSES)), 1)

    assert [row["class"] for row in run_cli(*command, "--json --always-classify").json] == [
        row["nearest_class"] for row in rows
    ]
    model = harness.load(path, method=NearestMean)
    name, confidence = prediction = pickle.loads(pickle.dumps(model.classify("new/6.png")))
    assert (name, prediction.nearest_class, prediction.probabilities) == (None, rows[-1]["nearest_class"], None)
    assert model.classify("new/6.png", always_classify=True) == (prediction.nearest_class, confidence)


class PoolFreeNearestMean(NearestMean):
    advantages = harness.Advantages(unlabeled=False)


def test_novel_classes_are_not_rejected():
    shutil.rmtree("data/unlabeled")
    write_images("data/unlabeled", generate_images([*NOVEL_CENTERS[[0, 1] * 6], *FOREIGN_CENTERS[:3]], seed=9))
    model, pool_free_model = (
        harness.load(harness.compare("data", method, new_classes=2).model, method=method)
        for method in (NearestMean, PoolFreeNearestMean)
    )
    assert compute_rejected_fraction(model, FOREIGN_CENTERS) >= 0.95
    assert compute_rejected_fraction(model, NOVEL_CENTERS[[0, 1] * 50]) <= 0.03
    assert compute_rejected_fraction(pool_free_model, NOVEL_CENTERS[[0, 1] * 50]) <= 0.03


def test_copies_in_a_group_do_not_lower_the_threshold():
    generator = torch.Generator().manual_seed(0)
    originals, new = torch.randn(2, 40, 64, generator=generator)
    copies = originals.repeat(4, 1) + 0.01 * torch.randn(160, 64, generator=generator)
    space = rejection.FeatureSpace(backbones=())
    fractions = []
    for groups in (np.arange(160) % 40, np.arange(160)):
        rejector = rejection.fit_to_features(space, copies, groups, 160, originals)
        fractions.append(float((rejector.compute_distances(new) > rejector.threshold).float().mean()))
    assert fractions[0] <= 0.05 < 0.5 < fractions[1]


def test_model_without_a_backbone_checks_the_weights_of_its_rejector(tmp_path, monkeypatch):
    monkeypatch.setattr(rejection, "DEFAULT_BACKBONE", f"tiny-clip:{write_weights(tmp_path / 'clip.safetensors')}")
    data = write_image_directory(tmp_path / "photos", ["cat", "dog"], 5, sizes=[(20, 20)])
    model = harness.load(fit_model(NearestMean, data), method=NearestMean)
    foreign = np.full((20, 20, 3), (255, 0, 255), np.uint8)
    assert (model.classify(data / "dog/0.png").name, model.classify(foreign).name) == ("dog", None)
    write_weights(tmp_path / "clip.safetensors", seed=1)
    with pytest.raises(harness.InputError, match="--always-classify"):
        model.classify(foreign)
    assert model.classify(foreign, always_classify=True).name == "dog"


def test_model_is_saved_without_rejection_if_the_backbone_is_unavailable(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rejection, "DEFAULT_BACKBONE", "tiny-clip:missing.safetensors")
    data = write_image_directory(tmp_path / "photos", ["cat", "dog"], 5, sizes=[(20, 20)])
    assert harness.load(fit_model(NearestMean, data), method=NearestMean).rejector is None
    assert "cannot reject unrelated images" in " ".join(capsys.readouterr().err.split())


def test_exported_graph_calibrates_and_rejects_like_predict(tmp_path):
    data = write_image_directory(tmp_path / "photos", ["cat", "dog"], 5, sizes=[(32, 32)])
    model = harness.load(fit_model("linear_probe", data, settings={"backbone": "tiny-clip:random"}))
    model = replace(model, calibration=Calibration(temperature=3, smoothing=0.2))
    images = np.stack([np.asarray(Image.open(data / "cat/0.png")), np.full((32, 32, 3), (255, 0, 255), np.uint8)])
    predictions = model.classify_all(images)
    probabilities, rejected = ExportGraph(model)(torch.tensor(images))
    assert rejected.tolist() == [name is None for name, _ in predictions] == [False, True]
    assert probabilities.amax(1).tolist() == pytest.approx([confidence for _, confidence in predictions], abs=0.02)
