"""SimCLR initialization of a classifier's body (Chen et al., ICML 2020): trained on a task, or read from a file."""

import pickle
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from harness.api.images import Pixels
from harness.kit import augment, schedules
from harness.kit.contrastive import info_nce
from harness.kit.networks import MAX_SMALL_IMAGE_SIZE, Classifier
from harness.kit.training import Batches, BatchLoader, Descent, decay_groups, get_optimizer_options
from harness.training_loop import loop
from harness.training_loop.run_metadata import used_weights
from harness.utils.errors import InputError
from harness.utils.files import expand_user, hash_file

TEMPERATURE = 0.5
EMBEDDING_DIM = 128
WEIGHT_DECAY = 1e-4
WARMUP_FRACTION = 0.02


def pretrain(
    network: Classifier, pixels: Pixels, *, steps: int, batch_size: int, learning_rate: float, mirror: bool
) -> None:
    """Train the body through a temporary projector, as the stage `simclr`. Small images are not blurred."""
    feature_dim, device = network.feature_width, network.normalize.mean.device
    projector = nn.Sequential(
        nn.Linear(feature_dim, feature_dim),
        nn.BatchNorm1d(feature_dim),
        nn.ReLU(),
        nn.Linear(feature_dim, EMBEDDING_DIM),
    )
    model = nn.ModuleList([network.body, projector.to(device)])

    def compute_losses(batch: Tensor) -> dict[str, Tensor]:
        views = augment.contrastive(batch.repeat(2, 1, 1, 1), mirror=mirror, blur=batch.shape[3] > MAX_SMALL_IMAGE_SIZE)
        first, second = projector(network.features(views)).chunk(2)
        return {"loss": info_nce(first, second, TEMPERATURE)}

    groups = decay_groups(model.parameters(), WEIGHT_DECAY)
    optimizer = torch.optim.SGD(groups, learning_rate, 0.9, **get_optimizer_options(device))
    train_step = Descent(compute_losses, optimizer)
    loader = BatchLoader(pixels, Batches(len(pixels), batch_size, device, drop_last=True))
    for step in loop.steps(steps, stage="simclr", keep=[train_step, model]):
        warmup = schedules.compute_warmup(step.index, WARMUP_FRACTION * steps)
        step.log(train_step(loader[step], rate_factor=warmup * schedules.compute_half_cosine(step.fraction)))


def load(network: Classifier, path: Path) -> None:
    """Fill the whole body from a file of named tensors, and record the file's hash. Other entries are ignored.

    The names are those of `network.body`, which for a ResNet are torchvision's. `shortcut` may stand for `downsample`.
    """
    path = expand_user(path)
    try:
        if path.suffix == ".safetensors":
            saved = safetensors.torch.load_file(path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError:
        raise InputError(f"{path} is not a safetensors or PyTorch file that holds only tensors") from None

    weights = network.body.state_dict()
    for name, expected in weights.items():
        saved_tensor = (
            saved.get(name, saved.get(name.replace("downsample", "shortcut"))) if isinstance(saved, dict) else None
        )
        if isinstance(saved_tensor, Tensor) and saved_tensor.shape == expected.shape:
            weights[name] = saved_tensor
        elif expected.is_floating_point():
            raise InputError(f"{path} does not fit the network: it lacks {name} of shape {list(expected.shape)}")
    network.body.load_state_dict(weights)
    used_weights(path.name, hash_file(path))
