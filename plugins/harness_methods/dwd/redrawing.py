"""Redrawing each pool image as a member of a known class."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import harness
from harness.kit.training import autocast
from harness_methods.dwd.config import DWDConfig
from harness_methods.dwd.diffusion import add_noise, solve
from harness_methods.dwd.networks import Denoiser
from harness_methods.dwd.spaces import Space


def compute_mean_directions(latents: Tensor) -> Tensor:
    return F.normalize(latents.mean((2, 3)))


def find_nearest_classes(latents: Tensor, labeled_directions: Tensor, labels: Tensor) -> Tensor:
    """The class of the labeled image whose spatial mean has the largest cosine with each latent's."""
    return labels[(compute_mean_directions(latents) @ labeled_directions.T).argmax(1)]


def redraw(config: DWDConfig, denoiser: Denoiser, latents: Tensor, classes: Tensor, noise: Tensor) -> Tensor:
    noised = add_noise(latents, noise, latents.new_full((len(latents),), config.start_time))
    with autocast(latents.device):
        return solve(
            partial(denoiser.predict_guided, classes=classes, guidance=config.guidance), noised, config.start_time
        )


@torch.no_grad()
def redraw_pool(
    config: DWDConfig, task: harness.Task, space: Space, denoiser: Denoiser
) -> tuple[harness.Images, Tensor]:
    """The redrawn images, in the pool's order, and the class that each was redrawn as."""
    indices = torch.arange(len(task.labeled) + len(task.unlabeled), device=task.device)
    labeled, pool = indices[: len(task.labeled)], indices[len(task.labeled) :][: config.redraw_limit]
    directions = torch.cat(
        [compute_mean_directions(space.latents(batch)) for batch in labeled.split(config.redraw_batch_size)]
    )
    batches = pool.split(config.redraw_batch_size)
    pixels: list[Tensor] = []
    targets: list[Tensor] = []
    for step in harness.steps(len(batches), stage="redraw", keep=[pixels, targets]):
        latents = space.latents(batches[step.index])
        if config.targets == "nearest":
            targets.append(find_nearest_classes(latents, directions, task.labels))
        else:
            targets.append(torch.randint(task.num_known, (len(latents),), device=task.device))
        pixels.append(space.decode(redraw(config, denoiser, latents, targets[-1], torch.randn_like(latents))).cpu())
    # A checkpoint hands its tensors back on the run's device.
    redrawn = torch.cat([batch.cpu() for batch in pixels])
    return harness.Images.from_tensor(redrawn).to(task.device), torch.cat(targets)
