"""Training the denoiser, with the discriminator that weighs the pool for it."""

import torch
import torch.nn.functional as F
from torch import Tensor

import harness
from harness.kit import schedules, training
from harness_methods.dwd.config import DWDConfig
from harness_methods.dwd.diffusion import add_noise
from harness_methods.dwd.losses import compute_denoiser_loss, compute_discriminator_loss, compute_pool_weights
from harness_methods.dwd.networks import Denoiser, Discriminator
from harness_methods.dwd.spaces import Space

DENOISER_DECAY, DISCRIMINATOR_DECAY = 3e-3, 1e-4
EMA_DECAY = 0.9999


def compute_joint_losses(
    config: DWDConfig,
    denoiser: Denoiser,
    discriminator: Discriminator,
    latents: Tensor,
    labels: Tensor,
    times: Tensor,
    noise: Tensor,
) -> dict[str, Tensor]:
    """The first latents have `labels`; the rest are the pool's. Each term of `loss` reaches only its own network."""
    pool_size = len(latents) - len(labels)
    labeled, unlabeled = discriminator(latents).split([len(labels), pool_size])
    risk = compute_discriminator_loss(labeled, unlabeled, config.known_share)
    weights = compute_pool_weights(unlabeled, config.known_share)
    classes = F.pad(labels, (0, pool_size), value=denoiser.no_class)
    predicted = denoiser(add_noise(latents, noise, times), times, classes)
    error = compute_denoiser_loss(predicted, noise, config.pool_weight * weights)
    return {"loss": error + risk, "denoiser_loss": error, "discriminator_loss": risk, "mean_weight": weights.mean()}


def train_denoiser(config: DWDConfig, task: harness.Task, space: Space) -> Denoiser:
    """Returns the EMA denoiser."""
    denoiser = Denoiser(config, task.num_known).to(task.device)
    discriminator = Discriminator(config).to(task.device)
    labeled_batches = training.Batches(len(task.labeled), config.diffusion_labeled, task.device)
    pool_batches = training.Batches(
        len(task.unlabeled), config.diffusion_unlabeled, task.device, start=len(task.labeled)
    )
    loader = training.BatchLoader(space.inputs, labeled_batches, pool_batches)

    def compute_losses(latents: Tensor, labels: Tensor) -> dict[str, Tensor]:
        times, noise = torch.rand(len(latents), device=latents.device), torch.randn_like(latents)
        return compute_joint_losses(config, denoiser, discriminator, latents, labels, times, noise)

    groups = [
        {"params": list(denoiser.parameters()), "weight_decay": DENOISER_DECAY},
        {"params": list(discriminator.parameters()), "weight_decay": DISCRIMINATOR_DECAY},
    ]
    ema = training.Average(denoiser, EMA_DECAY, warmup=True)
    # The authors' EMA counts an update before it chooses the decay.
    ema.updates = 1
    optimizer = torch.optim.AdamW(groups, config.diffusion_learning_rate, **training.get_optimizer_options(task.device))
    train_step = training.Descent(compute_losses, optimizer, ema)
    for step in harness.steps(config.diffusion_steps, stage="diffusion", keep=[denoiser, discriminator, train_step]):
        indices, inputs = loader.load(step)
        latents, labels = space.encode(inputs, mirror=task.mirror), task.labels[indices[: config.diffusion_labeled]]
        step.log(train_step(latents, labels, rate_factor=schedules.compute_warmup(step.index, config.diffusion_warmup)))
    assert isinstance(ema.network, Denoiser)
    return ema.network
