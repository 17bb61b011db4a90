"""DWD's four stages, and their baselines. Each job reduces the other three stages to a minimum."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

import harness
from benchmarks import views
from benchmarks.baseline import Baseline, FirstStep, Tuning, ViewDataset, build_baseline_classifier
from benchmarks.job import JobContext, require_match
from benchmarks.step_job import StepJob, force_float32
from harness.kit import augment
from harness.kit.training import Losses
from harness_methods.dwd import losses
from harness_methods.dwd.denoising import compute_joint_losses
from harness_methods.dwd.diffusion import add_noise, solve
from harness_methods.dwd.networks import Denoiser, Discriminator
from harness_methods.dwd.redrawing import redraw
from harness_methods.dwd.spaces import build_autoencoder, to_pixels, to_signed

NO_AUTOENCODING = {"autoencoder_steps": 1, "autoencoder_batch_size": 2}
NO_DIFFUSION = {"diffusion_steps": 1, "diffusion_labeled": 2, "diffusion_unlabeled": 2}
NO_REDRAWING = {"redraw_limit": 1}
NO_CLASSIFIER = {"steps": 1, "batch_size": 2}
SMALL_AUTOENCODER = {"autoencoder_width": 32, "autoencoder_multipliers": [1, 1]}
SMALL_DENOISER = {"denoiser_width": 32, "denoiser_multipliers": [1], "denoiser_blocks": 1, "attention_levels": 0}


class AutoencoderBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        self.autoencoder = build_autoencoder(config).to(task.device)
        self.optimizer = torch.optim.Adam(self.autoencoder.parameters(), config.autoencoder_learning_rate, (0.5, 0.9))
        self.sources = [(ViewDataset(task.labeled + task.unlabeled, views.build_flip()), config.autoencoder_batch_size)]

    def prepare_inputs(self, batch: list[Tensor]) -> Sequence[Any]:
        return batch[:1]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return [augment.flip(first_step.batch[0])]

    def compute_losses(self, pixels: Tensor) -> Losses:
        images = to_signed(pixels)
        posterior = DiagonalGaussianDistribution(self.autoencoder.encode(images).latent_dist.parameters.float())
        reconstructions = self.autoencoder.decode(posterior.sample()).sample.float()
        return {"loss": losses.compute_autoencoder_loss(images, reconstructions, posterior.kl())}


class DiffusionBaseline(Baseline):
    """Encodes each batch in its training step, as is standard in latent diffusion."""

    def __init__(self, config: Any, task: harness.Task) -> None:
        self.config, self.labels = config, task.labels
        self.autoencoder = build_autoencoder(config).to(task.device).requires_grad_(False)
        self.denoiser = self.ema_source = Denoiser(config, task.num_known).to(task.device)
        self.discriminator = Discriminator(config).to(task.device)
        weights = [*self.denoiser.parameters(), *self.discriminator.parameters()]
        self.optimizer = torch.optim.AdamW(weights, config.diffusion_learning_rate)
        self.sources = [
            (ViewDataset(task.labeled, views.build_flip()), config.diffusion_labeled),
            (ViewDataset(task.unlabeled, views.build_flip()), config.diffusion_unlabeled),
        ]

    def prepare_inputs(self, labeled: list[Tensor], pool: list[Tensor]) -> Sequence[Any]:
        posterior = self.autoencoder.encode(to_signed(torch.cat([labeled[0], pool[0]]))).latent_dist
        return posterior.sample().float(), self.labels[labeled[1]]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return first_step.batch

    def compute_losses(self, latents: Tensor, labels: Tensor) -> Losses:
        times, noise = torch.rand(len(latents), device=latents.device), torch.randn_like(latents)
        return compute_joint_losses(self.config, self.denoiser, self.discriminator, latents, labels, times, noise)


class ClassifierBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        self.config, self.labels, self.known_class_count = config, task.labels, task.num_known
        self.network = build_baseline_classifier(config, task.num_outputs, task.labeled)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), config.sl_learning_rate)
        self.sources = [(ViewDataset(task.labeled, views.build_strong()), 2 * config.batch_size)]

    def prepare_inputs(self, batch: list[Tensor]) -> Sequence[Any]:
        return batch[0], self.labels[batch[1]]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        # The harness's color statistics also include the redrawn images.
        self.network.normalize.load_state_dict(first_step.statistics)
        return first_step.views[0], first_step.batch[1]

    def compute_losses(self, pixels: Tensor, labels: Tensor) -> Losses:
        logits = self.network(pixels).float()
        return {
            "loss": losses.compute_classifier_loss(logits, labels, self.known_class_count, self.config.label_smoothing)
        }


def redraw_in_two_passes(config: Any, denoiser: Denoiser, latents: Tensor, classes: Tensor, noise: Tensor) -> Tensor:
    """Redraw `latents` with separate conditional and unconditional forward passes."""

    def predict_guided(latents: Tensor, times: Tensor) -> Tensor:
        unconditional = denoiser(latents, times, torch.full_like(classes, denoiser.no_class))
        return (1 + config.guidance) * denoiser(latents, times, classes) - config.guidance * unconditional

    noised = add_noise(latents, noise, latents.new_full((len(latents),), config.start_time))
    return solve(predict_guided, noised, config.start_time)


class DwdJob(StepJob):
    method = "dwd"
    tiny_settings = SMALL_AUTOENCODER | SMALL_DENOISER | {"network": "wrn-10-1", "discriminator": "wrn-10-1"}

    def count_training_images(self, context: JobContext) -> int:
        """A small count: all images are encoded before diffusion, and step time does not depend on the count."""
        return context.scale_count(100, 60)


class Autoencoder(DwdJob):
    baseline, stage = AutoencoderBaseline, "autoencoder"
    settings = NO_DIFFUSION | SMALL_DENOISER | NO_REDRAWING | NO_CLASSIFIER
    batch_settings, cpu_divisor = ("autoencoder_batch_size",), 4


class Diffusion(DwdJob):
    baseline, stage = DiffusionBaseline, "diffusion"
    settings = NO_AUTOENCODING | NO_REDRAWING | NO_CLASSIFIER
    batch_settings, cpu_divisor = ("diffusion_labeled", "diffusion_unlabeled"), 4


class Classifier(DwdJob):
    baseline = ClassifierBaseline
    settings = NO_AUTOENCODING | SMALL_AUTOENCODER | NO_DIFFUSION | SMALL_DENOISER | NO_REDRAWING


class Redraw(DwdJob):
    stage = "redraw"
    settings = NO_AUTOENCODING | NO_DIFFUSION | NO_CLASSIFIER
    batch_settings, cpu_divisor = ("redraw_batch_size",), 50

    def count_timed_steps(self, context: JobContext) -> int:
        return 4

    def count_training_images(self, context: JobContext) -> int:
        return context.scale_count(1300 if context.on_gpu else 70, 60)

    @torch.no_grad()
    def time_baseline(self, context: JobContext, tuned: bool) -> list[float]:
        configured_method, tuning = self.configure_method(context), Tuning(context, tuned)
        config = configured_method.config
        task = self.create_split(context).build_task(configured_method.advantages, context.device)
        networks = DiffusionBaseline(config, task)
        batches = tuning.create_stream(
            ViewDataset(task.unlabeled, views.build_center_crop(32)), config.redraw_batch_size
        )

        def run_step() -> Tensor:
            pixels, indices = next(batches)
            with tuning.autocast():
                latents = networks.autoencoder.encode(to_signed(pixels)).latent_dist.sample().float()
                classes, noise = indices % task.num_known, torch.randn_like(latents)
                latents = redraw_in_two_passes(config, networks.denoiser.eval(), latents, classes, noise)
                return to_pixels(networks.autoencoder.decode(latents).sample).cpu()

        return [tuning.time_step(run_step)]

    @torch.no_grad()
    def check(self, context: JobContext) -> None:
        config, device = self.configure_method(context).config, context.device
        denoiser = Denoiser(config, self.classes).to(device).eval()
        # A new denoiser's last layers are zero, so perturb the weights to get nonzero predictions.
        for weight in denoiser.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)
        latents, noise = torch.randn(2, 2, 3, 16, 16, device=device)
        inputs = config, denoiser, latents, torch.arange(2, device=device), noise
        with force_float32():
            actual, expected = redraw(*inputs), redraw_in_two_passes(*inputs)
        error = float((actual - expected).norm() / expected.norm())
        require_match(error < 1e-3, f"the redrawn latents differ by {error:.2%}")
