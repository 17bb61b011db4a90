"""SimGCD's optimizer, training loop and inference, for any loss over two views of a batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from harness.api.images import Images
from harness.kit import training
from harness.kit.backbones import load_backbone
from harness.kit.discovery import token_cache
from harness.kit.discovery.config import DiscoveryConfig
from harness.kit.discovery.training_set import TrainingSet
from harness.training_loop import loop
from harness.utils import hardware


class Batch(NamedTuple):
    features: Tensor
    """`[2B, feature_dim]`, unnormalized: the first views, then the second views."""
    labels: Tensor
    """`[B]`, with `UNLABELED` for the pool's images."""
    indices: Tensor
    """`[B]`, into the training set."""
    teacher_temperature: Tensor | float


type LossFunction = Callable[[Batch], training.Losses]


class Trainer:
    """SGD with one cosine schedule over all stages.

    `last_block` maps tokens to features. It and `text_blocks` start at `block_learning_rate`, and `heads` at
    `learning_rate`.
    """

    def __init__(
        self,
        config: DiscoveryConfig,
        training_set: TrainingSet,
        last_block: nn.Module,
        *,
        heads: Sequence[nn.Module],
        text_blocks: Sequence[nn.Module] = (),
        momentum: float,
        weight_decay: float,
    ) -> None:
        self._config, self._training_set, self._last_block = config, training_set, last_block
        self._device = device = training_set.labels.device
        learning_rates = ([last_block, *text_blocks], config.block_learning_rate), (heads, config.learning_rate)
        groups = [
            group | {"lr": learning_rate}
            for modules, learning_rate in learning_rates
            for group in training.decay_groups(nn.ModuleList(modules).parameters(), weight_decay)
        ]
        optimizer = torch.optim.SGD(groups, momentum=momentum, **training.get_optimizer_options(device))
        self._train_step = training.Descent(self._compute_losses, optimizer)
        self._checkpointed = [self._train_step, *heads, *text_blocks]
        images = training_set.images
        sample_views = token_cache.build_view_sampler(
            load_backbone(config.backbone, device), images, training_set.mirror
        )
        self._load_pairs = token_cache.build_pair_loader(sample_views, len(images), device, config.view_bank)

    def run_stage(self, stage: str, epochs: range, loss_function: LossFunction) -> None:
        """Minimize `loss_function` during `epochs`, which are numbered from the start of the first stage."""
        training_set = self._training_set
        for step in loop.steps(len(epochs) * training_set.steps_per_epoch, stage=stage, keep=self._checkpointed):
            epoch, indices = epochs[step.index // training_set.steps_per_epoch], training_set.sample_indices()
            losses = self._train_step(
                loss_function,
                self._load_pairs(indices),
                hardware.upload(indices, self._device),
                training_set.teacher_temperatures[epoch],
                rate_factor=self._config.compute_rate_factor(epoch),
            )
            step.log(losses)

    def _compute_losses(
        self, loss_function: LossFunction, tokens: Tensor, indices: Tensor, teacher_temperature: Tensor
    ) -> training.Losses:
        labels = self._training_set.labels[indices]
        return loss_function(Batch(self._last_block(tokens), labels, indices, teacher_temperature))


def predict_cosines(backbone_name: str, last_block: nn.Module, classifier: nn.Module, images: Images) -> Tensor:
    """The classifier's output for each image's center crop."""
    load_tokens = token_cache.build_center_crop_loader(load_backbone(backbone_name, images.device), images)
    return token_cache.collect_rows(
        lambda indices: classifier(last_block(load_tokens(indices))), len(images), images.device, "scoring"
    )
