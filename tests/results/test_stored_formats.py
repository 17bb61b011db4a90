"""Files that a release wrote. They are never regenerated: every later release must read every field."""

import json
from pathlib import Path

import pytest
import torch

import harness
from harness.runner.scoring import TopScores
from harness.runner.splits import LoadedBenchmark
from tiny_clip import write_weights

FORMAT_1 = Path(__file__).parents[1] / "stored" / "1"
FORMAT_2 = FORMAT_1.with_name("2")


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_record_round_trips_and_its_file_name_and_split_are_reproduced(directory):
    [file], [record] = directory.glob("*.json"), harness.read_records(directory)
    assert record.model_dump(mode="json") == json.loads(file.read_text())
    assert record.file_name == file.name
    assert LoadedBenchmark.resolve(record.protocol, record.benchmark).create_split(record.seed).summary == record.split


@pytest.mark.parametrize(
    ("directory", "method"), [(FORMAT_1, None), (FORMAT_2, str(FORMAT_2 / "ensemble.py"))], ids=["1", "2"]
)
def test_model_reproduces_the_predictions_of_its_record(directory, method):
    [file], [record] = directory.glob("*.safetensors"), harness.read_records(directory)
    model = harness.load(file, method=method, device="cpu")
    seed_split = LoadedBenchmark.resolve(record.protocol, record.benchmark).create_split(record.seed)
    scores = model.scores(seed_split.load_images("test", torch.device("cpu")))
    confusions = seed_split.compute_confusions({"test": TopScores(scores.argmax(1).numpy(), scores.shape[1])})
    changes = confusions["test"].to_dense() - record.confusions["test"].to_dense()
    # Another precision may flip the predictions of a few of the 500 images.
    assert changes.clip(0).sum() <= 5
    assert record.score > 70
    assert model.classes == record.split.classes
    assert (model.calibration, model.rejector) == (None, None)


def test_model_of_an_earlier_kit_revision_loads_with_a_warning(monkeypatch, capsys):
    [file] = FORMAT_1.glob("*.safetensors")
    monkeypatch.setattr("harness.kit.REVISION", 99)
    assert harness.load(file, device="cpu").classes
    assert "revision 1 of harness.kit, and this is 99" in " ".join(capsys.readouterr().err.split())


def test_calibrated_model_reproduces_its_confidence_and_rejections(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_weights(Path("clip.safetensors"))
    directory = FORMAT_1.with_name("calibrated")
    model = harness.load(directory / "model.safetensors", device="cpu")
    predictions = model.classify_all(sorted(directory.glob("*.png")))
    expected = json.loads((directory / "predictions.json").read_text())
    assert predictions == [(name, pytest.approx(confidence, abs=0.02)) for name, confidence in expected]
    assert {name for name, _ in expected} == {"cat", "dog", None}
