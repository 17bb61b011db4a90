"""An exported model gives the results of `harness predict`."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.api import registry
from harness.data import new_images
from harness.data.transform import ImageTransform
from harness.data.variants import Variant
from harness.kit.backbones import FeatureHead, load_backbone
from harness.runner.calibration import Calibration
from harness.runner.export import onnx_file
from harness.runner.export.graph import ExportGraph
from harness.runner.export.preprocessing import preprocess_images
from harness.runner.rejection import FeatureSpace, Rejector
from harness_methods.linear_probe import LinearProbe
from shipped_methods import load_tiny_settings
from support import NearestMean
from tiny_clip import CLASS_NAMES, TIMM_VIT, create_task, fit_tiny_method, generate_images

CPU = torch.device("cpu")
CLIP = "tiny-clip:random"
SHAPES = [(32, 32), (1, 1), (9, 20), (47, 33), (131, 200), (530, 701), (600, 41)]
METHOD_CASES = [
    ("linear_probe", {"backbone": TIMM_VIT}),
    ("zsclip", {}),
    ("gda", {"backbone": TIMM_VIT, "text_backbone": CLIP}),
    ("transclip", {"backbone": TIMM_VIT, "text_backbone": CLIP, "join_features": True}),
    ("coop", {}),
    ("fixmatch", {"finetune": "head"}),
]


def generate_photos(shapes=SHAPES):
    """Color blocks with noise, which shows any aliasing."""
    generator = np.random.default_rng(0)
    blocks = [Image.fromarray(generator.integers(200, size=(2, 2, 3), dtype=np.uint8)) for _ in shapes]
    return [
        np.asarray(image.resize(shape[::-1], Image.Resampling.NEAREST))
        + generator.integers(56, size=(*shape, 3), dtype=np.uint8)
        for image, shape in zip(blocks, shapes, strict=True)
    ]


def fit_model(name, settings, **fields):
    cls = registry.find_entry("methods", name).import_target()
    task = replace(create_task(), unlabeled=generate_images(12, seed=1))
    task = task.limited_to(cls(cls.Config()).advantages)
    method, _ = fit_tiny_method(cls, task, **load_tiny_settings(name) | settings)
    return harness.Model(method, list(CLASS_NAMES[: task.num_known]), CPU, **fields)


def classify_photos(model, photos):
    return model.classify_all([Image.fromarray(photo) for photo in photos], probabilities=True)


def stack_probabilities(predictions):
    return np.array([list(prediction.probabilities.values()) for prediction in predictions])


@pytest.fixture
def compile_onnx(monkeypatch):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
    openvino = pytest.importorskip("openvino", reason="needs OpenVINO: pip install --no-deps openvino")

    def compile_file(path):
        core = openvino.Core()
        network = core.read_model(path)
        classes = json.loads(network.get_rt_info(["framework", "classes"]).astype(str))
        return core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), classes

    return compile_file


def test_exported_file_gives_the_results_of_predict_in_openvino(run_cli, tmp_path, compile_onnx, capsys):
    classes = ["猫", 'a "b", c', "../d"]
    model = fit_model("linear_probe", {"backbone": "timm/test_resnet.r160_in1k@32:random"})
    photos = generate_photos()
    [backbone] = model.method.build_head(CPU).backbones
    feature_space = FeatureSpace(backbones=(backbone.name,), weights={backbone.name: None})
    # The first photo is the center, so it is accepted.
    center = feature_space.encode_images(harness.Images.from_tensor(torch.tensor(photos[0]).permute(2, 0, 1)[None]))[0]
    rejector = Rejector(feature_space, center, torch.zeros(len(center), 1), threshold=1e-3)
    calibration = Calibration(temperature=2, smoothing=0.1)
    replace(model, classes=classes, calibration=calibration, rejector=rejector).save("model.safetensors")
    for index, photo in enumerate(photos):
        Image.fromarray(photo).save(f"{index}.png")
    rows = run_cli("predict model.safetensors . --json").json

    assert run_cli("export model.safetensors --json").json["file"] == "model.onnx"
    assert [path.name for path in tmp_path.glob("*onnx*")] == ["model.onnx"]
    assert str(Path(harness.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    network, stored_classes = compile_onnx("model.onnx")
    assert stored_classes == classes
    probabilities = np.concatenate([network(photo[None])["probabilities"] for photo in photos])
    assert [classes[index] for index in probabilities.argmax(1)] == [row["nearest_class"] for row in rows]
    assert len({row["nearest_class"] for row in rows}) > 1
    rejected = [bool(network(photo[None])["rejected"][0]) for photo in photos]
    assert rejected == [row["class"] is None for row in rows]
    assert set(rejected) == {False, True}
    assert probabilities.max(1) == pytest.approx([row["confidence"] for row in rows], abs=0.01)
    batch = np.stack([photos[3], photos[3][::-1], photos[3]])
    assert network(batch)["probabilities"][2] == pytest.approx(probabilities[3], abs=1e-3)

    Path("0.png").rename("photo.jpg")
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert capsys.readouterr().out.startswith(rows[0]["class"])


def test_graph_keeps_scores_that_are_probabilities(monkeypatch):
    model, [photo] = fit_model("linear_probe", {"backbone": TIMM_VIT}), generate_photos(SHAPES[:1])
    head = model.method.build_head(CPU)
    distribution_head = replace(head, compute_scores=lambda features: head.compute_scores(features).softmax(1))
    monkeypatch.setattr(model.method, "build_head", lambda device: distribution_head)
    expected = stack_probabilities(classify_photos(model, [photo]))
    assert ExportGraph(model)(torch.tensor(photo[None])).numpy() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("name", "settings"), METHOD_CASES)
def test_graph_gives_the_probabilities_of_predict(name, settings):
    model, photos = fit_model(name, settings), generate_photos(SHAPES[2:5])
    graph = ExportGraph(model)
    probabilities = torch.cat([graph(torch.tensor(photo[None])) for photo in photos])
    assert probabilities.numpy() == pytest.approx(stack_probabilities(classify_photos(model, photos)), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), METHOD_CASES)
def test_every_kind_of_head_runs_in_openvino(name, settings, tmp_path, compile_onnx):
    model, photos = fit_model(name, settings), generate_photos()
    network, classes = compile_onnx(harness.export_model(model, tmp_path / "model.onnx"))
    predictions = classify_photos(model, photos)
    assert classes == list(predictions[0].probabilities)
    probabilities = np.concatenate([network(photo[None])["probabilities"] for photo in photos])
    assert probabilities == pytest.approx(stack_probabilities(predictions), abs=0.02)


@pytest.mark.parametrize("resize", ["center_crop", "stretch"])
@pytest.mark.parametrize(
    ("description", "fields"),
    [
        ({}, {}),
        ({"crop_fraction": 0.875}, {}),
        ({"squash": True}, {}),
        ({"squash": True}, {"image_size": 48}),
        ({}, {"variant": "@16px", "image_size": 16}),
    ],
)
def test_graph_resizes_like_predict(resize, description, fields, monkeypatch):
    model = harness.Model(NearestMean(), [], CPU, transform=ImageTransform(resize), **fields)
    backbone = load_backbone(CLIP, CPU)
    monkeypatch.setattr(backbone, "description", backbone.description.model_copy(update=description))
    photos = generate_photos()
    readable, _ = new_images.validate_images(list(map(Image.fromarray, photos)), model.transform)
    [images] = new_images.iterate_batches(
        readable, model.image_size, Variant(model.variant, resize), model.transform, CPU
    )
    pixels = torch.cat([preprocess_images(torch.tensor(photo[None]), model, backbone, None) for photo in photos])
    errors = (pixels - backbone.read_pixels(images)).abs()
    # Pillow resizes a tall image's columns first, which changes the rounding.
    assert errors.max() <= 2
    assert errors.mean() < 0.1


class ReversedProbe(LinearProbe):
    def predict(self, images):
        return -super().predict(images)


@pytest.mark.parametrize(
    ("method", "settings", "fields", "reason"),
    [
        ("simgcd", {}, {}, "does not define build_head"),
        ("supervised", {}, {}, "trained from scratch"),
        ("supervised", {"backbone": CLIP, "finetune": "last_block"}, {}, "finetune=last_block"),
        ("linear_probe", {}, {"variant": "@jpeg75"}, "JPEG"),
    ],
)
def test_other_models_are_refused_with_the_reason(run_cli, tmp_path, method, settings, fields, reason):
    cls = registry.find_entry("methods", method).import_target()
    harness.Model(cls(cls.Config(**settings)), ["a", "b"], CPU, **fields).save("model.safetensors")
    result = run_cli("export model.safetensors")
    assert (result.code, result.out) == (2, "")
    assert f"Cannot export this {method} model" in result.err
    assert reason in " ".join(result.err.split())
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_subclass_that_overrides_predict_is_refused(tmp_path):
    with pytest.raises(harness.InputError, match="overrides predict"):
        harness.export_model(harness.Model(ReversedProbe(), ["a", "b"], CPU), tmp_path / "model.onnx")


@pytest.mark.slow
def test_untraceable_head_and_oversized_weights_are_refused(tmp_path, monkeypatch):
    model = fit_model("zsclip", {})
    monkeypatch.setattr(onnx_file, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(harness.InputError, match="holds at most"):
        harness.export_model(model, tmp_path / "model.onnx")
    head = FeatureHead([load_backbone(CLIP, CPU)], lambda features: features if features.sum() > 0 else -features)
    monkeypatch.setattr(model.method, "build_head", lambda device: head)
    with pytest.raises(harness.InputError, match="PyTorch cannot convert it"):
        harness.export_model(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_invalid_output_and_missing_extra_are_refused(tmp_path, monkeypatch):
    model, path = harness.Model(LinearProbe(), ["a", "b"], CPU), tmp_path / "model.onnx"
    path.write_text("another model")
    for output, message in (None, "Pass output="), (tmp_path / "a.jpg", "End it in .onnx"), (path, "exists"):
        with pytest.raises(harness.InputError, match=message):
            harness.export_model(model, output)
    assert path.read_text() == "another model"
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(harness.InputError, match=r"pip install '\.\[onnx\]'"):
        harness.export_model(model, tmp_path / "new.onnx")
