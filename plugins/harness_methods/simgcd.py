"""SimGCD (Wen, Zhao and Qi, ICCV 2023): a cosine classifier over all classes, trained by labels and self-distillation.

Departures:
- The default backbone is CLIP, with its projected feature. The published one is DINO's ViT-B/16.
- The model after the last epoch is scored, once.
- The frozen blocks and the projector run in mixed precision where the hardware supports it.
- `short` and `quick` shrink the run; records hold their `steps_per_epoch`, `view_bank` and limits on images.
"""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

import harness
from harness.kit import training
from harness.kit.backbones import load_backbone
from harness.kit.discovery import heads, losses
from harness.kit.discovery.config import QUICK_SETTINGS, SHORT_SETTINGS, DiscoveryConfig
from harness.kit.discovery.trainer import Batch, Trainer, predict_cosines
from harness.kit.discovery.training_set import TrainingSet


class SimGCDConfig(DiscoveryConfig):
    supervised_weight: float = Field(0.35, ge=0, le=1)
    """The weight of the terms that use labels. The others get 1 minus this."""
    entropy_weight: NonNegativeFloat = 1.0
    """The weight of the regularizer that keeps a batch's mean prediction uniform."""
    student_temperature: PositiveFloat = 0.1
    """The temperature of the classifier's softmax (τ_s in the paper)."""
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 5e-5
    projector_width: PositiveInt = 2048


class SimGCDLoss(nn.Module):
    def __init__(self, config: SimGCDConfig, classifier: nn.Module, projector: nn.Module) -> None:
        super().__init__()
        self.config, self.classifier, self.projector = config, classifier, projector

    def forward(self, batch: Batch) -> training.Losses:
        config, temperature = self.config, self.config.student_temperature
        labeled_weight, unlabeled_weight = config.supervised_weight, 1 - config.supervised_weight
        cosines = self.classifier(batch.features)
        supervised = losses.compute_cross_entropy(cosines / temperature, batch.labels)
        distillation = losses.compute_distillation_loss(cosines, temperature, batch.teacher_temperature)
        entropy = losses.compute_entropy_regularizer(cosines / temperature)
        embeddings = self.projector(batch.features)
        terms = {
            "supervised": (labeled_weight, supervised),
            "distillation": (unlabeled_weight, distillation),
            "entropy": (unlabeled_weight * config.entropy_weight, entropy),
            "instance_contrast": (unlabeled_weight, losses.compute_instance_contrast(embeddings)),
            "class_contrast": (labeled_weight, losses.compute_class_contrast(embeddings, batch.labels)),
        }
        return losses.sum_terms(terms)


PAPER = harness.Preset(datasets={"cub": {"entropy_weight": 2}, "cifar100": {"entropy_weight": 4}})


class SimGCD(harness.Method):
    name = "simgcd"
    Config = SimGCDConfig
    advantages = harness.Advantages(pretrained=True)
    presets = {
        "paper": PAPER,
        "short": harness.Preset(SHORT_SETTINGS, base=PAPER),
        "quick": harness.Preset(QUICK_SETTINGS | {"projector_width": 512, "block_learning_rate": 0.01}),
    }

    def fit(self, task: harness.Task) -> None:
        config, training_set = self.config, TrainingSet(task, self.config)
        backbone = load_backbone(config.backbone, task.device)
        self.top = heads.build_last_block(backbone)
        self.classifier = heads.CosineClassifier(backbone.feature_dim, task.num_outputs).to(task.device)
        projector = heads.build_projector(backbone.feature_dim, config.projector_width).to(task.device)
        trainer = Trainer(
            config,
            training_set,
            self.top,
            heads=[self.classifier, projector],
            momentum=config.momentum,
            weight_decay=config.weight_decay,
        )
        trainer.run_stage("train", range(config.epochs), SimGCDLoss(config, self.classifier, projector))

    def predict(self, images: harness.Images) -> Tensor:
        return predict_cosines(self.config.backbone, self.top, self.classifier, images)

    def probabilities(self, scores: Tensor) -> Tensor:
        return (scores / self.config.student_temperature).softmax(1)
