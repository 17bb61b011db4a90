"""The methods that fine-tune CLIP's last block, and their baselines."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import harness
from benchmarks import data, views
from benchmarks.baseline import Baseline, FirstStep, Standardize, ViewDataset
from benchmarks.job import JobContext
from benchmarks.step_job import StepJob
from benchmarks.stock import StockClip
from harness.kit import clip
from harness.kit.discovery import heads, losses
from harness.kit.discovery.token_cache import IMAGENET_MEAN, IMAGENET_STD
from harness.kit.discovery.trainer import Batch
from harness.kit.discovery.training_set import TrainingSet
from harness.kit.training import Losses, decay_groups
from harness_methods.cscowssl import CscOwsslLoss
from harness_methods.simgcd import SimGCDLoss
from harness_methods.textgcd import compute_textgcd_losses
from harness_methods.textgcd_captions import add_typos, find_nearest_texts, format_caption


class DiscoveryBaseline(Baseline):
    random_weights: list[Tensor]

    def __init__(self, config: Any, task: harness.Task) -> None:
        self.config, self.training_set = config, TrainingSet(task, config)
        stock = StockClip(config.backbone, task.device)
        self.model, self.tokenizer = stock.model, stock.tokenizer
        self.feature_dim = stock.model.visual.output_dim
        self.model.visual.transformer.resblocks[-1].requires_grad_(True)
        self.normalize = Standardize(IMAGENET_MEAN, IMAGENET_STD).to(task.device)
        self.views = [views.build_random_crop(stock.size)] * 2
        self.teacher_temperature = config.teacher_temperature_start

    def list_random_weights(self) -> list[Tensor]:
        return self.random_weights

    def list_trainable_weights(self) -> list[Tensor]:
        return [weight for weight in self.model.parameters() if weight.requires_grad] + self.random_weights

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(self.normalize(pixels)).float()


class SimGcdBaseline(DiscoveryBaseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        super().__init__(config, task)
        self.classifier = heads.CosineClassifier(self.feature_dim, task.num_outputs).to(task.device)
        self.projector = heads.build_projector(self.feature_dim, config.projector_width).to(task.device)
        groups = decay_groups([*self.classifier.parameters(), *self.projector.parameters()], config.weight_decay)
        self.random_weights = [weight for group in groups for weight in group["params"]]
        self.optimizer = torch.optim.SGD(
            self.list_trainable_weights(), config.learning_rate, config.momentum, weight_decay=config.weight_decay
        )
        self.sources = [(ViewDataset(self.training_set.images, *self.views), config.batch_size)]
        self.loss = self.build_loss(task)

    def build_loss(self, task: harness.Task) -> nn.Module:
        return SimGCDLoss(self.config, self.classifier, self.projector)

    def prepare_inputs(self, batch: list[Tensor]) -> Sequence[Any]:
        return torch.cat(batch[:2]), batch[2]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        return torch.cat(first_step.views), first_step.batch[-2]

    def compute_losses(self, pixels: Tensor, indices: Tensor) -> Losses:
        labels = self.training_set.labels[indices]
        return self.loss(Batch(self.encode_images(pixels), labels, indices, self.teacher_temperature))


class CscOwsslBaseline(SimGcdBaseline):
    def build_loss(self, task: harness.Task) -> nn.Module:
        # The kit computes the class vectors and auxiliary labels, once and outside the timed step.
        return CscOwsslLoss(self.config, task, self.training_set, self.classifier, self.projector)


class CaptionedViews(ViewDataset):
    """Also returns the token IDs of two copies of each image's caption, with typos."""

    def __init__(self, baseline: TextGcdBaseline) -> None:
        super().__init__(baseline.training_set.images, *baseline.views)
        self.texts, self.tokenizer = baseline.texts, baseline.tokenizer
        self.typo_probability = baseline.config.typo_chance

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        texts = [add_typos(self.texts[index], self.typo_probability) for _ in range(2)]
        return *self.tokenizer(texts), *super().__getitem__(index)


class TextGcdBaseline(DiscoveryBaseline):
    def __init__(self, config: Any, task: harness.Task) -> None:
        super().__init__(config, task)
        for layer in self.model.transformer.resblocks[-1], self.model.text_projection, self.model.visual.proj:
            layer.requires_grad_(True)
        self.classifiers = [
            heads.CosineClassifier(self.feature_dim, task.num_outputs, config.learn_gains).to(task.device)
            for _ in range(2)
        ]
        self.random_weights = [weight for classifier in self.classifiers for weight in classifier.parameters()]
        self.optimizer = torch.optim.SGD(self.list_trainable_weights(), config.block_learning_rate)
        model = clip.load(config.backbone, task.device)
        nearest_tags = find_nearest_texts(
            model, model.image_features(self.training_set.images), task.prompts, config.num_tags
        )
        self.texts = [format_caption("", [task.class_names[tag] for tag in tags], []) for tags in nearest_tags]
        self.scale, self.sources = model.scale, [(CaptionedViews(self), config.batch_size)]

    def prepare_inputs(self, batch: list[Tensor]) -> Sequence[Any]:
        return torch.cat(batch[2:4]), torch.cat(batch[:2]), batch[4]

    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        indices = first_step.batch[-2]
        token_ids = self.tokenizer([self.texts[index] for index in indices.tolist() * 2])
        return torch.cat(first_step.views), token_ids.to(indices.device), indices

    def compute_losses(self, pixels: Tensor, token_ids: Tensor, indices: Tensor) -> Losses:
        features = [self.encode_images(pixels), self.model.encode_text(token_ids).float()]
        cosines = [classifier(rows) for classifier, rows in zip(self.classifiers, features, strict=True)]
        labels, pseudo_labels = self.training_set.labels[indices], indices.new_full((2, len(indices)), losses.UNLABELED)
        return compute_textgcd_losses(
            features, cosines, labels, pseudo_labels, self.teacher_temperature, self.scale, self.config
        )


class SimGcd(StepJob):
    method = "simgcd"
    baseline: type[Baseline] = SimGcdBaseline
    protocol, split = "owssl", {"share": 0.5}
    # CIFAR's step count, without encoding 50,000 images first.
    settings = {"steps_per_epoch": 390, "max_labeled": 8, "max_unlabeled": 8}
    tiny_settings = {}
    cpu_divisor = 8

    def get_overrides(self, context: JobContext) -> dict[str, Any]:
        return super().get_overrides(context) | {"backbone": data.get_backbone_name(context)}

    def count_training_images(self, context: JobContext) -> int:
        return 6 * self.classes


class CscOwssl(SimGcd):
    method, baseline = "cscowssl", CscOwsslBaseline
    settings = SimGcd.settings | {"auxiliary_model": "backbone", "warmup_epochs": 0}


class TextGcd(SimGcd):
    method, baseline = "textgcd", TextGcdBaseline
    settings = SimGcd.settings | {"auxiliary_model": "backbone"}
    check_settings = {"typo_chance": 0}
