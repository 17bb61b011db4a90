"""The loop that every baseline shares: loaders, autocast, logging with `.item()`, and an EMA in a Python loop."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import harness
from benchmarks.job import JobContext, count_cores
from benchmarks.machine import measure_seconds
from benchmarks.views import View
from harness.kit.networks import Classifier, Normalize
from harness.kit.training import Losses
from harness.utils import hardware

DEFAULT_WORKER_COUNT, MAX_WORKER_COUNT = 4, 16


class ViewDataset(Dataset):
    """An item is an image's views, followed by its index."""

    def __init__(self, images: harness.Images, *views: View) -> None:
        self.pixels, self.views = images.to("cpu").pixels().permute(0, 2, 3, 1).contiguous().numpy(), views

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        image = Image.fromarray(self.pixels[index])
        return *(view(image) for view in self.views), index


@dataclass(frozen=True)
class Tuning:
    context: JobContext
    tuned: bool

    @property
    def worker_count(self) -> int:
        return (
            1 if self.context.is_tiny else min(count_cores(), MAX_WORKER_COUNT if self.tuned else DEFAULT_WORKER_COUNT)
        )

    def create_loader(self, dataset: Dataset, batch_size: int, **options: Any) -> DataLoader:
        options |= {
            "num_workers": self.worker_count,
            "pin_memory": self.context.on_gpu,
            "multiprocessing_context": "fork",
        }
        return DataLoader(dataset, batch_size, **options)

    def create_stream(self, dataset: Any, batch_size: int) -> Iterator[list[Tensor]]:
        """Yield batches on the device indefinitely, so that the workers never restart."""
        device = self.context.device
        for batch in self.create_loader(dataset, batch_size, sampler=RandomSampler(dataset, True, 2**40)):
            yield [values.to(device, non_blocking=True) for values in batch]

    def autocast(self) -> torch.autocast:
        device = self.context.device
        return hardware.autocast(device) if self.tuned else torch.autocast(device.type, enabled=False)

    def time_step(self, step: Callable[[], object], *, may_be_loader_bound: bool = False) -> float:
        """Return the minimum of a few step times or, if loading may be the bottleneck, the mean after prefetching."""
        torch.backends.cudnn.benchmark = self.tuned
        device = self.context.device
        first_seconds = measure_seconds(step, device)
        if self.context.is_tiny:
            return measure_seconds(step, device)
        second_seconds = measure_seconds(step, device)
        if may_be_loader_bound or (self.context.on_gpu and second_seconds < 0.5):
            measure_seconds(step, device, 2 * self.worker_count + 2)
            return measure_seconds(step, device, max(12, 3 * self.worker_count))
        return min(
            first_seconds,
            second_seconds,
            *(measure_seconds(step, device) for _ in range(min(8, int(6 / second_seconds)))),
        )


@dataclass
class FirstStep:
    """The inputs and outputs of the harness method's first training step."""

    batch: tuple[Any, ...] = ()
    """The arguments of `Descent`."""
    views: list[Tensor] = field(default_factory=list)
    """The network's input pixels."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """The normalization statistics of `views`."""
    weights: list[Tensor] = field(default_factory=list)
    """The weights before the step, in the optimizer's order."""
    loss: float = 0.0
    gradient_norm: float = 0.0


class Baseline(ABC):
    optimizer: torch.optim.Optimizer
    sources: Sequence[tuple[Dataset, int]]
    """Each loader's data and batch size."""
    ema_source: nn.Module | None = None

    @abstractmethod
    def __init__(self, config: Any, task: harness.Task) -> None: ...

    @abstractmethod
    def prepare_inputs(self, *batches: Any, **unused: Any) -> Sequence[Any]:
        """Return the arguments of `compute_losses`, given one batch from each loader."""

    @abstractmethod
    def get_replay_inputs(self, first_step: FirstStep) -> Sequence[Any]:
        """Return the arguments of `compute_losses` that reproduce `first_step`."""

    @abstractmethod
    def compute_losses(self, *inputs: Any) -> Losses: ...

    def list_random_weights(self) -> list[Tensor]:
        """Return the randomly initialized weights, which match the last parameters of the harness's optimizer."""
        return list_parameters(self.optimizer)

    def time_step(self, tuning: Tuning) -> float:
        streams = [tuning.create_stream(*source) for source in self.sources]
        ema, log = copy.deepcopy(self.ema_source), []

        def run_step() -> None:
            with tuning.autocast():
                losses = self.compute_losses(*self.prepare_inputs(*map(next, streams)))
            self.optimizer.zero_grad()
            losses["loss"].backward()
            self.optimizer.step()
            if ema is not None and self.ema_source is not None:
                with torch.no_grad():
                    for ema_parameter, parameter in zip(ema.parameters(), self.ema_source.parameters(), strict=True):
                        ema_parameter.mul_(0.999).add_(parameter, alpha=0.001)
                    for ema_buffer, buffer in zip(ema.buffers(), self.ema_source.buffers(), strict=True):
                        ema_buffer.copy_(buffer)
            log.append({name: value.item() for name, value in losses.items()})

        return tuning.time_step(run_step)


class Standardize(Normalize):
    """Normalizes pixels in PyTorch's default memory layout."""

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels / 255 - self.mean) / self.std


def build_baseline_classifier(config: Any, num_outputs: int, images: harness.Images) -> Classifier:
    network = config.build(num_outputs, images.at()).to(memory_format=torch.contiguous_format)
    network.normalize = Standardize(network.normalize.mean, network.normalize.std)
    return network


def list_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def compute_gradient_norm(optimizer: torch.optim.Optimizer) -> float:
    return float(
        nn.utils.get_total_norm([weight.grad for weight in list_parameters(optimizer) if weight.grad is not None])
    )
