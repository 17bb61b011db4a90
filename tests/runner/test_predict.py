"""From a saved model to the classes of new images."""

import codecs
import csv
import io
import os
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from PIL import Image

import harness
from data_copies import load_test_dataset, make_photo, save_image
from harness.api import registry
from harness.data import new_images
from harness.data.readers import spreadsheet
from harness.data.readers.user_data import open_data
from harness.runner.splits import LoadedBenchmark
from shipped_methods import BUILTIN_METHODS, load_tiny_settings
from support import NearestMean, record_predictions, write_image_directory

CPU = torch.device("cpu")
PHOTO_SIZES = [(150, 120), (130, 170), (40, 40)]
THIRD_PARTY = """
import torch
import harness

class NativeSize(harness.Method):
    name = "native_size"

    def fit(self, task):
        pixels = task.labeled.pixels().flatten(1).float()
        self.means = torch.stack([pixels[task.labels == label].mean(0) for label in range(task.num_known)])

    def predict(self, images):
        print("predict output")
        return -(images.pixels().flatten(1)[:, None] - self.means).abs().mean(2)
"""


def fit_model(method, data, results, protocol="ssl", **options):
    """The file of a saved model, and the data that it was fitted on."""
    options |= {"seed": 0, "shots": 3, "device": "cpu", "results": results, "save_models": True}
    [record] = harness.evaluate(protocol, method, data=data, **options)
    return (results / record.file_name).with_suffix(".safetensors"), LoadedBenchmark.resolve(protocol, data=data).data


def find_image_files(images, data):
    paths = dict(zip(map(bytes, data.stores[0].pixel_ids), data.paths, strict=True))
    return [Path(paths[bytes(pixel_id)]) for pixel_id in images.ids]


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


@pytest.fixture
def predict(run_cli, tmp_path):
    """`harness predict` with an unpackaged method, fitted on the 8 px images of pets/."""
    (tmp_path / "native.py").write_text(THIRD_PARTY)

    def predict(*arguments):
        return run_cli("predict", predict.model, *arguments, "--method native.py:NativeSize --device cpu")

    def fit(classes):
        shutil.rmtree(tmp_path / "pets", ignore_errors=True)
        predict.model, _ = fit_model(
            "native.py:NativeSize", write_image_directory(tmp_path / "pets", classes, 5), tmp_path / "results"
        )

    predict.fit = fit
    fit(["cat", "dog"])
    return predict


@pytest.mark.parametrize("name", BUILTIN_METHODS)
def test_every_method_reproduces_its_scores_on_new_files(name, run_cli, tmp_path, monkeypatch):
    calls = record_predictions(BUILTIN_METHODS[name].load(), monkeypatch)
    root = write_image_directory(tmp_path / "photos", ["cat", "dog", "fox"], 12, sizes=PHOTO_SIZES)
    file, data = fit_model(name, root, tmp_path / "results", "owssl", settings=load_tiny_settings(name))
    images, expected = next(call for call in calls if len(call[0]) == 9)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cold"))
    rows = run_cli("predict", file, *find_image_files(images, data), "--json --device cpu").json
    assert torch.equal(calls[-1][1], expected)
    model = harness.load(file, device="cpu")
    assert [row["nearest_class"] for row in rows] == [
        model.get_output_name(output) for output in expected.argmax(1).tolist()
    ]
    assert all(1 / expected.shape[1] - 1e-4 <= row["confidence"] <= 1 for row in rows)


@pytest.mark.parametrize("suffix", ["", "@jpeg75", "@16px", "@140px", "@16px@jpeg75"])
@pytest.mark.parametrize("sizes", [[(12, 12)], PHOTO_SIZES], ids=["squares", "photos"])
def test_pixels_and_ids_match_training_regardless_of_the_batch(tmp_path, monkeypatch, sizes, suffix):
    root = write_image_directory(tmp_path / "pets", ["cat", "dog"], 6, sizes=sizes)
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(make_photo(*sizes[0]), root / "cat/rotated.jpg", exif=exif)
    file, data = fit_model(NearestMean, f"{root}{suffix}", tmp_path / "results")
    calls, model = record_predictions(NearestMean, monkeypatch), harness.load(file, method=NearestMean, device="cpu")
    for index, path in enumerate(data.paths):
        model.classify(path)
        new, trained = calls[-1][0], data.select_images(np.array([index]), CPU)
        assert (new.size, new.ids.tolist()) == (trained.size, trained.ids.tolist())
        assert all(torch.equal(new.pixels(size), trained.pixels(size)) for size in (None, 7, 50))
        (uncropped, shapes), (trained_uncropped, trained_shapes) = new.uncropped(100), trained.uncropped(100)
        assert torch.equal(uncropped[:], trained_uncropped[:])
        assert torch.equal(shapes, trained_shapes)
    assert os.fsencode(root.name) not in repr(vars(new._sources[0])).encode()


def test_photos_are_resized_to_the_size_of_small_training_images(tmp_path, monkeypatch):
    file, _ = fit_model(NearestMean, write_image_directory(tmp_path / "pets", ["cat", "dog"], 5), tmp_path / "results")
    photos = write_image_directory(tmp_path / "photos", ["a", "b"], 3, sizes=PHOTO_SIZES)
    calls, reduced = (
        record_predictions(NearestMean, monkeypatch),
        LoadedBenchmark.resolve("ssl", data=f"{photos}@8px").data,
    )
    harness.load(file, method=NearestMean, device="cpu").classify_all(reduced.paths)
    new, expected = calls[0][0], reduced.select_images(np.arange(6), CPU)
    assert torch.equal(new.pixels(), expected.pixels())
    assert new.ids.tolist() == expected.ids.tolist() != reduced.catalog.ids.tolist()


def test_third_party_method_classifies_other_sizes_in_a_new_process(predict, tmp_path):
    write_image_directory(tmp_path / "new/deep", ["cat", "dog"], 3, sizes=PHOTO_SIZES, seed=1)
    for ignored_name in ("._a.jpg", "README.txt", ".hidden.png"):
        (tmp_path / "new" / ignored_name).touch()
    command = [sys.executable, "-m", "harness", "predict", predict.model, "new", "new/deep/cat/0.png"]
    process = subprocess.run([*command, "--method", "native.py:NativeSize"], capture_output=True, text=True, check=True)
    assert process.stdout.startswith("file,class,confidence,nearest_class\n")
    expected = [(str(Path(f"new/deep/{name}/{index}.png")), name) for name in ("cat", "dog") for index in range(3)]
    assert [(row["file"], row["class"]) for row in parse_csv(process.stdout)] == expected


def test_classify_takes_a_path_or_a_pillow_image(predict, tmp_path, monkeypatch):
    model = harness.load(predict.model, method="native.py:NativeSize")
    exif = Image.Exif()
    exif[0x0112] = 6
    file = save_image(make_photo(200, 150), tmp_path / "a.jpg", exif=exif)
    calls, opened = record_predictions(type(model.method), monkeypatch), Image.open(file)
    assert model.classify(file) == model.classify("a.jpg") == model.classify(opened)
    assert torch.equal(calls[0][0].pixels(), calls[2][0].pixels())
    assert opened.size == (200, 150)
    assert model.classify(Image.new("L", (30, 20), 120)).name == "dog"
    with pytest.raises(harness.InputError, match=r"missing\.jpg"):
        model.classify("missing.jpg")


class Fixed(NearestMean):
    def predict(self, images):
        return self.row.expand(len(images), -1)


class Cosines(Fixed):
    def probabilities(self, scores):
        return (10 * scores).softmax(1)


@pytest.mark.parametrize(
    ("cls", "row", "name", "confidence"),
    [
        (Fixed, [0, np.log(3), -np.inf], "dog", 0.75),
        (Fixed, [0.2, 0.1, 0.7], "unnamed cluster 1", 0.7),
        (Fixed, np.log([0.6, 0.4]), "cat", 0.6),
        (Fixed, [-1, 2], "dog", 1 / (1 + np.exp(-3))),
        (Cosines, [0.1, 0.3], "dog", 1 / (1 + np.exp(-2))),
        (Fixed, [0, np.nan], "NaN", None),
        (Fixed, [1.0], "shape", None),
    ],
)
def test_confidence_from_logits_probabilities_and_other_scores(cls, row, name, confidence):
    method = cls()
    method.row = torch.tensor(row)
    model = harness.Model(method, ["cat", "dog"], CPU)
    if confidence is None:
        with pytest.raises(harness.HarnessError, match=f"nearest_mean gave .*{name}"):
            model.classify(make_photo(8, 8))
    else:
        assert model.classify(make_photo(8, 8)) == (name, pytest.approx(confidence))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids such names")
def test_csv_escapes_names_for_spreadsheets_and_round_trips_as_labels(predict, tmp_path):
    classes = ["+1", "-x", "007", "7", "=1+1", "@a", 'a, "b"', "猫"]
    predict.fit(classes)
    files = [
        shutil.copy(tmp_path / f"pets/{name}/{index}.png", f"={index}{name}.png")
        for name in classes
        for index in (0, 1)
    ]
    assert predict(*map(Path, files), "--output out.csv").out == ""
    content = (tmp_path / "out.csv").read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    rows = parse_csv(content.decode())
    assert [row["file"] for row in rows] == [f"'{file}" for file in files]
    assert [row["class"] for row in rows[::2]] == ["'+1", "'-x", "'007", "7", "'=1+1", "'@a", 'a, "b"', "猫"]
    assert [row["class"] for row in predict(*map(Path, files), "--json").json[::2]] == classes
    assert load_test_dataset(open_data("out.csv")).catalog.classes == tuple(classes)


@pytest.mark.parametrize("name", ["cat", "'cat", "=1", "'=1", "''=1", "\t=1", "1e5", "'7", "1-2", "TRUE", "'", ""])
def test_unescape_cell_inverts_escape_cell(name):
    assert spreadsheet.unescape_cell(spreadsheet.escape_cell(name)) == name


@pytest.mark.parametrize("name", ["out.tsv", "out.XLSX", "out.safetensors"])
def test_output_with_another_format_suffix_is_rejected(predict, tmp_path, name):
    assert "End it in .csv" in predict("pets --output", name).err
    assert not (tmp_path / name).exists()


def test_only_earlier_predictions_are_overwritten(predict, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label\n")
    (tmp_path / "link.csv").symlink_to(predict.model)
    assert predict("pets --output corrected.csv").code == 0
    (tmp_path / "corrected.csv").write_bytes((tmp_path / "corrected.csv").read_bytes().replace(b",cat,", b",dog,", 1))
    for target in (
        Path("corrected.csv"),
        predict.model,
        *map(Path, ["pets/cat/0.png", "native.py", "labels.csv", "link.csv"]),
    ):
        before = target.read_bytes()
        assert predict("pets --output", target).code == 2
        assert target.read_bytes() == before
    for directory, count in (("pets", 10), ("pets/cat", 5)):
        assert predict(directory, "--output out.csv").code == 0
        assert len(parse_csv((tmp_path / "out.csv").read_text())) == count


def test_output_edited_during_prediction_is_not_overwritten(predict, tmp_path, monkeypatch):
    predict("pets --output out.csv")
    batches = new_images.iterate_batches

    def edit_then_load_batches(*arguments):
        (tmp_path / "out.csv").write_text("corrected")
        return batches(*arguments)

    monkeypatch.setattr(new_images, "iterate_batches", edit_then_load_batches)
    assert predict("pets --output out.csv").code == 2
    assert (tmp_path / "out.csv").read_text() == "corrected"


@pytest.mark.parametrize(("fault", "code"), [(KeyboardInterrupt, 130), (OSError(28, "No space left on device"), 1)])
def test_failure_preserves_the_earlier_output_and_leaves_no_temporary_file(predict, tmp_path, monkeypatch, fault, code):
    predict("pets --output out/a.csv")
    before, batches = (tmp_path / "out/a.csv").read_bytes(), new_images.iterate_batches

    def fail_after_first_batch(*arguments):
        yield next(batches(*arguments))
        raise fault

    monkeypatch.setattr(new_images, "iterate_batches", fail_after_first_batch)
    assert predict("pets/cat --output out/a.csv").code == code
    assert [file.read_bytes() for file in (tmp_path / "out").iterdir()] == [before]
    assert predict("pets").out == ""


def test_unreadable_files_are_reported_before_prediction_or_skipped(predict, tmp_path):
    clean = predict("pets").out
    (tmp_path / "pets/empty.png").touch()
    (tmp_path / "pets/dog/truncated.png").write_bytes((tmp_path / "pets/dog/0.png").read_bytes()[:100])
    rejected, skipping = predict("pets"), predict("pets --skip-unreadable")
    assert (rejected.code, rejected.out, skipping.out) == (2, "", clean)
    assert "predict output" not in rejected.err
    assert all(name in outcome.err for name in ("empty.png", "truncated.png") for outcome in (rejected, skipping))


def test_invalid_arguments_exit_2_with_a_message(predict, run_cli, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "native_size" not in {entry.name for entry in registry.list_entries("methods")}
    for outcome, message in [
        (predict("missing.jpg"), "no file or directory missing.jpg"),
        (predict("empty"), "no images in empty"),
        (predict("pets --output a.xlsx"), "End it in .csv"),
        (run_cli("predict", predict.model, "pets"), "--method file.py:Class"),
        (run_cli("predict pets/cat/0.png pets"), "not written by the harness"),
    ]:
        assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_memory_does_not_grow_with_the_number_of_photos(predict, tmp_path, monkeypatch):
    write_image_directory(tmp_path / "new", ["a", "b"], 50, sizes=[(200, 200)])
    # Built from strings, which interns the names now. During tracing, that could grow the intern table by megabytes.
    files = [tmp_path / f"new/{name}/{index}.png" for name in "ab" for index in range(50)]
    total_bytes = sum(file.stat().st_size for file in files)
    model = harness.load(predict.model, method="native.py:NativeSize")
    expected = model.classify_all(files)
    monkeypatch.setattr(new_images, "MAX_BATCH_BYTES", total_bytes // 20)
    monkeypatch.setattr(new_images.decode, "cpu_count", lambda: 2)
    tracemalloc.start()
    actual = model.classify_all(files)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert actual == expected
    assert peak < total_bytes / 3


def test_changed_clip_weights_are_rejected(run_cli, tmp_path):
    def write_weights(seed):
        torch.manual_seed(seed)
        safetensors.torch.save_file(open_clip.create_model("tiny-clip").state_dict(), tmp_path / "clip.safetensors")

    write_weights(0)
    root, settings = (
        write_image_directory(tmp_path / "pets", ["cat", "dog"], 5),
        {"backbone": "tiny-clip:clip.safetensors"},
    )
    file, _ = fit_model("zsclip", root, tmp_path / "results", settings=settings)
    replace(harness.load(file), weights=None).save("unknown.safetensors")
    before = run_cli("predict", file, "pets").out
    write_weights(1)
    rejected = run_cli("predict", file, "pets")
    assert (rejected.code, rejected.out, "not those that the model was fitted with" in rejected.err) == (2, "", True)
    assert "cannot be detected" in run_cli("predict unknown.safetensors pets").err
    write_weights(0)
    assert run_cli("predict", file, "pets").out == before != ""


@pytest.mark.parametrize(
    ("name", "scores"), [("simgcd", [0, 0.2]), ("cscowssl", [0, 0.2]), ("textgcd", [1, np.e**0.2])]
)
def test_cosine_scores_use_the_student_temperature(name, scores, monkeypatch):
    cls = BUILTIN_METHODS[name].load()
    monkeypatch.setattr(cls, "predict", lambda *_: torch.tensor([scores]))
    model = harness.Model(cls(cls.Config(student_temperature=0.1)), ["cat", "dog"], CPU)
    assert model.classify(make_photo(8, 8)) == ("dog", pytest.approx(1 / (1 + np.exp(-2))))
