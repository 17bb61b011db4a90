"""The settings that give the methods on frozen features the same inputs."""

import csv
import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import blobs
import harness
import tiny_clip
from blobs import TEST_IMAGES, fit_method
from harness.kit import clip
from harness.kit.backbones import (
    OPENAI_TEMPLATES,
    PoolSizeConfig,
    TemplatesConfig,
    build_joined_classifier,
    encode_joined_images,
)
from harness.results.bundled_records import read_bundled_records
from harness.results.rendering import render_html_tables
from harness.runner.configured_method import format_override, parse_overrides
from harness_methods.gda import Gda
from harness_methods.linear_probe import LinearProbe
from harness_methods.transclip import TransClip
from harness_methods.zsclip import ZeroShotClip
from support import write_image_directory


class HalfBackbone(blobs.MockBackbone):
    """Sees 24 of the 48 values, so that two of them together know more than either."""

    def __init__(self, name):
        self.columns = slice(24) if name == "first" else slice(24, None)

    def image_features(self, images):
        return self.encode_images(images.pixels())

    def encode_images(self, pixels):
        return F.normalize(super().encode_images(pixels)[:, self.columns])

    def view_features(self, views, indices):
        return self.encode_images(views(indices))

    def text_features(self, texts):
        return F.normalize(super().text_features(texts)[:, self.columns])


def test_joined_features_are_unit_halves_and_give_the_zero_shot_logits():
    backbones = first, second = HalfBackbone("first"), HalfBackbone("second")
    parts, texts = (
        [first.image_features(TEST_IMAGES), second.image_features(TEST_IMAGES)],
        second.text_features("01234"),
    )
    features = encode_joined_images(backbones, TEST_IMAGES)
    torch.testing.assert_close(features, torch.cat(parts, 1) * 0.5**0.5)
    torch.testing.assert_close(features @ build_joined_classifier(backbones, texts, 48).T, 100 * parts[1] @ texts.T)


@pytest.mark.parametrize(("cls", "settings"), [(LinearProbe, {}), (Gda, {}), (Gda, {"views": 2}), (TransClip, {})])
def test_join_features_fits_both_backbones_features(monkeypatch, cls, settings):
    monkeypatch.setattr(clip, "load", lambda name, device, quantization: HalfBackbone(name))
    task, settings = blobs.build_task([20] * 5, 200), {"backbone": "first", "text_backbone": "second", **settings}
    # Without the zero-shot logits, the second model can contribute only through the joined features.
    settings |= {Gda: {"mixing_weight": 1e4}, TransClip: {"text_weight": 0}}.get(cls, {})
    separate, joined = (
        blobs.compute_accuracy(fit_method(cls, task, join_features=join, **settings)[0].predict(TEST_IMAGES))
        for join in (False, True)
    )
    assert joined > separate + 5


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(LinearProbe, {"text_backbone": "clip-b32"}), (Gda, {"join_features": True}), (Gda, {"more_templates": []})],
)
def test_settings_without_effect_keep_the_row(cls, settings):
    config = cls.Config(**settings)
    assert (config.model_dump(), config.list_backbones()) == (cls.Config().model_dump(), [config.backbone])


@pytest.mark.parametrize("cls", [ZeroShotClip, Gda, TransClip])
def test_class_features_are_the_mean_over_the_templates(cls):
    task, name = blobs.build_task([2] * 5, 10, names="abcde"), "tiny-clip:random"
    method, _ = fit_method(cls, task, backbone=name, more_templates="{} on a plate")
    encode = clip.load(name, "cpu").text_features
    expected = F.normalize(encode(list("abcde")) + encode([f"{name} on a plate" for name in "abcde"]))
    torch.testing.assert_close(method.class_features, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("openai7", OPENAI_TEMPLATES), ("{} dish", ("{} dish",)), ("{}", ("{}",)), ('"[{}]"', ("[{}]",)), ("[]", ())],
)
def test_templates_are_parsed_from_the_command_line(text, expected):
    assert TemplatesConfig(**parse_overrides([f"more_templates={text}"], "--set")).more_templates == expected


@pytest.mark.parametrize(("text", "message"), [("openai8", "expected openai7"), ("[a{},b{}]", "is not valid JSON")])
def test_invalid_templates_exit_2(run_cli, text, message):
    outcome = run_cli(f"evaluate --protocol ssl --method zsclip --set more_templates={text}")
    assert (outcome.code, message in outcome.err) == (2, True)


@pytest.mark.parametrize("value", ["null", None, "{}", {}, {"a": 1}, "[1]", [1], "[a", '"a"', '"a" b', " a", "{a} b"])
def test_set_can_express_any_value(value):
    assert parse_overrides([format_override("key", value)], "--set") == {"key": value}


def test_pool_selection_keeps_the_smallest_ids_in_order():
    ids = list(map(bytes, TEST_IMAGES.ids))
    smallest_ids = set(sorted(ids)[:100])
    selected = PoolSizeConfig(max_pool_size=100).select_pool(TEST_IMAGES)
    assert list(map(bytes, selected.ids)) == [image_id for image_id in ids if image_id in smallest_ids]


def test_transclip_encodes_only_the_selected_pool(monkeypatch):
    settings, task = blobs.install_two_backbones(monkeypatch), blobs.build_task([2] * 5, 60)
    limited, _ = fit_method(TransClip, task, max_pool_size=25, **settings)
    expected, _ = fit_method(TransClip, replace(task, unlabeled=limited.config.select_pool(task.unlabeled)), **settings)
    assert len(limited.features) == 35
    assert torch.equal(limited.predict(TEST_IMAGES), expected.predict(TEST_IMAGES))


def test_tables_show_templates_and_both_backbones_and_models_reload(tmp_path):
    data, results = write_image_directory(tmp_path / "data", "abcd", 8), tmp_path / "results"
    settings = {"backbone": tiny_clip.TIMM_VIT, "text_backbone": "tiny-clip:random", "join_features": True}
    options = {"data": data, "shots": 2, "seed": 0, "results": results, "save_models": True}
    records = harness.evaluate(
        "owssl", ["linear_probe", "gda"], settings=settings | {"more_templates": "openai7"}, **options
    )
    lines = (results / "leaderboard.md").read_text("utf-8").replace("\\", "").splitlines()
    probe_row, gda_row = (next(line for line in lines if f"| {name} " in line) for name in ("linear_probe", "gda"))
    assert all(f"| {tiny_clip.TIMM_VIT}, tiny-clip:random " in row for row in (probe_row, gda_row))
    assert "templates" not in probe_row
    assert "more_templates=openai7" in gda_row
    assert "8 templates" in gda_row
    assert "more_templates=openai7" in harness.build_table(records).render().replace("\\", "")
    images = tiny_clip.generate_images(3)
    shapes = {harness.load(path, device="cpu").scores(images).shape for path in results.glob("*.safetensors")}
    assert shapes == {(3, 2), (3, 4)}


def test_tables_show_the_templates_of_shipped_records():
    expected = {"hybrid": 8, "promptsrc": 60, "cscowssl": 80, "gda": 1, "linear_probe": 0}
    records = [
        record for record in read_bundled_records() if record.method in expected and record.method_version == "1"
    ]
    records = [record for record in records if "more_templates" not in record.changed]
    table = harness.build_table(records)
    rows = csv.DictReader(io.StringIO(table.render("csv").lstrip("\ufeff")))
    assert {row["method"]: int(row["template_count"]) for row in rows} == expected
    assert {row.title for row in table.rows} >= {"hybrid (8 templates)", "promptsrc (60 templates)", "gda"}
    assert "8 templates" in render_html_tables([record for record in records if record.method == "hybrid"])
