"""`harness predict --sort-into` and `harness.sort_images`."""

import csv
import io
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from PIL import Image

import harness
from harness.runner.prediction import Prediction
from harness.runner.sorting import ImageSorter

METHOD = """
import torch
import harness

class Brightness(harness.Method):
    name = "brightness"

    def fit(self, task):
        pass

    def predict(self, images):
        brightness = images.pixels(2).float().mean((1, 2, 3)) / 255
        return torch.stack([1 - brightness, brightness], 1)
"""
COMMAND = "predict model.safetensors --method brightness.py:Brightness"
EXPECTED_FILES = ["_low_confidence/gray.png", "dark/1-2.png", "dark/1-3.png", "dark/1.png", "light/1.png"]


def write_image(path, brightness):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), brightness).save(path)


def read_tree(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("brightness.py").write_text(METHOD)
    exec(METHOD, namespace := {})
    model = harness.Model(namespace["Brightness"](), ["dark", "light"], torch.device("cpu"))
    model.save("model.safetensors")
    for name, brightness in {"a/1": 10, "b/1": 20, "c/1": 20, "d/1": 250, "gray": 140}.items():
        write_image(f"photos/{name}.png", brightness)
    return model


@pytest.mark.parametrize("option", ["", "--link"])
@pytest.mark.parametrize("directory", ["sorted", "photos/sorted"])
def test_images_are_sorted_once_and_sources_are_kept(run_cli, model, directory, option):
    sources = read_tree("photos")
    first_result = run_cli(COMMAND, "photos --sort-into", directory, option)
    assert len(list(csv.DictReader(io.StringIO(first_result.out)))) == 5
    files = read_tree(directory)
    assert sorted(files) == EXPECTED_FILES
    assert sorted(files.values()) == sorted(sources.values())
    assert sources.items() <= read_tree("photos").items()
    assert Path(directory, "_rejected").is_dir()
    assert Path(directory, "light/1.png").is_symlink() == bool(option)

    second_result = run_cli(COMMAND, "photos --sort-into", directory, option)
    assert second_result.out == first_result.out
    assert "5 were there already" in " ".join(second_result.err.split())
    assert read_tree(directory) == files


def test_second_run_keeps_edits_and_corrections_and_adds_new_images(model):
    harness.sort_images(model, "photos", "sorted")
    Path("sorted/_low_confidence/gray.png").rename("sorted/light/gray.png")
    Path("sorted/light/1.png").write_text("edited")
    write_image("photos/0/1.png", 0)
    files = read_tree("sorted")
    targets = harness.sort_images(model, ["photos"], "sorted")
    assert files.items() <= read_tree("sorted").items()
    assert set(read_tree("sorted")) - set(files) == {"dark/1-4.png", "light/1-2.png"}
    assert targets[str(Path("photos/gray.png"))] == Path("sorted/light/gray.png")
    assert all(Path(source).read_bytes() == target.read_bytes() for source, target in targets.items())


def test_class_names_are_text(tmp_path):
    classes = ["../x", "a/b", "a_b", "a\\b", "/tmp", "..", ".", "", " ", ".hidden", "CON", "nul.txt", "end.", "a\0\n"]
    classes += ["cat", "Cat", "caf\xe9", "cafe\u0301", "_rejected", "_LOW_CONFIDENCE", "猫" * 200, "猫" * 201, "\udcff"]
    classes += ["maple tree", "=1+1"]
    results = [*((name, 0.7, name) for name in classes), (None, 0.99, "cat"), ("cat", 0.69, "cat")]
    predictions = {str(tmp_path / f"{index}.png"): Prediction(*result) for index, result in enumerate(results)}
    for file in predictions:
        Path(file).write_text(file)
    root = tmp_path / "parent" / "sorted"
    targets = list(ImageSorter(root).sort_predictions(predictions, classes).values())

    assert {target.parent.parent for target in targets} == {root}
    assert list(root.parent.iterdir()) == [root]
    names = [target.parent.name for target in targets]
    assert names[-4:] == ["maple tree", "=1+1", "_rejected", "_low_confidence"]
    assert len({unicodedata.normalize("NFC", name).casefold() for name in names}) == len(results)
    for name in names:
        assert name == name.strip(". ")
        assert name.isprintable()
        assert "\\" not in name
        assert name.partition(".")[0].upper() not in ("CON", "NUL")


def test_long_names_case_variants_and_broken_links_are_kept_apart(model):
    long_name = "x" * 251 + ".png"
    for brightness, name in enumerate([f"a/{long_name}", f"b/{long_name}", "a/IMG.png", "b/img.png", "a/link.png"]):
        write_image(f"new/{name}", brightness)
    Path("sorted/dark").mkdir(parents=True)
    Path("sorted/dark/link.png").symlink_to("missing.png")
    names = [target.name for target in harness.sort_images(model, "new", "sorted").values()]
    assert sorted(names) == sorted([long_name, "x" * 249 + "-2.png", "IMG.png", "img-2.png", "link-2.png"])
    assert not Path("sorted/dark/missing.png").exists()


def test_min_confidence_selects_the_low_confidence_images(run_cli, model):
    assert run_cli(COMMAND, "photos --sort-into sorted --min-confidence 0").code == 0
    assert "light/gray.png" in read_tree("sorted")


def test_failed_copy_leaves_no_file(model, monkeypatch):
    def fail_copy(source, target):
        target.write_text("partial")
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copy2", fail_copy)
    with pytest.raises(KeyboardInterrupt):
        harness.sort_images(model, "photos", "sorted")
    assert not read_tree("sorted")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sort-into photos", "All the images are in the output directory"),
        ("--sort-into brightness.py/sorted", "is not a directory"),
        ("--sort-into sorted --min-confidence 70", "from 0 to 1"),
        ("--link", "need --sort-into"),
        ("--min-confidence 0.5", "need --sort-into"),
    ],
)
def test_invalid_options_are_refused(run_cli, model, options, message):
    result = run_cli(COMMAND, "photos", options)
    assert (result.code, result.out) == (2, "")
    assert message in " ".join(result.err.split())
    assert not Path("sorted").exists()
