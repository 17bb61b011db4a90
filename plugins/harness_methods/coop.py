"""CoOp (Zhou, Yang, Loy and Liu, 2022): learn the words before the class name, and keep all of CLIP frozen.

This is the variant that the Few-shot SSL paper runs: one context for all classes, drawn at random, with the name last.
It departs from the reference code in precision alone. The context and its momentum are fp32, not fp16, and CLIP's
matrices are bf16, fp16 or fp32. `cached_views`, `max_steps` and `augment` change the training, but not in `paper`.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

import harness
from harness.kit import clip, training
from harness.kit.backbones import FeatureHead

INITIAL_STD = 0.02
MANY_SHOTS = 25


class Config(clip.PromptConfig):
    required_towers = ("text",)

    context_tokens: int = Field(16, ge=1)
    epochs: int | None = Field(None, ge=1)
    """By default 100 below 25 labels per class, and 200 from there."""
    cached_views: int | None = Field(None, ge=1)
    """Encode this many views once, and train on their features. An epoch is then a pass over them."""
    augment: bool = harness.added_setting(True)
    """If false, a view is the image itself, whose feature comes from the feature cache."""


def get_default_epochs(label_count: int, class_count: int) -> int:
    return 100 if label_count < MANY_SHOTS * class_count else 200


def sample_round_robin(labels: torch.Tensor, count: int) -> torch.Tensor:
    """`count` indices that cycle through the images, in round-robin order over the classes."""
    classes = labels.cpu()
    ranks = torch.empty_like(classes)
    for label in classes.unique():
        ranks[classes == label] = torch.randperm(int((classes == label).sum()))
    return ranks.argsort(stable=True)[torch.arange(count) % len(classes)].to(labels.device)


PAPER = harness.Preset(protocols={"owssl": {"epochs": 50}, "ltssl": {"epochs": 100, "balance_labels": True}})


class CoOp(harness.Method):
    name = "coop"
    Config = Config
    advantages = harness.Advantages(pretrained=True, class_names=True, novel_class_names=True, unlabeled=False)
    presets = {
        "paper": PAPER,
        "short": harness.Preset({"max_steps": 20_000}, base=PAPER),
        "quick": harness.Preset(
            {"cached_views": 640, "max_steps": 300, "smallest_crop": 0.7},
            datasets={"folder": {"augment": False}},
            base=PAPER,
        ),
    }

    def fit(self, task: harness.Task) -> None:
        config = self.config
        task = training.balanced(task) if config.balance_labels else task
        model = clip.load(config.backbone, task.device)
        text_tower = model.text_tower
        texts = clip.name_texts(task.class_names)
        known_texts = text_tower.pack(texts[: task.num_known], config.context_tokens)
        self.context = nn.Parameter(
            (INITIAL_STD * torch.randn(config.context_tokens, text_tower.width)).to(task.device)
        )

        views, labels, view_cache = clip.Views(task, config, model.size), task.labels, None
        if config.cached_views or not config.augment:
            indices = sample_round_robin(labels, max(config.cached_views or len(labels), task.num_known))
            view_cache = (
                model.view_features(views, indices) if config.augment else model.image_features(task.labeled[indices])
            )
            labels = labels[indices]

        def compute_losses(inputs: torch.Tensor, targets: torch.Tensor) -> training.Losses:
            features = model.encode_images(inputs) if view_cache is None else inputs
            return {
                "loss": F.cross_entropy(model.logits(features, text_tower(known_texts, self.context[None])), targets)
            }

        epochs = config.epochs or get_default_epochs(len(task.labels), task.num_known)
        schedule = clip.Schedule.of(config, task, epochs, len(labels))
        train_step = training.Descent(compute_losses, config.optimizer([self.context]))
        load_views = views.create_loader(schedule.batches)
        for step in harness.steps(schedule.steps, keep=[train_step]):
            batch = schedule.batches[step]
            inputs = load_views(step) if view_cache is None else view_cache[batch]
            step.log(train_step(inputs, labels[batch], rate_factor=schedule.rate_factor(step.index)))

        with torch.no_grad():
            self.class_features = text_tower(text_tower.pack(texts, config.context_tokens), self.context[None])

    def predict(self, images: harness.Images) -> torch.Tensor:
        return self.build_head(images.device).predict(images)

    def build_head(self, device: torch.device) -> FeatureHead:
        model = clip.load(self.config.backbone, device)
        return FeatureHead([model], lambda features: model.logits(features, self.class_features))
