"""The training images, and a sampler of batches that are half labeled."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.api.method import Task
from harness.kit.discovery.config import DiscoveryConfig
from harness.kit.discovery.losses import UNLABELED
from harness.training_loop.run_metadata import note


class TrainingSet:
    """`images` are the labeled images followed by the `pool`, whose entries in `labels` are `UNLABELED`."""

    def __init__(self, task: Task, config: DiscoveryConfig) -> None:
        labeled_indices = _select_balanced_indices(task.labels.cpu(), config.max_labeled)
        self.pool = task.unlabeled[: config.max_unlabeled]
        self.images = task.labeled[labeled_indices] + self.pool
        self.labeled_count = len(labeled_indices)
        self.labels = F.pad(task.labels[labeled_indices], (0, len(self.pool)), value=UNLABELED)
        self.mirror = task.mirror
        self.steps_per_epoch = config.steps_per_epoch or max(1, len(self.images) // config.batch_size)
        # On the device, so that a new epoch neither recompiles the step nor synchronizes.
        self.teacher_temperatures = torch.tensor(
            [config.compute_teacher_temperature(epoch) for epoch in range(config.epochs)], device=task.device
        )
        self._batch_size = config.batch_size
        pool_weight = self.labeled_count / max(1, len(self.pool))
        self._sampling_weights = torch.where(self.labels.cpu() == UNLABELED, pool_weight, 1.0)
        note(labels_used=self.labeled_count, unlabeled_used=len(self.pool))

    def sample_indices(self) -> Tensor:
        """A batch of host indices into `images`, with replacement. With a pool, half are labeled on average."""
        return torch.multinomial(self._sampling_weights, self._batch_size, replacement=True)


def _select_balanced_indices(labels: Tensor, limit: int | None) -> Tensor:
    """The sorted indices of each class's first image, then of each class's second, and so on up to `limit`."""
    sorted_labels, order = labels.sort(stable=True)
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels)
    count = max(limit or len(labels), int((ranks == 0).sum()))
    return ranks.argsort(stable=True)[:count].sort().values
