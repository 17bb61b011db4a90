"""The settings, schedules and presets of the training loop."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from harness.kit.backbones import BackboneConfig
from harness.kit.schedules import compute_half_cosine

FINAL_RATE_FACTOR = 1e-3

SHORT_SETTINGS = {"steps_per_epoch": 40, "max_labeled": 25_000, "max_unlabeled": 50_000}
QUICK_SETTINGS = {
    "epochs": 40,
    "steps_per_epoch": 6,
    "batch_size": 48,
    "teacher_temperature_epochs": 6,
    "view_bank": 2,
    "max_labeled": 120,
    "max_unlabeled": 360,
}


class DiscoveryConfig(BackboneConfig):
    """The defaults are SimGCD's. Each method adds the settings of its loss."""

    epochs: PositiveInt = 200
    batch_size: int = Field(128, ge=2)
    learning_rate: PositiveFloat = 0.1
    """The initial learning rate of the new heads."""
    block_learning_rate: NonNegativeFloat = 0.1
    """The initial learning rate of the fine-tuned pre-trained weights."""
    teacher_temperature_start: PositiveFloat = 0.07
    teacher_temperature_end: PositiveFloat = 0.04
    teacher_temperature_epochs: int = Field(30, ge=2)
    """The length of the linear schedule of the self-distillation targets' temperature (τ_t in the papers)."""

    steps_per_epoch: PositiveInt | None = None
    """By default, the number of full batches in the training set."""
    view_bank: int | None = Field(None, ge=2)
    """Cache the frozen layers' output for this many views of each image, and train on those views only."""
    max_labeled: PositiveInt | None = None
    """Use at most this many labeled images, balanced over the classes, but at least one per class."""
    max_unlabeled: PositiveInt | None = None
    """Use at most this many images of the pool."""

    def compute_teacher_temperature(self, epoch: int) -> float:
        progress = min(1, epoch / (self.teacher_temperature_epochs - 1))
        return (1 - progress) * self.teacher_temperature_start + progress * self.teacher_temperature_end

    def compute_rate_factor(self, epoch: int) -> float:
        return compute_half_cosine(epoch / self.epochs, FINAL_RATE_FACTOR)
