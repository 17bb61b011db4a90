"""The backbone interface: names, frozen outputs and trainable copies."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import harness
import tiny_clip
from harness.kit.backbones import BackboneName, load_backbone
from harness.training_loop import serialization
from harness.utils import hardware

TRANSFORMERS = ["tiny-clip:random", tiny_clip.TIMM_VIT, "tiny-registers:random", "tiny-siglip:random"]


class Config(harness.Config):
    backbone: BackboneName = "clip-b16"
    other: BackboneName | None = None


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("clip-b16", "ViT-B-16-quickgelu:openai"),
        ("clip-b16@224", "ViT-B-16-quickgelu:openai"),
        ("clip-b32@128", "ViT-B-32-quickgelu@128:openai"),
        ("siglip2-base", "ViT-B-16-SigLIP2:webli"),
        ("dinov2-small", "timm/vit_small_patch14_dinov2.lvd142m@224"),
        ("dinov2-base@112", "timm/vit_base_patch14_reg4_dinov2.lvd142m@112"),
        ("RN50:openai", "RN50:openai"),
    ],
)
def test_settings_store_canonical_names(name, expected):
    assert Config(other=name).other == expected
    assert Config(other=name).model_dump(mode="json") == {"backbone": "ViT-B-16-quickgelu:openai", "other": expected}


@pytest.mark.parametrize(("name", "message"), [("dinov2-small@100", "multiple of 14"), ("clip-b16@big", "16 to 2048")])
def test_invalid_size_is_rejected(name, message):
    with pytest.raises(ValueError, match=message):
        Config(backbone=name)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_every_finetune_depth_starts_from_the_frozen_features(name, float32):
    backbone, pixels = load_backbone(name, "cpu"), tiny_clip.generate_images(5, size=16).pixels()
    expected = backbone.encode_frozen(pixels, "head")
    assert expected.shape == (5, backbone.feature_dim)
    for finetune in ("head", "last_block", "all"):
        module, inputs = backbone.build_trainable(finetune), backbone.encode_frozen(pixels, finetune)
        features = torch.compile(copy.deepcopy(module), backend="eager", fullgraph=True)(inputs)
        torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("finetune", ["last_block", "all"])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_training_a_copy_gives_every_parameter_a_gradient_and_leaves_the_backbone_frozen(name, finetune):
    backbone, pixels = load_backbone(name, "cpu"), tiny_clip.generate_images(3).pixels()
    expected, module = backbone.encode_frozen(pixels, "head"), backbone.build_trainable(finetune)
    with hardware.autocast(backbone.device):
        module(backbone.encode_frozen(pixels, finetune))[:, 0].sum().backward()
    assert all(parameter.grad is not None and parameter.dtype == torch.float32 for parameter in module.parameters())
    torch.optim.SGD(module.parameters(), 1.0).step()
    assert torch.equal(backbone.encode_frozen(pixels, "head"), expected)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_frozen_tokens_do_not_depend_on_the_batch(name):
    backbone, pixels = load_backbone(name, "cpu"), tiny_clip.generate_images(7).pixels()
    tokens = backbone.encode_frozen(pixels, "last_block")
    assert tokens.ndim == 3
    assert torch.equal(backbone.encode_frozen(pixels[5:6], "last_block"), tokens[5:6])


def test_trainable_copies_load_in_a_new_process(tmp_path):
    pixels, cases = tiny_clip.generate_images(2).pixels(), []
    for name in [*TRANSFORMERS, "tiny-clip-resnet:random"]:
        backbone = load_backbone(name, "cpu")
        for finetune in ("last_block", "all") if name in TRANSFORMERS else ("all",):
            module, inputs = backbone.build_trainable(finetune).eval(), backbone.encode_frozen(pixels, finetune)
            cases.append((module, inputs, module(inputs)))
    serialization.write_state(tmp_path / "modules", cases)
    script = f"""
import pathlib, torch, {serialization.__name__} as state
for module, inputs, expected in state.read_state(pathlib.Path("modules"), torch.device("cpu")):
    torch.testing.assert_close(module(inputs), expected)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_last_block_of_a_convolutional_network_is_rejected():
    with pytest.raises(harness.InputError, match=r"the last block needs a vision transformer.*tiny-clip-resnet"):
        load_backbone("tiny-clip-resnet:random", "cpu").build_trainable("last_block")


def test_zero_shot_logits_need_a_text_encoder():
    backbone, images = load_backbone(tiny_clip.TIMM_VIT, "cpu"), tiny_clip.generate_images(2)
    assert not backbone.has_text_encoder
    with pytest.raises(harness.InputError, match="has no text encoder"):
        backbone.compute_zero_shot_logits(images, ["cat"])


@pytest.mark.parametrize("model", ["tiny-clip", "tiny-siglip"])
def test_another_size_resizes_the_position_embeddings(model, tmp_path, float32):
    path, images = tiny_clip.write_weights(tmp_path / "weights.safetensors", model), tiny_clip.generate_images(3)
    default, resized = (load_backbone(f"{model}{size}:{path}", "cpu") for size in ("", "@48"))
    assert (resized.name, resized.size) == (f"{model}@48:weights.safetensors", 48)
    assert resized.encode_frozen(images.pixels(), "last_block").shape[1] in (36, 37)
    assert not torch.equal(resized.image_features(images), default.image_features(images))
    assert F.cosine_similarity(resized.image_features(images), default.image_features(images)).min() > 0.9
