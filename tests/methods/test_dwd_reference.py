"""DWD against values that the authors' code (khtks/DWD) gave in float32 on the same weights and inputs."""

import zlib

import numpy as np
import pytest
import torch

from harness.utils import hardware
from harness_methods.dwd.config import DWDConfig
from harness_methods.dwd.denoising import compute_joint_losses
from harness_methods.dwd.networks import Denoiser, Discriminator
from harness_methods.dwd.redrawing import compute_mean_directions, find_nearest_classes, redraw

CONFIG = DWDConfig(denoiser_width=32)


def generate_tensor(name, *shape):
    """NumPy's legacy generator guarantees the same stream in every version."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def build_networks():
    """The published networks, with a narrower U-Net. No layer stays at zero, as that would hide those before it."""
    networks = Denoiser(CONFIG, 10), Discriminator(CONFIG)
    for network in networks:
        for name, weight in network.named_parameters():
            values = generate_tensor(name, *weight.shape)
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.data = values / weight[0].numel() ** 0.5 if weight.ndim > 1 else is_gain + values / 10
    networks[0].embed_class[0].weight.data[10] = 0
    return networks


def generate_batch():
    """Twelve latents, the labels of the first four, and a time and noise for each."""
    latents, noise = generate_tensor("latents", 12, 3, 16, 16), generate_tensor("noise", 12, 3, 16, 16)
    return latents, torch.tensor([7, 0, 9, 3]), generate_tensor("times", 12).sigmoid(), noise


def compute_gradient_norm(network):
    return float(torch.stack([weight.grad.double().norm() for weight in network.parameters()]).norm())


def test_published_denoiser_has_the_reference_parameter_count():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in Denoiser(DWDConfig(), 10).parameters()) == 70_700_547


def test_losses_and_gradients_match_the_reference():
    """The reference ran without its shuffle, which misaligns the pool weights with their images."""
    denoiser, discriminator = build_networks()
    losses = compute_joint_losses(CONFIG, denoiser, discriminator, *generate_batch())
    losses["loss"].backward()
    assert losses["denoiser_loss"].item() == pytest.approx(4.671663, rel=1e-4)
    assert losses["discriminator_loss"].item() == pytest.approx(0.593757, rel=1e-4)
    assert losses["mean_weight"].item() == pytest.approx(1.449076, rel=1e-4)
    assert compute_gradient_norm(denoiser) == pytest.approx(8.819505, rel=1e-3)
    assert compute_gradient_norm(discriminator) == pytest.approx(49.48283, rel=1e-3)
    first_layer, last_layer = denoiser.unet.conv_in.weight.grad, discriminator.head[-1].weight.grad
    assert first_layer.flatten()[:4].tolist() == pytest.approx([-0.003561, 0.007857, 0.019104, -0.011882], abs=2e-5)
    assert last_layer.flatten()[:4].tolist() == pytest.approx([0.069406, 0.075698, 0.032217, 0.107831], abs=2e-5)


@torch.no_grad()
def test_guided_solver_trajectory_matches_the_reference(monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)
    denoiser, _ = build_networks()
    latents, labels, _, noise = generate_batch()
    calls = []
    denoiser.register_forward_pre_hook(
        lambda _, inputs: calls.append([tensor.flatten()[0].item() for tensor in inputs])
    )
    redrawn = redraw(CONFIG, denoiser, latents[:4], labels, noise[:4])
    values, times, _ = zip(*calls, strict=True)
    assert times == pytest.approx(
        [0.6, 0.509065, 0.407894, 0.301196, 0.202345, 0.125589, 0.074057, 0.042148, 0.023122, 0.012046], abs=2e-5
    )
    assert values == pytest.approx(
        [1.01766, 1.97302, 3.32605, 5.13869, 6.78155, 7.82293, 8.32203, 8.52915, 8.61369, 8.64865], abs=3e-3
    )
    assert redrawn[:, 1, 3, 5].tolist() == pytest.approx([-9.18111, -6.34071, 21.82995, 4.88856], abs=3e-3)


def test_target_classes_match_the_reference():
    latents, labels, _, _ = generate_batch()
    classes = find_nearest_classes(latents[4:], compute_mean_directions(latents[:4]), labels)
    assert classes.tolist() == [9, 3, 0, 9, 0, 7, 9, 0]
