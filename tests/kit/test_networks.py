import math

import pytest
import torch
from pydantic import ValidationError
from torch import nn

import harness
from harness.api.images import StreamedPixels
from harness.kit.contrastive import info_nce
from harness.kit.networks import NetworkConfig, Normalize, ResNet, WideResNet
from harness.training_loop import serialization
from support import generate_noise


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("name", "outputs", "size", "count"),
    [
        ("wrn-28-2", 10, 32, 1_467_610),
        ("wrn-28-2", 100, 32, 1_479_220),
        ("wrn-28-8", 100, 32, 23_401_012),
        ("resnet-18", 10, 64, 11_173_962),
        ("resnet-18", 1000, 65, 11_689_512),
        ("resnet-50", 1000, 224, 25_557_032),
    ],
)
def test_published_parameter_counts(name, outputs, size, count):
    assert count_parameters(NetworkConfig(network=name).build(outputs, generate_noise(2, size))) == count


def test_wrn_37_2_has_a_fourth_stage():
    network = NetworkConfig(network="wrn-37-2").build(10, generate_noise(2, 32))
    assert network.body(torch.zeros(2, 3, 96, 96)).shape == (2, 256, 12, 12)
    assert WideResNet(10, stages=4, first_stride=2).body(torch.zeros(2, 3, 96, 96)).shape == (2, 256, 6, 6)


@pytest.mark.parametrize(
    ("depth", "width", "expected", "unused_count"),
    [(28, 2, [0.808469, 0.860197, 1.019288, 0.885978], 192), (10, 1, [0.857162, 1.095824, 0.960969, 0.906938], 96)],
)
def test_wide_resnet_matches_the_reference_outputs(depth, width, expected, unused_count):
    network, generator = WideResNet(10, depth=depth, width=width), torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.1 + (parameter.ndim == 1) * 0.5
    outputs = network(torch.randn(4, 3, 16, 16, generator=generator))
    assert outputs[:, 0].tolist() == pytest.approx(expected, abs=1e-4)
    outputs.sum().backward()
    assert sum(parameter.numel() for parameter in network.parameters() if parameter.grad is None) == unused_count


@pytest.mark.parametrize("name", ["wrn-10-1", "resnet-18"])
def test_classifier_takes_pixels_and_is_serializable(name, tmp_path):
    pixels = generate_noise(4, 12)
    network = NetworkConfig(network=name).build(7, pixels, norm_momentum=0.25).eval()
    assert network.features(pixels).shape == (4, network.feature_width)
    assert torch.equal(network(pixels), network.head(network.features(pixels)))
    assert {layer.momentum for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)} == {0.25}
    kernels = [parameter for parameter in network.parameters() if parameter.ndim == 4]
    assert all(kernel.is_contiguous(memory_format=torch.channels_last) for kernel in kernels)
    serialization.write_state(tmp_path / "network", network)
    torch.testing.assert_close(serialization.read_state(tmp_path / "network", pixels.device)(pixels), network(pixels))


@pytest.mark.parametrize("name", ["wrn-27-2", "wrn-4-1", "wrn-28-0", "wrn-28", "resnet-34", "vit", ""])
def test_unknown_network_is_rejected(name):
    with pytest.raises(ValidationError, match="use resnet-18"):
        NetworkConfig(network=name)


@pytest.mark.parametrize("network_class", [WideResNet, ResNet])
def test_invalid_depth_is_rejected(network_class):
    with pytest.raises(ValueError, match="depth"):
        network_class(10, depth=37)


def test_normalized_pixels_have_zero_mean_and_unit_variance():
    pixels = generate_noise(300, 8) // torch.tensor([1, 2, 5], dtype=torch.uint8).view(3, 1, 1)
    streamed = StreamedPixels(harness.Images.from_tensor(pixels), 8, uncropped=False)
    for source in (pixels, streamed):
        values = Normalize.of(source)(pixels)
        assert values.is_contiguous(memory_format=torch.channels_last)
        assert values.mean((0, 2, 3)).tolist() == pytest.approx([0, 0, 0], abs=1e-4)
        assert values.std((0, 2, 3)).tolist() == pytest.approx([1, 1, 1], abs=1e-4)


def test_statistics_sample_the_whole_of_a_large_dataset():
    pixels = torch.zeros(30_000, 3, 1, 1, dtype=torch.uint8)
    pixels[15_000:, 0] = 255
    normalize = Normalize.of(pixels)
    assert normalize.mean.flatten().tolist() == [0.5, 0, 0]
    assert normalize(pixels).isfinite().all()


def test_statistics_of_an_empty_dataset_are_rejected():
    with pytest.raises(harness.InputError, match="0 training images"):
        Normalize.of(generate_noise(0, 8))


def test_info_nce_matches_hand_computed_values():
    # Each row has cosine 1 with its positive and 0 with both negatives, at any norm.
    loss = info_nce(3 * torch.eye(2), torch.eye(2), temperature=0.5)
    assert loss.item() == pytest.approx(math.log(1 + 2 * math.exp(-2)))
    assert info_nce(torch.eye(2), torch.eye(2).flip(0), 0.5).item() == pytest.approx(math.log(2 + math.exp(2)))
