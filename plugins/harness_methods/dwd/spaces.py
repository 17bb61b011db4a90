"""Where diffusion happens: among pixels, or among the latents of an autoencoder that is trained first."""

from abc import ABC, abstractmethod

import torch
from diffusers import AutoencoderKL
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

import harness
from harness.kit import augment, training
from harness.kit.training import autocast
from harness_methods.dwd.config import DWDConfig
from harness_methods.dwd.losses import compute_autoencoder_loss


class Space(ABC):
    inputs: harness.Pixels
    """One row for each image, from which `encode` makes its latent."""

    def latents(self, indices: Tensor, *, mirror: bool = False) -> Tensor:
        return self.encode(self.inputs[indices], mirror=mirror)

    @abstractmethod
    def encode(self, inputs: Tensor, *, mirror: bool) -> Tensor:
        """Float32 latents from rows of `self.inputs`. With `mirror`, each is mirrored with probability 0.5."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """uint8 pixels."""


def to_signed(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


def to_pixels(signed: Tensor) -> Tensor:
    return ((signed.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


class PixelSpace(Space):
    def __init__(self, pixels: harness.Pixels) -> None:
        self.inputs = pixels

    def encode(self, inputs: Tensor, *, mirror: bool) -> Tensor:
        return to_signed(augment.flip(inputs) if mirror else inputs)

    def decode(self, latents: Tensor) -> Tensor:
        return to_pixels(latents)


class LatentSpace(Space):
    """Encodes each image, and its mirror image if asked to, once. Each use samples the posterior afresh."""

    def __init__(self, autoencoder: AutoencoderKL, images: harness.Images, size: int, *, mirror: bool) -> None:
        self.autoencoder = autoencoder.requires_grad_(False).eval()

        def encode_posteriors(pixels: Tensor) -> Tensor:
            views = [pixels, pixels.flip(3)] if mirror else [pixels]
            return torch.stack([autoencoder.encode(to_signed(view)).latent_dist.parameters for view in views], 1)

        self.inputs = training.apply(encode_posteriors, images, size)
        self.scale = 1.0
        self.scale = float(self.latents(torch.randperm(len(images), device=images.device)[:128]).std())

    def encode(self, inputs: Tensor, *, mirror: bool) -> Tensor:
        indices = torch.arange(len(inputs), device=inputs.device)
        views = torch.randint_like(indices, 2 if mirror else 1)
        return DiagonalGaussianDistribution(inputs[indices, views]).sample() / self.scale

    def decode(self, latents: Tensor) -> Tensor:
        with autocast(latents.device):
            return to_pixels(self.autoencoder.decode(latents * self.scale).sample)


def build_autoencoder(config: DWDConfig) -> AutoencoderKL:
    levels = len(config.autoencoder_multipliers)
    return AutoencoderKL(
        block_out_channels=[config.autoencoder_width * multiplier for multiplier in config.autoencoder_multipliers],
        down_block_types=["DownEncoderBlock2D"] * levels,
        up_block_types=["UpDecoderBlock2D"] * levels,
        layers_per_block=2,
        latent_channels=3,
    )


def train_autoencoder(config: DWDConfig, task: harness.Task, pixels: harness.Pixels) -> AutoencoderKL:
    autoencoder = build_autoencoder(config).to(task.device)
    loader = training.BatchLoader(pixels, training.Batches(len(pixels), config.autoencoder_batch_size, task.device))

    def compute_losses(batch: Tensor) -> dict[str, Tensor]:
        images = to_signed(augment.flip(batch) if task.mirror else batch)
        posterior = DiagonalGaussianDistribution(autoencoder.encode(images).latent_dist.parameters.float())
        reconstructions = autoencoder.decode(posterior.sample()).sample.float()
        return {"loss": compute_autoencoder_loss(images, reconstructions, posterior.kl())}

    options = training.get_optimizer_options(task.device)
    optimizer = torch.optim.Adam(autoencoder.parameters(), config.autoencoder_learning_rate, (0.5, 0.9), **options)
    train_step = training.Descent(compute_losses, optimizer)
    for step in harness.steps(config.autoencoder_steps, stage="autoencoder", keep=[autoencoder, train_step]):
        step.log(train_step(loader[step]))
    return autoencoder


def build_space(config: DWDConfig, task: harness.Task, size: int) -> Space:
    """The space of the labeled images followed by the pool, at `size` rounded up to one that the networks take."""
    halvings = len(config.denoiser_multipliers) - 1
    if config.autoencoder_steps:
        halvings += len(config.autoencoder_multipliers) - 1
    size += -size % 2**halvings
    images = task.labeled + task.unlabeled
    if not config.autoencoder_steps:
        return PixelSpace(images.at(size))
    return LatentSpace(train_autoencoder(config, task, images.at(size)), images, size, mirror=task.mirror)
