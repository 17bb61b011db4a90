"""DWD's losses, schedules and solver against hand-computed values."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness_methods.dwd import diffusion, losses
from harness_methods.dwd.config import DWDConfig
from harness_methods.dwd.denoising import compute_joint_losses
from harness_methods.dwd.method import compute_sl_rate_factor
from harness_methods.dwd.networks import Denoiser, Discriminator


@pytest.mark.parametrize(("unlabeled", "expected", "gradients"), [(0.5, 0.32, [-0.6, 1]), (0.2, 0.04, [0.3, -1])])
def test_discriminator_minimizes_the_risk_unless_its_second_term_is_negative(unlabeled, expected, gradients):
    probabilities = torch.tensor([0.8, unlabeled], requires_grad=True)
    loss = losses.compute_discriminator_loss(probabilities[:1], probabilities[1:], 0.3)
    loss.backward()
    assert loss.item() == pytest.approx(expected, abs=1e-6)
    assert probabilities.grad.tolist() == pytest.approx(gradients)


def test_pool_weights_are_detached_and_between_zero_and_the_inverse_prior():
    weights = losses.compute_pool_weights(torch.tensor([0, 0.2, 0.5, 1], requires_grad=True), 0.3)
    assert weights.tolist() == pytest.approx([0, 0.322581, 1, 10 / 3], abs=1e-6)
    assert not weights.requires_grad


def test_denoiser_loss_weights_only_pool_images():
    errors = torch.tensor([1.0, 2, 3]).view(3, 1, 1, 1).expand(3, 3, 2, 2)
    loss = losses.compute_denoiser_loss(errors, torch.zeros_like(errors), torch.tensor([0.5, 3]))
    assert loss.item() == pytest.approx((1 + 0.5 * 4 + 3 * 9) / 3)


def test_reordering_a_batch_leaves_the_losses_unchanged():
    torch.manual_seed(0)
    config = DWDConfig(denoiser_width=32, denoiser_multipliers=[1], denoiser_blocks=1, discriminator="wrn-10-1")
    networks = Denoiser(config, 3), Discriminator(config)
    for weight in networks[0].parameters():
        weight.data += torch.randn_like(weight) / 20
    latents, noise = torch.randn(2, 8, 3, 8, 8)
    labels, times, order = torch.arange(3), torch.rand(8), torch.tensor([2, 0, 1, 7, 5, 3, 4, 6])
    expected = compute_joint_losses(config, *networks, latents, labels, times, noise)
    reordered = compute_joint_losses(config, *networks, latents[order], labels[order[:3]], times[order], noise[order])
    torch.testing.assert_close(reordered, expected)


def test_redrawing_starts_at_a_signal_amplitude_of_one_sixth():
    assert diffusion.compute_signal_fraction(torch.tensor(0.6)).item() == pytest.approx(0.026200, abs=1e-6)
    latents, noise = torch.eye(2).view(2, 2, 1, 1, 1)
    noised = diffusion.add_noise(latents, noise, torch.full((2,), 0.6))
    assert noised.flatten().tolist() == pytest.approx([0.161864, 0.986813], abs=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start_time", [0.05, 0.6, 1.0])
def test_solver_is_exact_given_the_true_noise(start_time):
    latents, noise = torch.randn(2, 5, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    noised = diffusion.add_noise(latents, noise, latents.new_full((5,), start_time))
    signal_fraction = math.exp(-0.1e-3 - 9.95e-6)
    expected = math.sqrt(signal_fraction) * latents + math.sqrt(1 - signal_fraction) * noise
    torch.testing.assert_close(diffusion.solve(lambda *_: noise, noised, start_time), expected)


@pytest.mark.parametrize(
    ("start_time", "expected"),
    [
        (0.05, [-1.3610242094, 0.2123420902, 1.8794361421]),
        (0.6, [-5.6533713591, -0.4159755998, 12.211294543]),
        (1.0, [-195.7001572049, -39.2942460375, 260.7605856464]),
    ],
)
def test_solver_matches_outputs_recorded_from_diffusers(start_time, expected):
    """Recorded with diffusers 0.44's DPMSolverSinglestepScheduler, on the same grid."""
    latents = torch.tensor([-1.5, 0.25, 2.0], dtype=torch.float64).view(3, 1, 1, 1)
    solved = diffusion.solve(lambda inputs, times: torch.sin(inputs + times.view(-1, 1, 1, 1)), latents, start_time)
    assert solved.flatten().tolist() == pytest.approx(expected, rel=1e-9)


def test_solver_neither_reads_from_the_device_nor_creates_host_tensors():
    device_types = set()

    class DeviceRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            device_types.update(argument.device.type for argument in args if isinstance(argument, torch.Tensor))
            return operator(*args, **(kwargs or {}))

    # A meta tensor has no values, so reading one raises.
    latents = torch.empty(2, 3, 4, 4, device="meta")
    with DeviceRecorder():
        diffusion.solve(lambda inputs, times: inputs * times.view(-1, 1, 1, 1), latents, 0.6)
    assert device_types == {"meta"}


def test_solver_takes_orders_3_3_3_1_on_equal_intervals_of_log_snr():
    solver_times = []
    diffusion.solve(lambda latents, times: solver_times.append(times) or latents, torch.ones(1, 3, 1, 1).double(), 0.6)
    log_snr = diffusion.compute_signal_fraction(torch.cat([*solver_times, torch.tensor([0.001])])).logit()
    assert (log_snr.diff() / (log_snr[-1] - log_snr[0])).tolist() == pytest.approx([1 / 12] * 9 + [1 / 4])


def test_classifier_loss_is_minimal_at_the_smoothed_label_and_ignores_novel_outputs():
    logits = torch.tensor([[0.865] + [0.015] * 9 + [5, 7]]).log().requires_grad_()
    loss = losses.compute_classifier_loss(logits, torch.tensor([0]), num_known=10, smoothing=0.15)
    loss.backward()
    assert loss.item() == pytest.approx(0.6924, abs=1e-4)
    assert logits.grad.abs().max() < 1e-6


def test_classifier_learning_rate_matches_cosine_annealing_stepped_once_per_period():
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([torch.zeros(1)], 1.0), T_max=5)
    for period in range(5):
        assert [compute_sl_rate_factor(4 * period + step_offset, 20, 4) for step_offset in range(4)] == pytest.approx(
            schedule.get_last_lr() * 4
        )
        schedule.optimizer.step()
        schedule.step()


def test_autoencoder_loss_is_the_summed_loss_divided_by_the_element_count():
    images = torch.zeros(2, 3, 2, 2)
    loss = losses.compute_autoencoder_loss(images, images - 0.5, torch.tensor([1e6, 3e6]))
    assert loss.item() == pytest.approx((12 * 0.5 + 2) / 12)
