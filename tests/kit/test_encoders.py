"""timm backbones, and validation of the `backbone` setting before any run."""

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import harness
import tiny_clip
from harness.kit import encoders
from harness.kit.pretrained.backbone import _create_instance
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import files, hardware
from harness.utils.errors import HarnessError

TINY_MODEL = "test_vit.r160_in1k"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def fail_download(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    _create_instance.cache_clear()


def write_weights(path, seed=0):
    torch.manual_seed(seed)
    safetensors.torch.save_file((model := timm.create_model(TINY_MODEL)).state_dict(), path)
    return model


def encode_with_metadata(backbone, images):
    with RunMetadata().activate() as metadata:
        return encoders.load(backbone, "cpu").image_features(images), metadata


@torch.no_grad()
def compute_reference_features(model, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([transform(Image.fromarray(image.permute(1, 2, 0).numpy())) for image in images])
    return F.normalize(model.eval().forward_head(model.forward_features(inputs), pre_logits=True), dim=1)


def test_weights_file_gives_timm_features_and_is_recorded_by_hash(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)
    images = tiny_clip.generate_images(5)
    for seed in (0, 1):
        model = write_weights(weights_path := tmp_path / "tiny.safetensors", seed)
        rng_state = torch.get_rng_state()
        features, metadata = encode_with_metadata(f"timm/{TINY_MODEL}:{weights_path}", images)
        assert torch.equal(torch.get_rng_state(), rng_state)
        torch.testing.assert_close(features, compute_reference_features(model, images), atol=2e-4, rtol=0)
        assert metadata.weights == {f"timm/{TINY_MODEL}:tiny.safetensors": files.hash_file(weights_path)}


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"])
def test_downloaded_weights_work_offline(name):
    path = huggingface_hub.try_to_load_from_cache(f"timm/{name}", "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"needs timm/{name}, which a run of linear_probe with that backbone downloads")
    images = tiny_clip.generate_images(2)
    features, metadata = encode_with_metadata(f"timm/{name}", images)
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": path})
    assert (features * compute_reference_features(model, images)).sum(1).min() > 0.995
    assert list(metadata.weights) == [f"timm/{name}"]
    assert None not in metadata.weights.values()
    assert metadata.warnings == []


def test_cached_features_need_no_model_and_depend_on_the_image_size(monkeypatch):
    images = tiny_clip.generate_images(5)
    features, metadata = encode_with_metadata("timm/test_vit@32:random", images)
    assert metadata.weights == {f"timm/{TINY_MODEL}@32:random": None}
    assert not torch.allclose(encode_with_metadata("timm/test_vit@64:random", images)[0], features, atol=0.01)
    assert encode_with_metadata("timm/test_vit@32:random", images[:0])[0].shape == (0, features.shape[1])
    _create_instance.cache_clear()
    monkeypatch.delattr(timm, "create_model")
    assert torch.equal(encode_with_metadata("timm/test_vit@32:random", images)[0], features)


@pytest.mark.parametrize("content", [b"damaged", safetensors.torch.save({"cls_token": torch.zeros(1, 1, 64)})])
def test_incomplete_weights_file_is_rejected(content, tmp_path):
    (weights_path := tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(harness.InputError, match="Cannot load the backbone"):
        encode_with_metadata(f"timm/{TINY_MODEL}:{weights_path}", tiny_clip.generate_images(1))


def test_download_error_has_manual_instructions(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    with pytest.raises(HarnessError, match=r"no network.*backbone=timm/test_vit.r160_in1k:/path"):
        encode_with_metadata("timm/test_vit", tiny_clip.generate_images(1))


@pytest.mark.parametrize(
    ("method", "backbone", "message"),
    [
        ("zsclip", "ViT-B-61", "Did you mean: ViT-B-16"),
        ("coop", "ViT-B-16:opnai", "Did you mean: openai"),
        ("gda", "ViT-B-16:/no/such.safetensors", "no weights file"),
        ("zsclip", "timm/resnet18", "METHOD.backbone=NAME"),
        ("linear_probe", "ViT-B-61", "Did you mean: ViT-B-16"),
        ("linear_probe", "timm/resnet18.a1_in1", "Did you mean: resnet18.a1_in1k"),
        ("linear_probe", "timm/zzz", "timm.list_pretrained()"),
        ("linear_probe", "timm/resnet18@big", "size of 16 to 2048"),
        ("linear_probe", "timm/resnet18:/no/such.safetensors", "no weights file"),
    ],
)
def test_invalid_backbone_name_exits_before_any_run(run_cli, tmp_path, method, backbone, message):
    outcome = run_cli(f"evaluate --protocol ssl --method supervised --method {method} --set backbone={backbone}")
    assert outcome.code == 2
    assert message in " ".join(outcome.err.split())
    assert not list(tmp_path.glob("results/*.json"))
