"""Resolution of CLIP backbone names, and the side effects of loading."""

import gc
import os
import random
import subprocess
import sys
import weakref
import zipfile

import huggingface_hub
import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch

import harness
import tiny_clip
from harness.kit import clip
from harness.kit.clip import weights
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import files


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """An empty cache, and no downloads."""

    def fail_download(*args, **kwargs):
        raise ConnectionError("no\nnetwork")

    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)


@pytest.fixture
def weights_path(tmp_path):
    return tiny_clip.write_weights(tmp_path / "tiny.safetensors", "tiny-clip-gelu")


def load_with_metadata(backbone):
    with RunMetadata().activate() as metadata:
        return clip.load(backbone, "cpu"), metadata


def test_every_load_records_the_weights_without_their_directory(weights_path):
    for _ in range(2):
        assert load_with_metadata(f"tiny-clip-gelu:{weights_path}")[1].weights == {
            "tiny-clip-gelu:tiny.safetensors": files.hash_file(weights_path)
        }
        assert load_with_metadata("tiny-clip:random")[1].weights == {"tiny-clip:random": None}


def test_changed_weights_file_invalidates_cached_features(weights_path):
    images, stat_result = tiny_clip.generate_images(2), weights_path.stat()
    first, metadata = load_with_metadata(f"tiny-clip-gelu:{weights_path}")
    original_features = first.image_features(images), first.text_features(["cat"])
    tiny_clip.write_weights(weights_path, "tiny-clip-gelu", seed=1)
    os.utime(weights_path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    second, second_metadata = load_with_metadata(f"tiny-clip-gelu:{weights_path}")
    assert second_metadata.weights != metadata.weights
    assert not torch.equal(second.image_features(images), original_features[0])
    assert not torch.equal(second.text_features(["cat"]), original_features[1])


def test_features_are_cached_per_activation_and_precision(weights_path):
    images = tiny_clip.generate_images(2)
    variants = [("", torch.float32), ("-quickgelu", torch.float32), ("", torch.bfloat16)]
    models = [clip.load(f"tiny-clip-gelu{suffix}:{weights_path}", "cpu", dtype=dtype) for suffix, dtype in variants]
    assert len({model.image_features(images).numpy().tobytes() for model in models}) == 3


def test_relative_path_resolves_against_the_working_directory(tmp_path, monkeypatch):
    for seed in (0, 1):
        (directory := tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(directory)
        path = tiny_clip.write_weights(directory / "w.safetensors", seed=seed)
        assert load_with_metadata("tiny-clip:w.safetensors")[0].description.weights.sha256 == files.hash_file(path)


def test_corrupt_cached_description_is_recomputed(weights_path, tmp_path):
    expected = load_with_metadata(f"tiny-clip-gelu:{weights_path}")[0].description
    [description_path] = (tmp_path / "cache" / "backbones").iterdir()
    description_path.write_text(description_path.read_text().replace('"size":32', '"size":33'))
    assert load_with_metadata(f"tiny-clip-gelu:{weights_path}")[0].description == expected


def test_cached_run_does_not_import_open_clip_and_gives_the_same_logits(weights_path, tmp_path):
    images, model = tiny_clip.generate_images(5), clip.load(f"tiny-clip-gelu:{weights_path}", "cpu")
    torch.save(images.pixels(), tmp_path / "pixels")
    expected = model.logits(model.image_features(images), model.text_features(["cat", "dog"]))
    script = f"""
import sys, torch, harness, harness_methods.zsclip
model = harness.kit.clip.load({f"tiny-clip-gelu:{weights_path}"!r}, "cpu")
images = harness.Images.from_tensor(torch.load("pixels"))
torch.save(model.logits(model.image_features(images), model.text_features(["cat", "dog"])), "warm")
assert not {{"open_clip", "torchvision"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert torch.equal(torch.load(tmp_path / "warm"), expected)


def test_image_features_do_not_depend_on_the_batch(tmp_path, monkeypatch):
    images, model = tiny_clip.generate_images(7), clip.load("tiny-clip:random", "cpu")
    batch_features = model.image_features(images)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "another"))
    assert torch.equal(model.image_features(images[2:3]), batch_features[2:3])


def test_loading_preserves_rng_state_and_random_weights_are_deterministic(weights_path):
    def sample_generators():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed_generators(value):
        torch.manual_seed(value), np.random.seed(value), random.seed(value)

    features = []
    for value in (0, 1):
        seed_generators(value)
        expected = sample_generators()
        seed_generators(value)
        # Load three models, so that each is evicted from the process's cache before the second iteration.
        for backbone in ("tiny-clip-resnet:random", f"tiny-clip-gelu:{weights_path}", "tiny-clip:random"):
            last_features = clip.load(backbone, "cpu").encode_images(tiny_clip.generate_images(1).pixels())
        assert sample_generators() == expected
        features.append(last_features)
    assert torch.equal(*features)


def test_least_recently_used_backbone_is_released():
    model = clip.load("tiny-clip:random", "cpu")
    assert clip.load("tiny-clip:random", torch.device("cpu")) is model
    tower = weakref.ref(model.image_tower)
    del model
    clip.load("tiny-clip-gelu:random", "cpu"), clip.load("tiny-clip-resnet:random", "cpu")
    gc.unfreeze()  # An earlier test module may have loaded the model.
    gc.collect()
    assert tower() is None


def test_model_built_in_inference_mode_supports_backpropagation(weights_path):
    model = clip.load(f"tiny-clip-gelu:{weights_path}", "cpu")
    with torch.inference_mode():
        model.text_features(["cat"])
    prompts = torch.ones(1, 2, 32, requires_grad=True)
    model.text_tower(model.text_tower.pack(["cat"], 2), prompts).sum().backward()
    assert prompts.grad.any()


@pytest.mark.parametrize(
    ("backbone_name", "name", "size"),
    [
        ("ViT-B-16:openai", "ViT-B-16-quickgelu:openai", 224),
        ("ViT-B/32", "ViT-B-32-quickgelu:openai", 224),
        ("rn50x4", "RN50x4-quickgelu:openai", 288),
        ("ViT-L/14@336px", "ViT-L-14-336-quickgelu:openai", 336),
        ("ViT-B-16-quickgelu:LAION2B-s34b-b88k", "ViT-B-16:laion2b_s34b_b88k", 224),
    ],
)
def test_tag_determines_the_activation_and_cached_weights_need_no_request(
    backbone_name, name, size, weights_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda repository, filename: str(weights_path))
    model = clip.load(backbone_name, "cpu")
    assert (model.name, model.size, model.description.quick_gelu) == (name, size, "quickgelu" in name)


def test_tag_determines_the_preprocessing(weights_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda repository, filename: str(weights_path))
    assert load_with_metadata("ViT-L-14:laion2b_s32b_b82k")[0].description.mean == (0.5, 0.5, 0.5)
    assert load_with_metadata("ViT-L-14:openai")[0].description.mean == open_clip.OPENAI_DATASET_MEAN
    assert load_with_metadata("ViT-B-16-SigLIP:webli")[0].description.squash


def test_download_error_is_one_line_with_manual_instructions(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda repository, filename: None)
    expected_pattern = r"no network.*timm/resnet50_clip.openai.*backbone=RN50-quickgelu:/path"
    with pytest.raises(harness.HarnessError, match=expected_pattern) as error_info:
        clip.load("RN50", "cpu")
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("backbone_name", "message"),
    [
        ("ViT-B-61:openai", "Did you mean: .*ViT-B-16"),
        ("ViT-B16", "Did you mean: ViT-B-16"),
        ("ViT-B-16:opnai", r"Did you mean: openai\?"),
        ("ViT-H-14", "Choose from: laion2b_s32b_b79k"),
        ("ViT-B-16:/no/such/weights", "no weights file at /no/such/weights"),
        ("missing.safetensors", "no weights file at missing.safetensors"),
        ("ViT-B-16:.", "it is a directory"),
        ("hf-hub:laion/CLIP-ViT-B-32", "MODEL:TAG"),
    ],
)
def test_invalid_backbone_name_is_rejected(backbone_name, message):
    with pytest.raises(harness.InputError, match=message):
        clip.load(backbone_name, "cpu")


def test_weights_path_with_unknown_activation_is_rejected_with_a_hint(weights_path):
    with pytest.raises(harness.InputError, match=r"shapes of tiny-clip-gelu.*backbone=tiny-clip-gelu-quickgelu:"):
        clip.load(str(weights_path), "cpu")


def test_known_weights_get_quick_gelu_in_any_format(weights_path, tmp_path, monkeypatch):
    state = safetensors.torch.load_file(weights_path)
    monkeypatch.setitem(weights.OPENAI_FINGERPRINTS, weights.compute_fingerprint(state), "tiny-clip-gelu")
    checkpoint_path = tmp_path / "epoch:3.pt"
    torch.save({"state_dict": {f"module.{key}": value.bfloat16() for key, value in state.items()}}, checkpoint_path)
    for backbone_name in (str(weights_path), str(checkpoint_path), f"tiny-clip-gelu:{checkpoint_path}"):
        model = clip.load(backbone_name, "cpu")
        assert model.name.startswith("tiny-clip-gelu-quickgelu:")
        assert model.image_tower.last.quick_gelu


def test_unknown_weights_for_an_openai_architecture_cause_a_warning(weights_path):
    assert "name ViT-B-16-quickgelu" in load_with_metadata(f"ViT-B-16:{weights_path}")[1].warnings[0]
    assert load_with_metadata(f"ViT-B-16-quickgelu:{weights_path}")[1].warnings == []


def test_openai_weights_are_detected(clip_weights_path):
    assert clip.load(str(clip_weights_path), "cpu").name == "ViT-B-16-quickgelu:open_clip_model.safetensors"


def test_invalid_weights_files_are_rejected(weights_path, tmp_path):
    def assert_rejected(path, message, model="tiny-clip:"):
        with pytest.raises(harness.InputError, match=message):
            clip.load(f"{model}{path}", "cpu").image_features(tiny_clip.generate_images(1))

    assert_rejected(weights_path, "Cannot load the backbone tiny-clip:tiny.safetensors.*size mismatch")
    weights_path.write_bytes(weights_path.read_bytes()[:5000])
    assert_rejected(weights_path, "Cannot read .*tiny.safetensors")
    torch.save(torch.nn.Linear(2, 2), path := tmp_path / "other.pt")
    assert_rejected(path, "Cannot read")
    torch.save(torch.nn.Linear(2, 2).state_dict(), path)
    assert_rejected(path, "Cannot tell which open_clip model", model="")
    torch.save({"vision_model.post_layernorm.weight": torch.ones(2)}, path)
    assert_rejected(path, "layout of `transformers`")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/constants.pkl", "")
    assert_rejected(path, "TorchScript archive.*ViT-B-16:openai")
