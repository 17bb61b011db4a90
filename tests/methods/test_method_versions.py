"""Models and records that release 0.1.1 wrote for every shipped method, and each method version's expected scores."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
import tiny_clip
from harness.api import registry
from harness.runner.splits import LoadedBenchmark
from harness.utils import hardware

TESTS = Path(__file__).parents[1]
STORED = TESTS / "stored" / "1" / "methods"
EXPECTED_SCORES = json.loads((TESTS / "method_outputs.json").read_text())
SHIPPED = [entry.name for entry in registry.list_entries("methods") if entry.package == "fewshot-ssl-harness"]
RELEASED = sorted(directory.name for directory in STORED.iterdir())
WEIGHTS_FILE = "tiny-clip.safetensors"


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    return tiny_clip.write_weights(tmp_path_factory.mktemp("weights") / WEIGHTS_FILE).parent


@pytest.fixture(autouse=True)
def reference_environment(weights_directory, monkeypatch):
    """The stored models name their weights by a relative path, and were fitted in float32."""
    monkeypatch.chdir(weights_directory)
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)


def compute_scores(model_directory):
    [path] = model_directory.glob("*.safetensors")
    images = LoadedBenchmark.resolve("owssl").create_split(0).load_images("test", torch.device("cpu"))[:4]
    return harness.load(path, device="cpu").scores(images).numpy()


def is_close(scores, expected):
    """Relative to the range of the scores, since some methods add a large constant."""
    expected = np.array(expected)
    return scores.shape == expected.shape and np.allclose(scores, expected, rtol=1e-5, atol=2e-3 * np.ptp(expected))


@pytest.mark.parametrize("name", RELEASED)
def test_released_model_gives_its_original_scores(name):
    assert is_close(compute_scores(STORED / name), np.loadtxt(STORED / name / "scores.txt"))


@pytest.mark.parametrize("name", RELEASED)
def test_released_record_round_trips_with_its_file_name(name):
    [path], [record] = (STORED / name).glob("*.json"), harness.read_records(STORED / name)
    assert record.model_dump(mode="json") == json.loads(path.read_text())
    assert record.file_name == path.name


@pytest.mark.parametrize("name", SHIPPED)
def test_method_version_determines_the_scores_and_the_row(name, tmp_path):
    settings = tomllib.loads((TESTS / "tiny_settings" / f"{name}.toml").read_text())
    if "backbone" in settings:
        settings["backbone"] = f"tiny-clip:{WEIGHTS_FILE}"
    options = {"seed": 0, "settings": settings, "device": "cpu", "results": tmp_path, "save_models": True}
    [record] = harness.evaluate("owssl", name, **options)

    key, scores = f"{name} {record.method_version}", compute_scores(tmp_path)
    new_entry = json.dumps({key: scores.astype(float).round(6).tolist()})
    assert key in EXPECTED_SCORES, f"Add to method_outputs.json: {new_entry}"
    assert is_close(scores, EXPECTED_SCORES[key]), f"The scores of {name} have changed: increment its `version`."
    for released in harness.read_records(STORED / name):
        if released.method_version == record.method_version:
            assert (record.settings, record.weights) == (released.settings, released.weights)
            assert (record.advantages, record.paper_settings) == (released.advantages, released.paper_settings)
