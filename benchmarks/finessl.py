"""FineSSL's step, and its baseline on stock open_clip."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
from benchmarks import data, views
from benchmarks.baseline import Baseline, FirstStep, Standardize, ViewDataset
from benchmarks.job import JobContext
from benchmarks.step_job import StepJob
from benchmarks.stock import StockClip
from harness.kit.training import Losses
from harness_methods.finessl import INITIAL_SCALE, LearningStatus, compute_finessl_losses


class FineSslBaseline(Baseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        clip, pool_images = StockClip(config.backbone, task.device), task.labeled + task.unlabeled
        self.config, self.labels, self.tower = config, task.labels, clip.model.visual
        self.normalize = Standardize.of(pool_images.at())
        depth, width = len(self.tower.transformer.resblocks), self.tower.transformer.width
        self.prompts = nn.Parameter(0.02 * torch.randn(depth, config.prompt_tokens, width, device=task.device))
        self.heads = nn.Parameter(torch.randn(2, task.num_known, width, device=task.device))
        self.scales = nn.Parameter(torch.full([2, 1, 1], INITIAL_SCALE, device=task.device))
        self.learning_status = LearningStatus(len(pool_images), task.num_known).to(task.device)
        self.optimizer = torch.optim.SGD(
            [self.prompts, self.heads, self.scales], config.learning_rate, 0.9, weight_decay=config.weight_decay
        )
        weak, strong = (views.build_padded_crop(clip.size, is_strong) for is_strong in (False, True))
        self.sources = [
            (ViewDataset(task.labeled, weak), config.batch_size),
            (ViewDataset(pool_images, weak, strong, strong), config.batch_size * config.unlabeled_ratio),
        ]

    def prepare_inputs(self, labeled: list[Tensor], pool: list[Tensor]) -> Sequence[Any]:
        return pool[0], torch.cat([labeled[0], *pool[1:3]]), self.labels[labeled[-1]], pool[-1]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        _, labels, pool = first_step.batch
        return *first_step.views, labels, pool.indices

    def compute_losses(self, weak_pixels: Tensor, pixels: Tensor, labels: Tensor, indices: Tensor) -> Losses:
        """`pixels` holds the labeled images, followed by the pool's strong views."""
        with torch.no_grad():
            weak = self.compute_logits(weak_pixels)
        labeled, strong = self.compute_logits(pixels).tensor_split([len(labels)], 1)
        return compute_finessl_losses(labeled, labels, weak, strong, indices, self.learning_status, self.config)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        tower, batch_size = self.tower, len(pixels)
        patches = tower.conv1(self.normalize(pixels)).flatten(2).mT
        tokens = torch.cat([tower.class_embedding.expand(batch_size, 1, -1), patches], 1) + tower.positional_embedding
        tokens = tower.ln_pre(tokens)
        for block, prompts in zip(tower.transformer.resblocks, self.prompts, strict=True):
            tokens = block(torch.cat([tokens, prompts.expand(batch_size, -1, -1)], 1))[:, : -len(prompts)]
        features = F.normalize(tower.ln_post(tokens[:, 0]).float())
        return self.scales * (torch.stack([features, features.detach()]) @ F.normalize(self.heads, dim=2).mT).float()


class FineSsl(StepJob):
    method, baseline = "finessl", FineSslBaseline
    cpu_divisor = 8
    tiny_settings = {"prompt_tokens": 2}
    check_settings = {"threshold": 0}

    def get_overrides(self, context: JobContext) -> dict[str, Any]:
        return super().get_overrides(context) | {"backbone": data.get_backbone_name(context)}
