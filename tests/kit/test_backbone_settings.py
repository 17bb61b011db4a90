"""Backbones as users choose them: in settings, records and tables, and from plugins."""

import re
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torchvision

import harness
import tiny_clip
from harness.kit import clip
from harness.kit.backbones import BackboneName, TextBackboneConfig, load_backbone
from harness.kit.clip import building
from harness.utils import files
from support import NearestMean, write_image_directory

ROOT = next(directory for directory in Path(__file__).parents if (directory / "docs").is_dir())
METHOD_EXAMPLE, HOOK_EXAMPLE, NETWORK_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "backbones.md").read_text("utf-8"), re.DOTALL
)
EVALUATE = "evaluate --protocol ssl --seed 0"


@pytest.fixture
def offline(monkeypatch, tmp_path):
    def fail(*args, **kwargs):
        pytest.fail("Weights were requested.")

    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", fail)


def test_listing_shows_size_license_and_text_encoder(run_cli):
    rows = {row["name"]: row for row in run_cli("list backbones --json").json}
    assert [name for name, row in rows.items() if not row["text_encoder"]] == ["dinov2-small", "dinov2-base"]
    assert re.search(r"dinov2-small +22M +224 +Apache-2.0 +no", run_cli("list backbones").out)


@pytest.mark.parametrize(
    ("method", "setting", "message"),
    [
        ("promptsrc", "backbone=dinov2-small", "promptsrc: dinov2-small is not a CLIP model"),
        ("promptsrc", "backbone=RN50", "another kind of image tower"),
        ("finessl", "backbone=siglip2-base", "siglip2-base has another kind of image tower"),
        ("textgcd", "backbone=siglip2-base", "siglip2-base has another kind of image tower"),
        ("coop", "backbone=siglip2-base", "siglip2-base has another kind of text tower"),
        ("zsclip", "backbone=dinov2-base@112", "backbone=dinov2-base@112 has no text encoder"),
        ("gda", "text_backbone=dinov2-base", "text_backbone=dinov2-base has no text encoder"),
        ("gda", "text_backbone=clip-b33", "Did you mean: clip-b32"),
    ],
)
def test_unusable_backbone_is_rejected_before_any_download(run_cli, offline, method, setting, message):
    outcome = run_cli(f"{EVALUATE} --method {method} --set {setting}")
    assert outcome.code == 2
    assert message in " ".join(outcome.err.split())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"text_backbone": "clip-b16"}, ()),
        ({"backbone": "siglip2-base"}, ()),
        ({"backbone": "dinov2-small"}, ("ViT-B-32-quickgelu:openai",)),
        ({"backbone": "dinov2-small", "text_backbone": "clip-b32"}, ("ViT-B-32-quickgelu:openai",)),
    ],
)
def test_default_text_backbone_is_omitted_from_records(settings, expected):
    config = TextBackboneConfig(**settings)
    assert (config.auxiliary_models, list(config.model_dump())) == (expected, ["backbone"])


@pytest.mark.parametrize("method", ["gda", "transclip", "hybrid"])
def test_separate_text_backbone_is_declared_and_the_model_reloads(method, tmp_path):
    data = write_image_directory(tmp_path / "data", "abcd", 16)
    path = tiny_clip.write_weights(tmp_path / "text.safetensors")
    settings = {"backbone": tiny_clip.TIMM_VIT, "text_backbone": f"tiny-clip:{path}", "join_features": False}
    options = {"data": data, "shots": 3, "seed": 0, "results": tmp_path / "results", "save_models": True}
    [record] = harness.evaluate("owssl", method, settings=settings, **options)
    assert record.weights == {tiny_clip.TIMM_VIT: None, "tiny-clip:text.safetensors": files.hash_file(path)}
    assert record.advantages.auxiliary_models == ("tiny-clip:text.safetensors",)
    assert str(tmp_path) not in record.model_dump_json()
    [model_path] = (tmp_path / "results").glob("*.safetensors")
    scores = harness.load(model_path, device="cpu").scores(tiny_clip.generate_images(3))
    assert scores.shape == (3, 4)
    assert scores.isfinite().all()


def test_hybrid_without_names_loads_no_text_backbone(tmp_path, offline):
    settings = {"backbone": tiny_clip.TIMM_VIT, "use_names": False, "join_features": False}
    data = write_image_directory(tmp_path / "data", "ab", 8)
    [record] = harness.evaluate("ssl", "hybrid", data=data, shots=2, seed=0, settings=settings, results=tmp_path / "r")
    assert (list(record.weights), record.advantages.auxiliary_models) == ([tiny_clip.TIMM_VIT], ())


def test_image_features_need_no_text_tower_or_tokenizer(tmp_path, monkeypatch):
    path = tiny_clip.write_weights(tmp_path / "weights.safetensors")
    state = safetensors.torch.load_file(path)
    safetensors.torch.save_file({key: state[key] for key in state if key.startswith("visual.")}, path)
    monkeypatch.delattr(building, "load_tokenizer")
    assert load_backbone(f"tiny-clip:{path}", "cpu").image_features(tiny_clip.generate_images(2)).shape == (2, 24)


def test_declared_backbone_is_a_path_setting_under_any_name(tmp_path, monkeypatch):
    class Config(clip.ClipConfig):
        backbone: str = "tiny-clip:random"
        teacher: BackboneName | None = None
        title: str = "best"

    method = type("Declaring", (NearestMean,), {"name": "declaring", "Config": Config})
    monkeypatch.chdir(tmp_path)
    Path("best").write_text("weights")
    [record] = harness.evaluate("ssl", method, seed=0, settings={"teacher": "best"}, results=tmp_path / "results")
    assert (record.settings["teacher"], record.settings["title"]) == (
        f"best#{files.hash_file(Path('best'))[:16]}",
        "best",
    )
    assert Config.list_backbone_settings() == ["backbone", "teacher"]


def test_documented_method_runs_on_the_documented_plugin(run_cli, install_plugin, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delitem(sys.modules, "my_resnet", raising=False)
    (tmp_path / "my_resnet.py").write_text(NETWORK_EXAMPLE)
    (tmp_path / "prototypes.py").write_text(METHOD_EXAMPLE)
    install_plugin("my_plugin", HOOK_EXAMPLE)
    torch.manual_seed(0)
    state = {key: value for key, value in torchvision.models.resnet18().state_dict().items() if "fc" not in key}
    safetensors.torch.save_file(state, path := tmp_path / "my-resnet.safetensors")
    write_image_directory(tmp_path / "data", "ab", 6)
    outcome = run_cli(EVALUATE, "--data data --shots 2 --method prototypes.py --set backbone=my-resnet@32 --json")
    assert outcome.json[0]["weights"] == {"my-resnet@32": files.hash_file(path)}
    assert "convnext-tiny" in run_cli("list backbones").out


def test_table_shows_the_short_name(run_cli, install_plugin, tmp_path):
    install_plugin("my_plugin", HOOK_EXAMPLE.replace("timm/convnext_tiny.fb_in22k", "tiny-clip:random"))
    write_image_directory(tmp_path / "data", "ab", 6)
    assert run_cli(EVALUATE, "--data data --shots 2 --method zsclip --set backbone=convnext-tiny@16").code == 0
    [record] = harness.read_records(tmp_path / "results")
    assert record.settings["backbone"] == "tiny-clip@16:random"
    assert "| convnext-tiny@16 " in "".join(path.read_text() for path in (tmp_path / "results").glob("*.md"))


@pytest.mark.slow
def test_siglip2_classifies_flowers_and_reads_non_latin_names(samples_directory, tmp_path):
    if not isinstance(huggingface_hub.try_to_load_from_cache("timm/ViT-B-16-SigLIP2", "tokenizer.json"), str):
        pytest.skip("needs siglip2-base, which a run of zsclip with that backbone downloads")
    data = harness.Folder(samples_directory / "flowers-sample", names={"tiger lily": "참나리"})
    options = {"data": data, "shots": 2, "seed": 0, "results": tmp_path}
    [record] = harness.evaluate("ssl", "zsclip", settings={"backbone": "siglip2-base"}, **options)
    assert record.score >= 80
    assert record.warnings == []
