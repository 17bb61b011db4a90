"""The labels-only baseline: FixMatch's network, optimizer, weak view and EMA weights, without the pool.

It is FixMatch (Sohn et al., 2020) with the unlabeled loss removed. `paper` keeps that paper's 2²⁰ steps.
"""

import torch.nn.functional as F
from torch import Tensor

import harness
from harness.kit import consistency, training
from harness.kit.views import ViewBatch


class Supervised(consistency.TrainingMethod):
    name = "supervised"
    base_advantages = harness.Advantages(class_count=False, unlabeled=False)

    def fit(self, task: harness.Task) -> None:
        views = self.build_views(task, task.labeled)
        network = self.build_network(views, task.num_outputs, norm_momentum=self.config.norm_momentum)
        loader = views.build_loader(training.Batches(len(task.labeled), self.config.batch_size, task.device), weak=1)

        def compute_losses(batch: ViewBatch, labels: Tensor) -> training.Losses:
            return {"loss": F.cross_entropy(network(views.augment("weak", batch)).float(), labels)}

        def load_batch(step: harness.Step) -> tuple[ViewBatch, Tensor]:
            batch = loader[step]
            return batch, task.labels[batch.indices]

        self.train(task, network, self.build_ema(network), compute_losses, load_batch)
