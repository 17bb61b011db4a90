"""What must not count as finished, and saved models whose code has changed."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import harness
from harness.runner import method_loading
from support import write_image_directory

METHOD = Path(__file__).parents[1] / "support.py:NearestMean"
PLUGIN = """
from pathlib import Path
import harness
from harness_protocols.label_budget import LabelBudget
from harness_protocols.ssl import Standard

class Custom(Standard):
    name = "custom"
    class Config(LabelBudget):
        shots: int | None = {shots}

class Pets(harness.Dataset):
    name = "pets"
    def files(self):
        return sorted(Path("pets").absolute().glob("*/*.png"))
    def read(self):
        return harness.Listing("ab", [harness.Sample(file, "ab".index(file.parent.name)) for file in self.files()])
    def get_prompt_names(self, classes, names):
        return {names}

@harness.hookimpl
def harness_protocols():
    return [Custom]

@harness.hookimpl
def harness_datasets():
    return [Pets]

@harness.hookimpl
def harness_benchmarks():
    return [harness.Benchmark(name="pets", protocol="custom", data="pets")]
"""


def get_sweep_states(run_cli, protocol, benchmark):
    suite = {"protocols": protocol, "benchmarks": benchmark, "methods": str(METHOD), "seeds": [0, 1]}
    Path("suite.toml").write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in suite.items()))
    return [entry["state"] for entry in run_cli("sweep suite.toml --dry-run --probe-seconds 0 --json").json["runs"]]


@pytest.mark.parametrize("change", ["default", "images", "names"])
def test_sweep_detects_changes_to_an_unpinned_benchmark(run_cli, install_plugin, tmp_path, change):
    write_image_directory(tmp_path / "pets", "ab", 8)
    install_plugin("pets_plugin", PLUGIN.format(shots=2, names=["cat", "dog"]))
    harness.evaluate("custom", str(METHOD), benchmark="pets", seed=[0, 1])
    assert get_sweep_states(run_cli, "custom", "pets") == ["finished", "finished"]

    if change == "images":
        (tmp_path / "pets/a/0.png").unlink()
    else:
        shutil.rmtree(tmp_path / "pets_plugin-2.0.dist-info")
        shots, names = (3, ["cat", "dog"]) if change == "default" else (2, ["cat", "fox"])
        install_plugin("edited_pets_plugin", PLUGIN.format(shots=shots, names=names))
    assert get_sweep_states(run_cli, "custom", "pets") == ["missing", "missing"]
    harness.evaluate("custom", str(METHOD), benchmark="pets", seed=0)
    assert get_sweep_states(run_cli, "custom", "pets") == ["finished", "missing"]


@pytest.mark.parametrize("fault", ["edited", "copied"])
def test_inconsistent_record_is_rerun_and_excluded_from_the_table(run_cli, fault):
    records = harness.evaluate("ssl", str(METHOD), seed=[0, 1])
    table = Path("results/leaderboard.md").read_text()
    first, second = (Path("results", record.file_name) for record in records)
    if fault == "edited":
        second.write_text(json.dumps(json.loads(second.read_text()) | {"metrics": {"accuracy": 99.99}}))
    else:
        shutil.copy(first, second)
    assert get_sweep_states(run_cli, "ssl", "digits") == ["finished", "missing"]
    [repeated] = harness.evaluate("ssl", str(METHOD), seed=1)
    assert (repeated.seed, repeated.attempt, repeated.metrics) == (1, 2, records[1].metrics)
    assert get_sweep_states(run_cli, "ssl", "digits") == ["finished", "finished"]
    score_cell = next(cell for cell in table.splitlines() if "nearest_mean" in cell).split("|")[3]
    assert score_cell in Path("results/leaderboard.md").read_text()


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-4] + b"1234"])
def test_run_with_a_corrupt_model_is_repeated(tmp_path, damage):
    def save_model():
        [record] = harness.evaluate("ssl", str(METHOD), seed=0, results=tmp_path, save_models=True)
        return (tmp_path / record.file_name).with_suffix(".safetensors")

    damaged_path = save_model()
    damaged_path.write_bytes(damage(damaged_path.read_bytes()))
    assert damaged_path == save_model()
    assert len(harness.read_records(tmp_path)) == 1
    assert harness.load(save_model(), method=str(METHOD)).classes


SIGNED_METHOD = """
from support import NearestMean
from signs import get_sign

class Signed(NearestMean):
    def predict(self, images):
        return get_sign() * super().predict(images)
"""
EVALUATE_SIGNED = "evaluate --protocol ssl --seed 0 --json --save-models --method signed.py"


@pytest.fixture
def write_library(tmp_path, monkeypatch):
    """Writes signed.py's library outside its directory, as if Python started after each edit."""
    package = tmp_path / "library" / "signs"
    package.mkdir(parents=True)
    (tmp_path / "signed.py").write_text(SIGNED_METHOD)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_library():
        for name in ("signs", "signs.values"):
            sys.modules.pop(name, None)

    def write_library(body):
        for name, text in {"__init__": "from .values import get_sign", "values": f"def get_sign():\n {body}"}.items():
            (package / f"{name}.py").write_text(text)
            os.utime(package / f"{name}.py", (0, 0))
        unload_library()

    yield write_library
    unload_library()


def test_editing_a_library_of_the_method_reruns_it(run_cli, write_library):
    write_library("return +1")
    assert run_cli(EVALUATE_SIGNED).json[0]["metrics"]["accuracy"] > 70
    assert "finished earlier" in run_cli(EVALUATE_SIGNED).err
    write_library("return -1")
    assert run_cli(EVALUATE_SIGNED).json[0]["metrics"]["accuracy"] < 10


def test_editing_comments_or_moving_files_reruns_nothing(run_cli, write_library, tmp_path):
    write_library("return 1")
    run_cli(EVALUATE_SIGNED)
    write_library("'A docstring.'\n return (1)  # A comment.")
    (tmp_path / "moved").mkdir()
    (tmp_path / "signed.py").rename(tmp_path / "moved/renamed.py")
    assert "finished earlier" in run_cli(EVALUATE_SIGNED.replace("signed.py", "moved/renamed.py")).err


@pytest.mark.parametrize(("edited_file", "is_covered"), [("photometric.py", True), ("serialization.py", False)])
def test_source_hash_covers_the_imported_modules_of_an_editable_kit(monkeypatch, edited_file, is_covered):
    source, hash_source_file = method_loading.find_method("fixmatch"), method_loading.hash_source_file
    original_hash = method_loading.compute_source_hash(source)
    monkeypatch.setattr(
        method_loading,
        "hash_source_file",
        lambda path: "edited" if path.name == edited_file else hash_source_file(path),
    )
    assert (method_loading.compute_source_hash(source) != original_hash) == is_covered


def test_library_installed_into_a_target_directory_is_not_hashed(run_cli, write_library, tmp_path):
    (tmp_path / "library/signs-1.dist-info").mkdir()
    (tmp_path / "library/signs-1.dist-info/RECORD").write_text("signs/__init__.py,,")
    write_library("return 1")
    run_cli(EVALUATE_SIGNED)
    write_library("return 2")
    assert "finished earlier" in run_cli(EVALUATE_SIGNED).err


def test_predict_rejects_changed_code_but_not_changed_comments(run_cli, write_library, tmp_path):
    write_library("return 1")
    run_cli(EVALUATE_SIGNED)
    [model_path] = Path("results").glob("*.safetensors")
    command = "predict", model_path, write_image_directory(tmp_path / "images", "a", 1), "--method signed.py"
    expected = run_cli(*command).out

    write_library("'A docstring.'\n return (1)  # A comment.")
    (tmp_path / "signed.py").write_text(SIGNED_METHOD + "if __name__ == '__main__':\n    print()")
    assert run_cli(*command).out == expected != ""

    write_library("return -1")
    rejected = run_cli(*command)
    assert (rejected.code, rejected.out, "values.py has changed" in rejected.err) == (2, "", True)
    assert run_cli(*command, "--allow-changed-code").code == 0

    write_library("return 1")
    (tmp_path / "signed.py").write_text(SIGNED_METHOD.replace("get_sign() *", "-"))
    assert "signed.py has changed" in run_cli(*command).err
    (tmp_path / "signed.py").write_text(SIGNED_METHOD + "    version = '2'")
    assert "holds version 1" in run_cli(*command, "--allow-changed-code").err


@pytest.mark.parametrize(("method", "expected"), [("zsclip", []), ("subclass.py", ["subclass.py"])])
def test_model_does_not_hash_shipped_code(run_cli, tmp_path, method, expected):
    source = "from harness_methods.zsclip import ZeroShotClip\nclass Subclass(ZeroShotClip): pass"
    (tmp_path / "subclass.py").write_text(source)
    run_cli("evaluate --protocol ssl --seed 0 --save-models --set backbone=tiny-clip:random --method", method)
    [model_path] = Path("results").glob("*.safetensors")
    assert list((harness.load(model_path, method=method).code_hashes or {}).values()) == expected


def test_unpinned_record_is_not_finished_without_its_data(run_cli, install_plugin, tmp_path, monkeypatch):
    write_image_directory(tmp_path / "pets", "ab", 8)
    install_plugin("pets_plugin", PLUGIN.format(shots=2, names=["cat", "dog"]))
    harness.evaluate("custom", str(METHOD), benchmark="pets", seed=[0, 1])
    monkeypatch.setattr("harness.sweep.record_index.DatasetVariant.is_available", lambda self: False)
    assert get_sweep_states(run_cli, "custom", "pets") == ["missing", "missing"]
