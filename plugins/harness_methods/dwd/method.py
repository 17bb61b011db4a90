"""DWD's stages in order, and the classifier that ends them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import harness
from harness.kit import schedules, training
from harness.kit.backbones import Finetune
from harness.kit.classifiers import ClassifierMethod
from harness.kit.views import ViewBatch
from harness_methods.dwd.config import PAPER, QUICK, SHORT, DWDConfig, get_backbone_settings
from harness_methods.dwd.denoising import train_denoiser
from harness_methods.dwd.losses import compute_classifier_loss
from harness_methods.dwd.picture import render_redrawn_pairs
from harness_methods.dwd.redrawing import redraw_pool
from harness_methods.dwd.spaces import build_space
from harness_methods.fixmatch import FixMatch


def compute_sl_rate_factor(step: int, total: int, period: int) -> float:
    """A cosine from 1 to 0 that moves once in each period."""
    return schedules.compute_half_cosine((step - step % period) / total)


class DWD(ClassifierMethod):
    name = "dwd"
    Config = DWDConfig
    presets = {"paper": PAPER, "short": SHORT, "quick": QUICK}

    @classmethod
    def get_backbone_settings(cls, preset: str, finetune: Finetune) -> dict[str, Any]:
        return get_backbone_settings(preset, finetune)

    @classmethod
    def resolve_preset(cls, preset: str, protocol: str, dataset: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().resolve_preset(preset, protocol, dataset, overrides)
        # A backbone resets `image_size`, which must not enlarge the images that are redrawn.
        scratch_size = cls.preset_settings(preset, protocol, dataset).get("image_size")
        return settings if settings.get("image_size") else {"diffusion_size": scratch_size} | settings

    def fit(self, task: harness.Task) -> None:
        if not len(task.unlabeled):
            raise harness.InputError("DWD needs unlabeled images to redraw, but the split has 0.")
        size = self.get_image_size(task.labeled + task.unlabeled)
        redrawn, targets = self._redraw(task, self.config.diffusion_size or size)
        if self.config.variant == "sl":
            self._train_on_targets(task, redrawn, targets, size)
        else:
            fixmatch = FixMatch(self.config.model_copy(update={"image_size": size}))
            fixmatch.fit(replace(task, unlabeled=redrawn))
            self.load_state_dict(fixmatch.state_dict())

    def _redraw(self, task: harness.Task, size: int) -> tuple[harness.Images, Tensor]:
        space = build_space(self.config, task, size)
        redrawn, targets = redraw_pool(self.config, task, space, train_denoiser(self.config, task, space))
        counts = targets.bincount(minlength=task.num_known).tolist()
        harness.note(target_counts=counts)
        if 0 in counts:
            harness.warn(f"No pool image was redrawn as {counts.count(0)} of the {task.num_known} known classes.")
        harness.save_picture("redrawn", render_redrawn_pairs(task, redrawn, targets))
        return redrawn, targets

    def _build_optimizer(self, network: nn.Module, device: torch.device) -> torch.optim.Optimizer:
        learning_rate, weight_decay = self.config.sl_learning_rate, self.config.sl_weight_decay
        if self.config.backbone:
            return self.build_backbone_optimizer(network, learning_rate, weight_decay)
        options = training.get_optimizer_options(device)
        return torch.optim.AdamW(network.parameters(), learning_rate, weight_decay=weight_decay, **options)

    def _train_on_targets(self, task: harness.Task, redrawn: harness.Images, targets: Tensor, size: int) -> None:
        """DWD-SL: half of each batch is labeled, and half is redrawn."""
        config = self.config
        views, labels = self.build_views(task, task.labeled + redrawn, size), torch.cat([task.labels, targets])
        network = self.build_network(views, task.num_outputs, norm_momentum=config.norm_momentum)
        labeled_batches = training.Batches(len(task.labeled), config.batch_size, task.device)
        redrawn_batches = training.Batches(len(redrawn), config.batch_size, task.device, start=len(task.labeled))
        loader = views.build_loader(labeled_batches, redrawn_batches, strong=1)

        def compute_losses(batch: ViewBatch, labels: Tensor) -> dict[str, Tensor]:
            logits = network(views.augment("strong", batch)).float()
            return {"loss": compute_classifier_loss(logits, labels, task.num_known, config.label_smoothing)}

        train_step = training.Descent(compute_losses, self._build_optimizer(network, task.device))
        for step in harness.steps(config.steps, keep=[network, train_step]):
            rate_factor = self.compute_warmup(step) * compute_sl_rate_factor(
                step.index, step.total, config.sl_schedule_period
            )
            batch = loader[step]
            step.log(train_step(batch, labels[batch.indices], rate_factor=rate_factor))
        self.network = network.eval()
