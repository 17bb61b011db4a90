"""What prompt-learning methods share: the optimiser, schedule and views of CoOp's training recipe."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from pydantic import Field

from harness.api.method import Task
from harness.kit import augment
from harness.kit.clip.model import ClipConfig
from harness.kit.schedules import compute_half_cosine
from harness.kit.training import Batches, BatchLoader, get_optimizer_options
from harness.training_loop.run_metadata import note
from harness.training_loop.step import Step


class PromptConfig(ClipConfig):
    batch_size: int = Field(32, ge=1)
    learning_rate: float = Field(0.002, gt=0)
    warmup_rate: float = Field(1e-5, ge=0)
    """The learning rate of the first epoch."""
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(5e-4, ge=0)
    smallest_crop: float = Field(0.08, gt=0, le=1)
    """The minimum fraction of an image's area in a crop."""
    max_steps: int | None = Field(None, ge=1)
    """Shorten all epochs equally, so that training takes at most this many steps."""
    balance_labels: bool = False
    """Train on as many images of each class as the rarest class has."""

    def optimizer(self, prompts: Iterable[torch.Tensor]) -> torch.optim.SGD:
        parameters = list(prompts)
        options = get_optimizer_options(parameters[0].device)
        return torch.optim.SGD(parameters, self.learning_rate, self.momentum, weight_decay=self.weight_decay, **options)


@dataclass(frozen=True)
class Schedule:
    """A learning rate that is constant within an epoch: one warm-up epoch, then a cosine decay from its maximum."""

    batches: Batches
    epochs: int
    steps: int
    warmup_factor: float

    @classmethod
    def of(cls, config: PromptConfig, task: Task, epochs: int, views: int | None = None) -> Schedule:
        """For passes over the labeled images, or over `views` cached views of them, without the last partial batch.

        If the steps cannot cover every label, the record's `labels_used` gives the number covered.
        """
        batches = Batches(views or len(task.labels), config.batch_size, task.device, drop_last=True)
        steps = epochs * batches.steps_per_epoch
        steps = min(steps, config.max_steps or steps)
        if (covered_count := min(batches.count, steps * batches.batch_size)) < len(task.labels):
            note(labels_used=covered_count)
        return cls(batches, min(epochs, steps), steps, config.warmup_rate / config.learning_rate)

    def epoch(self, step: int) -> int:
        """Counts from 0."""
        return step * self.epochs // self.steps

    def ends_epoch(self, step: int) -> bool:
        return self.epoch(step + 1) > self.epoch(step)

    def rate_factor(self, step: int) -> float:
        epoch = self.epoch(step)
        return compute_half_cosine((epoch - 1) / self.epochs) if epoch else self.warmup_factor


class Views:
    """`views(indices)` is a new random resized crop of each of those labeled images, as uint8 pixels."""

    def __init__(self, task: Task, config: PromptConfig, size: int) -> None:
        self.pixels, self.shapes = task.labeled.uncropped()
        self.size, self.area, self.mirror = size, (config.smallest_crop, 1.0), task.mirror

    def __call__(self, indices: torch.Tensor) -> torch.Tensor:
        return self._crop(self.pixels[indices], self.shapes[indices])

    def create_loader(self, batches: Batches) -> Callable[[Step], torch.Tensor]:
        """A function from a step to `self(batches[step])`, which prefetches like `BatchLoader`."""
        loader = BatchLoader(self.pixels, batches)
        return lambda step: self._crop(loader[step], self.shapes[batches[step]])

    def _crop(self, pixels: torch.Tensor, shapes: torch.Tensor) -> torch.Tensor:
        return augment.resized_crop(pixels, self.size, area=self.area, shapes=shapes, mirror=self.mirror)


def name_texts(names: Iterable[str]) -> list[str]:
    """What follows the learned tokens. The full stop is tokenised with the name, since punctuation can merge."""
    return [f"{name}." for name in names]
