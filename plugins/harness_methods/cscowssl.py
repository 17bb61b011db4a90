"""CSC-OWSSL (Fan, Cui, Liang and Liang, IJCAI 2025): open-world learning with class semantic correlations.

After a contrastive warm-up, SimGCD's classifier also learns from an auxiliary model's zero-shot labels, and a margin
loss aligns each feature with its class's text. The margins grow with the distance between the classes' texts.

The paper's code does not run as published, and is incomplete. Departures, and choices where it is silent:
- The auxiliary labels, which the code never computes, are the zero-shot predictions of LAION's ViT-H/14, computed once
  and without a threshold. Labeled images keep their labels. `short` and `quick` take them from `text_backbone`.
- Class vectors come from OpenAI's 80 templates, as those shipped with the code do. The paper's come from a language
  model's descriptions, which `descriptions` accepts.
- The paper uses one CLIP for images and texts. Only the margin loss needs that: its cosines between features and class
  vectors rely on CLIP's frozen projection. If `text_backbone` is another model, as it must be for DINOv2, a frozen
  affine map replaces that projection. It is fitted before training, without labels, by ridge regression from the
  backbone's features of the training images to the text backbone's.
- The instance contrast covers all images, as in SimGCD. The code passes it the labeled ones, in an invalid shape.
- λ₁ is the paper's 1, not the code's 2. The teacher temperature is linear as in the code, not the paper's cosine.
- `known_only` and `train_text` are reconstructed from the paper's prose.
- The model after the last epoch is scored, once. The paper reports each run's highest accuracy.
- Precision and the smaller presets are as in `simgcd`.
"""

from pathlib import Path
from typing import Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

import harness
from harness.kit import training
from harness.kit.backbones import BackboneName, TextBackboneConfig, load_backbone
from harness.kit.discovery import heads, losses
from harness.kit.discovery.auxiliary import SAME_AS_BACKBONE, VIT_H, AuxiliaryModel
from harness.kit.discovery.config import QUICK_SETTINGS, SHORT_SETTINGS, DiscoveryConfig
from harness.kit.discovery.trainer import Batch, Trainer, predict_cosines
from harness.kit.discovery.training_set import TrainingSet
from harness_methods.cscowssl_texts import ClassTexts, TextSpaceProjection, TunedClassVectors, check_text_tower

ZERO_SHOT_BATCH_SIZE = 4096

Term = Literal["instance_contrast", "class_contrast", "supervised", "auxiliary", "distillation", "entropy", "margin"]


class LossWeights(NamedTuple):
    instance_contrast: float
    class_contrast: float
    supervised: float
    auxiliary: float
    distillation: float
    entropy: float
    margin: float


class CscOwsslConfig(TextBackboneConfig, DiscoveryConfig):
    supervised_weight: float = Field(0.35, ge=0, le=1)
    """The weight of the terms that use true or auxiliary labels (α in the paper). The others get 1 − α."""
    entropy_weight: NonNegativeFloat = 1.0
    """The weight of the regularizer that keeps a batch's mean prediction uniform (λ₁ in the paper)."""
    student_temperature: PositiveFloat = 0.1
    """The temperature of the classifier's softmax (τ_s in the paper)."""
    margin: NonNegativeFloat = 0.3
    """The factor from text distances to margins (β in the paper). At 0 the margin loss is the image-text loss."""
    margin_weight: NonNegativeFloat = 0.2
    """The weight of the margin loss (λ₂ in the paper)."""
    margin_temperature: PositiveFloat = 0.01
    """The temperature of the margin loss (τ_k in the paper)."""
    auxiliary_model: BackboneName = VIT_H
    """The model that labels the pool: a backbone with a text encoder, or the word `backbone` for `text_backbone`."""
    descriptions: Path | None = None
    """A JSON object from each class name to a list of texts, which replace the 80 templates."""

    warmup_epochs: NonNegativeInt = 21
    """How many of the `epochs` train on the contrastive terms only."""
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 1e-4
    projector_width: PositiveInt = 2048

    known_only: bool = False
    """Use no novel names and no auxiliary model. The margin loss then covers the labeled images."""
    without: tuple[Term, ...] = ()
    """Terms to omit from the loss."""
    train_text: bool = False
    """Also fine-tune the text tower's last block, through the margin loss. The margins stay constant."""
    keep_contrast: bool = False
    """Keep the contrastive terms after the warm-up, as SimGCD does."""

    @property
    def weights(self) -> LossWeights:
        alpha = self.supervised_weight
        weights = LossWeights(
            instance_contrast=1 - alpha,
            class_contrast=alpha,
            supervised=alpha,
            auxiliary=0 if self.known_only else alpha,
            distillation=1 - alpha,
            entropy=(1 - alpha) * self.entropy_weight,
            margin=self.margin_weight,
        )
        return weights._replace(**dict.fromkeys(self.without, 0.0))

    @property
    def uses_class_names(self) -> bool:
        return bool(self.weights.auxiliary or self.weights.margin)

    @property
    def uses_auxiliary_model(self) -> bool:
        return self.uses_class_names and not self.known_only

    @property
    def auxiliary(self) -> AuxiliaryModel:
        return AuxiliaryModel(self.auxiliary_model, self.text_backbone_name)

    def list_backbones(self) -> list[str]:
        return list(dict.fromkeys([self.backbone, self.text_backbone_name])) if self.weights.margin else [self.backbone]

    def check_backbone(self) -> None:
        super().check_backbone()
        self.auxiliary.check_name()
        if self.train_text:
            check_text_tower(self.text_backbone_name)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        weights = self.weights
        if self.warmup_epochs >= self.epochs:
            raise ValueError(f"warmup_epochs={self.warmup_epochs} must be less than epochs={self.epochs}")
        if self.warmup_epochs and not (weights.instance_contrast or weights.class_contrast):
            raise ValueError("the warm-up needs instance_contrast or class_contrast; set warmup_epochs=0")
        if not (weights.supervised or weights.auxiliary or weights.distillation or weights.entropy):
            raise ValueError("the classifier needs one of the terms supervised, auxiliary, distillation and entropy")
        if self.train_text and not weights.margin:
            raise ValueError("train_text needs the margin loss, the only term that depends on the text tower")
        if self.descriptions and not self.uses_class_names:
            raise ValueError("descriptions is unused without the terms margin and auxiliary")
        return self


def compute_targets(config: CscOwsslConfig, task: harness.Task, training_set: TrainingSet) -> Tensor:
    """ŷ: the true labels, followed by the auxiliary model's zero-shot labels for the pool if it is used."""
    if not config.uses_auxiliary_model:
        return training_set.labels
    texts = ClassTexts(task.class_names, config.descriptions)
    model = config.auxiliary.load(task.device)
    class_vectors, features = texts.compute_class_vectors(model), model.image_features(training_set.pool)
    pseudo_labels = [(batch @ class_vectors.T).argmax(1) for batch in features.split(ZERO_SHOT_BATCH_SIZE)]
    return torch.cat([training_set.labels[: training_set.labeled_count], *pseudo_labels])


def compute_margins(class_vectors: Tensor, beta: float) -> Tensor:
    """β·M, where M[j, k] = 1 − T_j·T_k."""
    return beta * (1 - heads.compute_cosines(class_vectors, class_vectors))


def compute_margin_loss(
    features: Tensor, class_vectors: Tensor, margins: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """Image-text cross-entropy in which `margins[target, k]` is added to the cosine of each class k."""
    scores = heads.compute_cosines(features, class_vectors) + margins[targets.repeat(2)]
    return losses.compute_cross_entropy(scores / temperature, targets)


class MarginLoss(nn.Module):
    """`compute_margin_loss` in the text backbone's feature space."""

    def __init__(self, config: CscOwsslConfig, task: harness.Task, images: harness.Images) -> None:
        super().__init__()
        texts = ClassTexts(task.class_names, config.descriptions)
        backbone, text_backbone = config.load_backbones(task.device)
        self.temperature = config.margin_temperature
        self.class_vectors = texts.compute_class_vectors(text_backbone)
        self.margins = compute_margins(self.class_vectors, config.margin)
        self.tuned_vectors = (
            TunedClassVectors(config.text_backbone_name, texts, task.device) if config.train_text else None
        )
        self.projection: nn.Module = nn.Identity()
        if text_backbone is not backbone:
            self.projection = TextSpaceProjection(backbone.image_features(images), text_backbone.image_features(images))

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        class_vectors = self.class_vectors if self.tuned_vectors is None else self.tuned_vectors()
        return compute_margin_loss(self.projection(features), class_vectors, self.margins, targets, self.temperature)


class CscOwsslLoss(nn.Module):
    def __init__(
        self,
        config: CscOwsslConfig,
        task: harness.Task,
        training_set: TrainingSet,
        classifier: nn.Module,
        projector: nn.Module,
    ) -> None:
        super().__init__()
        self.config, self.weights, self.classifier, self.projector = config, config.weights, classifier, projector
        self.targets = compute_targets(config, task, training_set)
        self.margin_loss = MarginLoss(config, task, training_set.images) if self.weights.margin else None

    def compute_warmup_losses(self, batch: Batch) -> training.Losses:
        """(1 − α)·L_nce + α·L_supcon."""
        return losses.sum_terms(self._compute_contrastive_terms(batch))

    def forward(self, batch: Batch) -> training.Losses:
        """α·(L_sup + L_aux) + (1 − α)·(L_dist + λ₁·R) + λ₂·L_smc."""
        weights, temperature = self.weights, self.config.student_temperature
        cosines, targets = self.classifier(batch.features), self.targets[batch.indices]
        supervised = losses.compute_cross_entropy(cosines / temperature, batch.labels)
        distillation = losses.compute_distillation_loss(cosines, temperature, batch.teacher_temperature)
        terms = {
            "supervised": (weights.supervised, supervised),
            "distillation": (weights.distillation, distillation),
            "entropy": (weights.entropy, losses.compute_entropy_regularizer(cosines / temperature)),
            "auxiliary": (weights.auxiliary, losses.compute_cross_entropy(cosines / temperature, targets)),
        }
        if self.margin_loss is not None:
            terms["margin"] = weights.margin, self.margin_loss(batch.features, targets)
        if self.config.keep_contrast:
            terms |= self._compute_contrastive_terms(batch)
        return losses.sum_terms(terms)

    def _compute_contrastive_terms(self, batch: Batch) -> losses.WeightedTerms:
        embeddings = self.projector(batch.features)
        return {
            "instance_contrast": (self.weights.instance_contrast, losses.compute_instance_contrast(embeddings)),
            "class_contrast": (self.weights.class_contrast, losses.compute_class_contrast(embeddings, batch.labels)),
        }


class CscOwssl(harness.Method):
    name = "cscowssl"
    Config = CscOwsslConfig
    presets = {
        "paper": harness.Preset(),
        "short": harness.Preset(SHORT_SETTINGS | {"auxiliary_model": SAME_AS_BACKBONE}),
        "quick": harness.Preset(
            {
                **QUICK_SETTINGS,
                "auxiliary_model": SAME_AS_BACKBONE,
                "warmup_epochs": 4,
                "projector_width": 512,
                "block_learning_rate": 0.01,
            }
        ),
    }

    @property
    def advantages(self) -> harness.Advantages:
        config = self.config
        labeling_models = [config.auxiliary.record_name] if config.uses_auxiliary_model else []
        text_models = config.auxiliary_models if config.weights.margin else ()
        return harness.Advantages(
            pretrained=True,
            class_names=config.uses_class_names,
            novel_class_names=config.uses_auxiliary_model,
            auxiliary_models=tuple(dict.fromkeys([*labeling_models, *text_models])),
        )

    def fit(self, task: harness.Task) -> None:
        config, training_set = self.config, TrainingSet(task, self.config)
        backbone = load_backbone(config.backbone, task.device)
        self.top = heads.build_last_block(backbone)
        self.classifier = heads.CosineClassifier(backbone.feature_dim, task.num_outputs).to(task.device)
        projector = heads.build_projector(backbone.feature_dim, config.projector_width).to(task.device)
        loss = CscOwsslLoss(config, task, training_set, self.classifier, projector)
        margin_loss = loss.margin_loss
        trainer = Trainer(
            config,
            training_set,
            self.top,
            heads=[self.classifier, projector],
            text_blocks=[margin_loss.tuned_vectors.block] if margin_loss and margin_loss.tuned_vectors else [],
            momentum=config.momentum,
            weight_decay=config.weight_decay,
        )
        if config.warmup_epochs:
            trainer.run_stage("warmup", range(config.warmup_epochs), loss.compute_warmup_losses)
        trainer.run_stage("train", range(config.warmup_epochs, config.epochs), loss)
        if margin_loss and config.uses_auxiliary_model and not config.weights.auxiliary:
            # Without L_aux the novel outputs are anonymous clusters, but the method declares their names.
            directions = margin_loss.projection(self.classifier.directions)
            similarities = heads.compute_cosines(margin_loss.class_vectors, directions)
            heads.reorder_novel_outputs([self.classifier], similarities, task.num_known)

    def predict(self, images: harness.Images) -> Tensor:
        return predict_cosines(self.config.backbone, self.top, self.classifier, images)

    def probabilities(self, scores: Tensor) -> Tensor:
        return (scores / self.config.student_temperature).softmax(1)
