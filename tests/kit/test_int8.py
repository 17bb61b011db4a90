"""Image encoders under `quantization=int8`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.kit.backbones import load_backbone
from harness.kit.pretrained.int8 import Int8Linear
from harness.runner.splits import LoadedBenchmark
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import hardware
from tiny_clip import TIMM_VIT, generate_images

CPU = torch.device("cpu")
TRANSFORMERS = ["tiny-clip:random", "tiny-siglip:random", "tiny-registers:random", TIMM_VIT]
needs_kernel = pytest.mark.skipif(not hardware.has_int8_kernel(CPU), reason="needs an x86 CPU with AVX2")


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / (expected - expected.mean(0)).norm())


@torch.no_grad()
def compute_layer_error(in_features, outlier_scale):
    torch.manual_seed(0)
    source, inputs = nn.Linear(in_features, 48), torch.randn(20, in_features)
    inputs[:, 0] *= outlier_scale
    source.weight[:, 0] /= outlier_scale
    return compute_relative_error(Int8Linear(source, CPU)(inputs), source(inputs))


@pytest.mark.parametrize("in_features", [256, 48, 7])
def test_layer_matches_float32_at_any_width(in_features):
    assert compute_layer_error(in_features, 1) < 0.015


def test_rotation_reduces_the_error_from_an_outlier_channel(monkeypatch):
    error = compute_layer_error(256, 100)
    monkeypatch.setattr("harness.kit.pretrained.int8.ROTATION_BLOCK_SIZE", 1)
    assert error < 0.7 * compute_layer_error(256, 100)


@torch.no_grad()
def test_zero_weights_and_constant_inputs_give_the_bias():
    source = nn.Linear(32, 4)
    assert torch.equal(Int8Linear(source, CPU)(torch.zeros(1, 32))[0], source.bias)
    source.weight.zero_()
    assert torch.equal(Int8Linear(source, CPU)(torch.ones(1, 32))[0], source.bias)


@needs_kernel
def test_avx2_neither_saturates_nor_rounds_by_index():
    """oneDNN reads its instruction set once, so this needs a process. Weights of 127 show that it can saturate."""
    script = """
import torch
from harness.kit.pretrained import int8
encoder = int8.Int8Encoder(torch.nn.Identity(), torch.nn.Linear(768, 768), patch_count=49)
tokens = torch.randn(encoder.min_batch_size, 768)
assert torch.equal(encoder(tokens.flip(0)), encoder(tokens).flip(0))

int8.ROTATION_BLOCK_SIZE = 1
source, inputs = torch.nn.Linear(64, 64, bias=False).requires_grad_(False), torch.ones(64, 64)
source.weight.fill_(1)[::2] *= -1
inputs[:, 0] = 0
print((int8.Int8Linear(source, torch.device("cpu"))(inputs) / source(inputs) - 1).abs().max().item())
int8._quantize_weight = lambda weight: (127 * weight, torch.full([64], 1 / 127))
print((int8.Int8Linear(source, torch.device("cpu"))(inputs) / source(inputs) - 1).abs().max().item())
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    environment |= {"ATEN_CPU_CAPABILITY": "avx2", "OMP_NUM_THREADS": "1"}
    stdout = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2])
    error, unbounded_error = map(float, stdout.split())
    assert error < 0.01 < 0.4 < unbounded_error


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_features_are_near_float32_and_cached_separately(name):
    images = generate_images(12)
    expected = load_backbone(name, CPU).image_features(images)
    actual = load_backbone(name, CPU, quantization="int8").image_features(images)
    assert 0 < compute_relative_error(actual, expected) < 0.1
    assert torch.equal(load_backbone(name, CPU).image_features(images), expected)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_features_depend_on_neither_the_other_images_nor_the_thread_count(name, set_thread_count):
    backbone, pixels = load_backbone(name, CPU, quantization="int8"), generate_images(11).pixels()
    set_thread_count(1)
    expected = backbone.encode_images(pixels)
    set_thread_count(3)
    assert torch.equal(backbone.encode_images(pixels.flip(0)), expected.flip(0))
    assert torch.equal(backbone.encode_images(pixels[5:6]), expected[5:6])


@needs_kernel
@torch.no_grad()
def test_device_without_a_kernel_emulates_it_with_a_warning(monkeypatch):
    torch.manual_seed(0)
    source, inputs = nn.Linear(64, 48), torch.randn(20, 64)
    expected = Int8Linear(source, CPU)(inputs)
    monkeypatch.setattr(hardware, "has_int8_kernel", lambda device: False)
    quantization_error = compute_relative_error(source(inputs), expected)
    assert compute_relative_error(Int8Linear(source, CPU)(inputs), expected) < quantization_error / 10
    with RunMetadata().activate() as metadata:
        load_backbone("tiny-clip:random", CPU, quantization="int8")
    assert any("emulated in float32" in message for message in metadata.warnings)


def test_text_features_are_not_quantized():
    expected = load_backbone("tiny-clip:random", CPU).encode_texts(["a cat"])
    assert torch.equal(load_backbone("tiny-clip:random", CPU, quantization="int8").encode_texts(["a cat"]), expected)


def test_unsupported_uses_are_rejected():
    with pytest.raises(harness.InputError, match="needs a vision transformer"):
        load_backbone("tiny-clip-resnet:random", CPU, quantization="int8").image_features(generate_images(1))
    backbone = load_backbone("tiny-clip:random", CPU, quantization="int8")
    with pytest.raises(harness.InputError, match="needs finetune=head"):
        backbone.build_trainable("last_block")
    with pytest.raises(harness.InputError, match="needs quantization=none"):
        backbone.image_features(generate_images(1), torch.zeros(1, 2, 48))
    with pytest.raises(ValueError, match="expected one of none, int8"):
        load_backbone("tiny-clip:random", CPU, quantization="int4")


def test_real_weights_keep_their_features(clip_b32_backbone, samples_directory):
    data = LoadedBenchmark.resolve("ssl", data=samples_directory / "flowers-sample").data
    images = data.select_images(torch.arange(4).numpy(), CPU)
    expected = load_backbone(clip_b32_backbone, CPU).image_features(images)
    actual = load_backbone(clip_b32_backbone, CPU, quantization="int8").image_features(images)
    assert F.cosine_similarity(actual, expected).min() > 0.997
