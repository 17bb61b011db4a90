"""TextGCD (Zheng et al., ECCV 2024): an image classifier and a classifier of retrieved captions teach each other.

An auxiliary model captions every image, test images too, with the nearest tags and attributes of a lexicon. Both of
CLIP's towers are fine-tuned, so `backbone` must be a CLIP model.

Departures:
- The paper's lexicon of some 57,000 entries is not shipped; `lexicon` and `attribute_lexicon` read it from files. By
  default the tags are the names of all classes and there are no attributes. The method then declares those names, and
  orders its clusters like them.
- `short` and `quick` retrieve with the backbone itself, not with ViT-H/14.
- The nearest entries are always taken. The code drops those with a cosine below about 0.04.
- Ties among a classifier's most confident images follow the pool's order. The code uses an unstable sort.
- A caption that is too long is truncated at a token, not at a word.
- The model after the last epoch is scored, once.
- The frozen blocks run in mixed precision where the hardware supports it.
- `short` and `quick` shrink the run; records hold their `steps_per_epoch`, `view_bank` and limits on images.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

import harness
from harness.kit import clip, training
from harness.kit.backbones import BackboneName
from harness.kit.discovery import heads, losses, token_cache
from harness.kit.discovery.auxiliary import SAME_AS_BACKBONE, VIT_H, AuxiliaryModel
from harness.kit.discovery.config import QUICK_SETTINGS, DiscoveryConfig
from harness.kit.discovery.token_cache import RowLoader
from harness.kit.discovery.training_set import TrainingSet
from harness.kit.training import upload
from harness_methods import textgcd_captions

CONFIDENCE_TEMPERATURE = 0.01
# Indices into everything that has one entry per tower.
IMAGE, TEXT = 0, 1


class TextGCDConfig(clip.ClipConfig, DiscoveryConfig):
    required_towers = ("image", "text")

    block_learning_rate: NonNegativeFloat = 5e-4
    """The constant learning rate of both towers' last blocks and projections."""
    supervised_weight: float = Field(0.2, ge=0, le=1)
    """The weight of the cross-entropy with the true labels. Self-distillation gets 1 minus this."""
    entropy_weight: NonNegativeFloat = 2.0
    """The weight of the regularizer that keeps a batch's mean prediction uniform."""
    student_temperature: PositiveFloat = 0.05
    teacher_temperature_start: PositiveFloat = 0.035
    teacher_temperature_end: PositiveFloat = 0.02
    label_temperature: PositiveFloat = 0.1
    """The temperature of the cross-entropy with true labels and with the other classifier's pseudo-labels."""
    learn_gains: bool = True
    """Train a factor on each class's cosine. The paper's code freezes these, and then unfreezes them by name."""
    text_teaches_from: NonNegativeInt = 11
    """The first epoch, counted from 0, in which the text classifier gives pseudo-labels to the image classifier."""
    image_teaches_from: NonNegativeInt = 16
    taught_share: float = Field(0.6, ge=0, le=1)
    """Each class pseudo-labels this fraction of pool size / class count images (r in the paper)."""
    auxiliary_model: BackboneName = VIT_H
    """The model that retrieves the captions: a backbone with a text encoder, or the word `backbone`."""
    lexicon: Path | None = None
    """Tags, one per line or in the first column of a CSV file. By default, the names of all classes."""
    attribute_lexicon: Path | None = None
    num_tags: int = Field(3, ge=1, le=len(textgcd_captions.TAG_QUALIFIERS))
    num_attributes: int = Field(2, ge=0, le=len(textgcd_captions.ATTRIBUTE_QUALIFIERS))
    caption_opening: str = ""
    """The prefix of every caption, such as `A photo of a bird`."""
    typo_chance: float = Field(0.1, ge=0, le=1)
    """The probability of a typo in each word of a training caption."""

    @property
    def auxiliary(self) -> AuxiliaryModel:
        return AuxiliaryModel(self.auxiliary_model, self.backbone)

    def list_backbones(self) -> list[str]:
        return [self.backbone]

    def check_backbone(self) -> None:
        super().check_backbone()
        self.auxiliary.check_name()


def compute_classifier_loss(
    cosines: Tensor, labels: Tensor, teacher_temperature: Tensor | float, config: TextGCDConfig
) -> Tensor:
    """SimGCD's loss without its contrastive terms."""
    supervised = losses.compute_cross_entropy(cosines / config.label_temperature, labels)
    distillation = losses.compute_distillation_loss(cosines, config.student_temperature, teacher_temperature)
    entropy = losses.compute_entropy_regularizer(cosines / config.student_temperature)
    unsupervised = distillation + config.entropy_weight * entropy
    return config.supervised_weight * supervised + (1 - config.supervised_weight) * unsupervised


def compute_textgcd_losses(
    features: list[Tensor],
    cosines: list[Tensor],
    labels: Tensor,
    pseudo_labels: Tensor,
    teacher_temperature: Tensor | float,
    logit_scale: float,
    config: TextGCDConfig,
) -> dict[str, Tensor]:
    """`features`, `cosines` and `pseudo_labels` have one entry per tower. Pseudo-labels come from the other tower."""
    logits = logit_scale * heads.compute_cosines(features[IMAGE], features[TEXT])
    terms = {"alignment": F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))}
    for tower, name in ((IMAGE, "image"), (TEXT, "text")):
        terms[name] = compute_classifier_loss(cosines[tower], labels, teacher_temperature, config)
        terms[f"{name}_taught"] = losses.compute_cross_entropy(
            cosines[tower] / config.label_temperature, pseudo_labels[tower]
        )
    return {"loss": torch.stack(list(terms.values())).sum(), **terms}


def select_pseudo_labels(cosines: Tensor, fraction: float) -> Tensor:
    """Each class labels its most confident images. If two classes select an image, the higher index wins."""
    image_count, class_count = cosines.shape
    # At this temperature many confidences round to 1. The pool's order, which is shuffled, breaks those ties.
    confidence = (cosines / CONFIDENCE_TEMPERATURE).softmax(1)
    images_per_class = math.floor(image_count / class_count * fraction)
    image_indices = confidence.argsort(dim=0, descending=True, stable=True)[:images_per_class]
    classes = torch.arange(class_count, device=cosines.device).expand_as(image_indices)
    pseudo_labels = image_indices.new_full((image_count,), losses.UNLABELED)
    return pseudo_labels.scatter_reduce(0, image_indices.flatten(), classes.flatten(), "amax")


PAPER = harness.Preset(
    datasets={
        "cifar10": {"student_temperature": 0.1, "teacher_temperature_start": 0.07, "teacher_temperature_end": 0.04},
        "cub": {"caption_opening": "A photo of a bird"},
        "cars": {"caption_opening": "A photo of a car"},
        "flowers102": {"caption_opening": "A photo of a flower"},
    }
)


class TextGCD(harness.Method):
    name = "textgcd"
    Config = TextGCDConfig
    presets = {
        "paper": PAPER,
        "short": harness.Preset(
            {
                "auxiliary_model": SAME_AS_BACKBONE,
                "steps_per_epoch": 20,
                "max_labeled": 25_000,
                "max_unlabeled": 20_000,
            },
            base=PAPER,
        ),
        "quick": harness.Preset(
            {
                **QUICK_SETTINGS,
                "auxiliary_model": SAME_AS_BACKBONE,
                "steps_per_epoch": 4,
                "batch_size": 32,
                # With few class names, the second and third nearest mostly add noise.
                "num_tags": 1,
                # Co-teaching after a few dozen steps would reinforce the classifiers' early errors.
                "text_teaches_from": 20,
                "image_teaches_from": 25,
                "supervised_weight": 0.35,
                "entropy_weight": 1,
            },
            base=PAPER,
        ),
    }

    @property
    def advantages(self) -> harness.Advantages:
        uses_class_names = self.config.lexicon is None
        return harness.Advantages(
            pretrained=True,
            class_names=uses_class_names,
            novel_class_names=uses_class_names,
            auxiliary_models=(self.config.auxiliary.record_name,),
        )

    def fit(self, task: harness.Task) -> None:
        config, training_set, device = self.config, TrainingSet(task, self.config), task.device
        model = clip.load(config.backbone, device)
        self.tops = [heads.TunedTop(tower) for tower in (model.image_tower, model.text_tower)]
        self.classifiers = [
            heads.CosineClassifier(top.width, task.num_outputs, config.learn_gains).to(device) for top in self.tops
        ]
        self._read_lexicons(task)
        captions = self.retrieve_captions(training_set.images)
        pair_loaders = _build_pair_loaders(model, training_set, captions, config)
        pool_start, pool_size = training_set.labeled_count, len(training_set.pool)
        pool_loaders = [
            token_cache.cache_tokens(load_tokens, pool_size, device)
            for load_tokens in _build_test_loaders(model, training_set.pool, captions[pool_start:])
        ]
        pseudo_labels = training_set.labels.new_full((2, len(captions)), losses.UNLABELED)

        def update_pseudo_labels(teacher: int, student: int) -> None:
            cosines = self._predict_cosines(teacher, pool_loaders[teacher], pool_size, device)
            pseudo_labels[student, pool_start:] = select_pseudo_labels(cosines, config.taught_share)

        def compute_losses(tokens: list[Tensor], indices: Tensor, teacher_temperature: Tensor) -> training.Losses:
            features = [self.tops[tower](tokens[tower]) for tower in (IMAGE, TEXT)]
            cosines = [self.classifiers[tower](features[tower]) for tower in (IMAGE, TEXT)]
            labels = training_set.labels[indices]
            return compute_textgcd_losses(
                features, cosines, labels, pseudo_labels[:, indices], teacher_temperature, model.scale, config
            )

        train_step = training.Descent(compute_losses, self._build_optimizer(device))
        for step in harness.steps(config.epochs * training_set.steps_per_epoch, keep=[train_step, pseudo_labels]):
            epoch, step_in_epoch = divmod(step.index, training_set.steps_per_epoch)
            if step_in_epoch == 0 and pool_size:
                if epoch >= config.text_teaches_from:
                    update_pseudo_labels(teacher=TEXT, student=IMAGE)
                if epoch >= config.image_teaches_from:
                    update_pseudo_labels(teacher=IMAGE, student=TEXT)
            indices = training_set.sample_indices()
            tokens = [load_pairs(indices) for load_pairs in pair_loaders]
            batch = tokens, upload(indices, device), training_set.teacher_temperatures[epoch]
            step.log(train_step(*batch, rate_factor=config.compute_rate_factor(epoch)))
        if self.advantages.novel_class_names:
            class_vectors = model.text_features(task.prompts)
            similarities = self.classifiers[IMAGE](class_vectors) + self.classifiers[TEXT](class_vectors)
            heads.reorder_novel_outputs(self.classifiers, similarities, task.num_known)

    def predict(self, images: harness.Images) -> Tensor:
        model = clip.load(self.config.backbone, images.device)
        loaders = _build_test_loaders(model, images, self.retrieve_captions(images))
        image_cosines = self._predict_cosines(IMAGE, loaders[IMAGE], len(images), images.device, "scoring images")
        text_cosines = self._predict_cosines(TEXT, loaders[TEXT], len(images), images.device, "scoring captions")
        return (image_cosines.softmax(1) + text_cosines.softmax(1)) / 2

    def probabilities(self, scores: Tensor) -> Tensor:
        """Scores are mean softmaxes at temperature 1, so nearly uniform. Sharpen them to `student_temperature`."""
        return (scores.log() / self.config.student_temperature).softmax(1)

    def retrieve_captions(self, images: harness.Images) -> list[str]:
        """The text classifier's input for each image."""
        config = self.config
        model = config.auxiliary.load(images.device)
        features = model.image_features(images)
        nearest_tags = textgcd_captions.find_nearest_texts(model, features, self.tag_prompts, config.num_tags)
        nearest_attributes = textgcd_captions.find_nearest_texts(
            model, features, self.attributes, config.num_attributes
        )
        return [
            textgcd_captions.format_caption(
                config.caption_opening,
                [self.tags[index] for index in tag_indices],
                [self.attributes[index] for index in attribute_indices],
            )
            for tag_indices, attribute_indices in zip(nearest_tags, nearest_attributes, strict=True)
        ]

    def _read_lexicons(self, task: harness.Task) -> None:
        config = self.config
        if config.lexicon is None:
            self.tags, self.tag_prompts = list(task.class_names), task.prompts
        else:
            entries = textgcd_captions.read_lexicon(config.lexicon, "lexicon")
            self.tags = [entry.removeprefix(textgcd_captions.TAG_PREFIX) for entry in entries]
            self.tag_prompts = [textgcd_captions.TAG_PREFIX + tag for tag in self.tags]
        path = config.attribute_lexicon
        self.attributes = textgcd_captions.read_lexicon(path, "attribute_lexicon") if path else []
        harness.note(lexicon_tags=len(self.tags), lexicon_attributes=len(self.attributes))

    def _build_optimizer(self, device: torch.device) -> torch.optim.Optimizer:
        """SGD without momentum or weight decay: the paper's code has those options, but never passes them on."""
        config = self.config
        groups = [
            {"params": [weight for module in modules for weight in module.parameters() if weight.requires_grad]}
            for modules in (self.tops, self.classifiers)
        ]
        optimizer = torch.optim.SGD(groups, config.learning_rate, **training.get_optimizer_options(device))
        # The cosine schedule applies only to the classifiers.
        optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=config.block_learning_rate))
        return optimizer

    def _predict_cosines(
        self, tower: int, load_tokens: RowLoader, row_count: int, device: torch.device, title: str | None = None
    ) -> Tensor:
        top, classifier = self.tops[tower], self.classifiers[tower]
        return token_cache.collect_rows(lambda indices: classifier(top(load_tokens(indices))), row_count, device, title)


def _build_pair_loaders(
    model: clip.Clip, training_set: TrainingSet, captions: list[str], config: TextGCDConfig
) -> list[RowLoader]:
    """For each tower, the tokens of two training views. A caption's views differ by their typos."""

    def sample_caption_views(indices: Tensor, view_count: int) -> Tensor:
        repeated_indices = indices.tolist() * view_count
        texts = [textgcd_captions.add_typos(captions[index], config.typo_chance) for index in repeated_indices]
        return textgcd_captions.encode_text_tokens(model, texts)

    sample_image_views = token_cache.build_view_sampler(model, training_set.images, training_set.mirror)
    return [
        token_cache.build_pair_loader(sample_views, len(captions), model.device, config.view_bank)
        for sample_views in (sample_image_views, sample_caption_views)
    ]


def _build_test_loaders(model: clip.Clip, images: harness.Images, captions: list[str]) -> list[RowLoader]:
    """For each tower, the tokens of the test view. As in the paper's code, images get CLIP's own preprocessing."""

    def load_image_tokens(indices: Tensor) -> Tensor:
        inputs = model.normalize(images[indices].pixels(model.size))
        return token_cache.encode_clip_tokens(model.image_tower, inputs, model.batch_size)

    def load_caption_tokens(indices: Tensor) -> Tensor:
        return textgcd_captions.encode_text_tokens(model, [captions[index] for index in indices.tolist()])

    return [load_image_tokens, load_caption_tokens]
