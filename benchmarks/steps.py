"""The methods that train a convolutional network from scratch, and their baselines."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
from benchmarks import views
from benchmarks.baseline import Baseline, FirstStep, ViewDataset, build_baseline_classifier
from benchmarks.step_job import StepJob
from harness.kit import consistency, simclr
from harness.kit.contrastive import info_nce
from harness.kit.training import Losses, decay_groups
from harness_methods import ccl, owmatch
from harness_methods.fixmatch import FixMatchLoss


class SupervisedBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        self.config, self.labels = config, task.labels
        self.network = self.ema_source = build_baseline_classifier(
            config, task.num_outputs, task.labeled + task.unlabeled
        )
        groups = decay_groups(self.network.parameters(), config.weight_decay)
        self.optimizer = torch.optim.SGD(groups, config.learning_rate, 0.9, nesterov=True)
        self.sources = [(ViewDataset(task.labeled, views.build_weak()), config.batch_size)]

    def prepare_inputs(self, labeled: list[Tensor], *pool: list[Tensor]) -> Sequence[Any]:
        return torch.cat([labeled[0], *(view for batch in pool for view in batch[:-1])]), self.labels[labeled[-1]]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return first_step.views[0], first_step.batch[1]

    def compute_losses(self, pixels: Tensor, labels: Tensor) -> Losses:
        return {"loss": F.cross_entropy(self.network(pixels), labels)}


class FixMatchBaseline(SupervisedBaseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        super().__init__(config, task)
        pool = ViewDataset(task.labeled + task.unlabeled, views.build_weak(), views.build_strong())
        self.sources = [*self.sources, (pool, config.batch_size * config.unlabeled_ratio)]
        self.loss = self.build_loss(task)

    def build_loss(self, task: harness.Task) -> nn.Module:
        return FixMatchLoss(self.config)

    def compute_losses(self, pixels: Tensor, labels: Tensor) -> Losses:
        features = self.network.features(pixels)
        unused = labels.new_empty(0)
        return self.loss(consistency.Batch.split_outputs(self.network.head(features), features, labels, unused, unused))


class SimClrBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        images = task.labeled + task.unlabeled
        self.network = build_baseline_classifier(config, task.num_outputs, images)
        feature_dim = self.network.feature_width
        self.network.head = nn.Sequential(
            nn.Linear(feature_dim, feature_dim),
            nn.BatchNorm1d(feature_dim),
            nn.ReLU(),
            nn.Linear(feature_dim, simclr.EMBEDDING_DIM),
        ).to(task.device)
        groups = decay_groups(self.network.parameters(), simclr.WEIGHT_DECAY)
        self.optimizer = torch.optim.SGD(groups, config.simclr_learning_rate, 0.9)
        self.sources = [(ViewDataset(images, *[views.build_contrastive(blur=False)] * 2), config.batch_size)]

    def prepare_inputs(self, batch: list[Tensor]) -> Sequence[Any]:
        return [torch.cat(batch[:2])]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return first_step.views

    def compute_losses(self, pixels: Tensor) -> Losses:
        first, second = self.network(pixels).chunk(2)
        return {"loss": info_nce(first, second, simclr.TEMPERATURE)}


class OwMatchBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        images, self.labels = task.labeled + task.unlabeled, task.labels
        self.network = self.ema_source = build_baseline_classifier(config, task.num_outputs, images)
        self.network.head = owmatch.CosineHead(self.network.feature_width, task.num_outputs).to(task.device)
        self.objective = owmatch.Objective(config, config.batch_size, task.num_known, task.num_outputs).to(task.device)
        self.optimizer = torch.optim.SGD(
            self.network.parameters(), config.learning_rate, 0.9, weight_decay=config.weight_decay
        )
        crops = [views.build_small_crop(math.ceil(32 * config.small_crop_side))] * config.small_crops
        transforms = views.build_weak("constant"), views.build_weak("constant"), views.build_strong(), *crops
        labeled_batch_size = max(1, config.batch_size * len(task.labeled) // len(images))
        self.sources = (
            (ViewDataset(task.labeled, *transforms), labeled_batch_size),
            (ViewDataset(task.unlabeled, *transforms), config.batch_size - labeled_batch_size),
        )

    def prepare_inputs(self, labeled: list[Tensor], pool: list[Tensor]) -> Sequence[Any]:
        first, second, strong, *crops = map(torch.cat, zip(labeled[:-1], pool[:-1], strict=True))
        return first, second, strong, torch.cat(crops), self.labels[labeled[-1]]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return *first_step.views, first_step.batch[1]

    def compute_losses(self, *inputs: Tensor) -> Losses:
        return self.objective(self.network, *inputs)


class CclBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        images, self.config, self.labels = task.labeled + task.unlabeled, config, task.labels
        self.ema_source = build_baseline_classifier(config, task.num_known, images)
        self.network = ccl.Branches(self.ema_source, task.num_known).to(task.device)
        self.priors = ccl.Priors(task.labels.bincount())
        groups = self.network.build_decay_groups(config.weight_decay)
        self.optimizer = torch.optim.SGD(groups, config.learning_rate, 0.9, nesterov=True)
        self.sources = [
            (ViewDataset(task.labeled, views.build_weak(), *[views.build_contrastive()] * 2), config.batch_size),
            (
                ViewDataset(images, views.build_weak(), *[views.build_strong()] * 2),
                config.batch_size * config.unlabeled_ratio,
            ),
        ]

    def prepare_inputs(self, labeled: list[Tensor], pool: list[Tensor]) -> Sequence[Any]:
        pixels = torch.cat([labeled[0], *pool[:3], *labeled[1:3]])
        return pixels, self.labels[labeled[-1]], pool[-1] >= len(self.labels)

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return first_step.views[0], first_step.batch[1], first_step.batch[3]

    def compute_losses(self, pixels: Tensor, labels: Tensor, unlabeled: Tensor) -> Losses:
        outputs = self.network(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            return ccl.compute_ccl_losses(outputs, labels, unlabeled, self.priors, self.config)


class Supervised(StepJob):
    method, baseline = "supervised", SupervisedBaseline


class FixMatch(StepJob):
    method, baseline = "fixmatch", FixMatchBaseline
    check_settings = {"threshold": 0}


class OwMatch(StepJob):
    method = "owmatch"
    baseline: type[Baseline] = OwMatchBaseline
    protocol, split = "owssl", {"share": 0.5}
    settings = {"simclr_steps": 0}
    cpu_divisor = 4
    check_settings = {"threshold_start": 0.01, "threshold_floor": 0}


class SimClr(OwMatch):
    baseline, stage = SimClrBaseline, "simclr"
    settings = {"steps": 1}


class Ccl(StepJob):
    method, baseline = "ccl", CclBaseline
    check_settings = {"threshold": 0, "energy_threshold": -100}
