"""View providers: augmented views of the images at given indices.

`loader[step]` reads a batch outside the compiled step, and `provider.augment` makes its views inside the step.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, SupportsIndex

import torch
from torch import Tensor

from harness.api.images import Images
from harness.kit.batches import Batches, BatchLoader
from harness.utils.errors import InputError

type Transform = Callable[[Tensor], Tensor]

# Images per forward pass of a backbone outside training.
CHUNK_SIZES = {"cpu": 64, "cuda": 256}


class ViewBatch(NamedTuple):
    indices: Tensor
    """int64 `[B]`: indices into the provider's images."""
    inputs: Tensor
    """What the provider's `augment` makes views from. Its layout depends on the provider."""
    kinds: tuple[str, ...]
    """The kind of each requested view, such as `("weak", "strong", "strong")`."""


@dataclass(frozen=True)
class ViewLoader:
    """`loader[step]` is the step's `ViewBatch`. It never synchronizes with the device."""

    load: Callable[[SupportsIndex], tuple[Tensor, Tensor]]
    kinds: tuple[str, ...]

    def __getitem__(self, step: SupportsIndex) -> ViewBatch:
        return ViewBatch(*self.load(step), self.kinds)


def select_evenly(images: Images, count: int) -> Images:
    """Up to `count` evenly spaced images."""
    if len(images) == 0:
        raise InputError("Cannot estimate feature statistics: the split has no training images.")
    return images[:: math.ceil(len(images) / count)]


class ViewProvider(ABC):
    images: Images

    def build_loader(self, *batches: Batches, **view_counts: int) -> ViewLoader:
        """A loader of the concatenated `batches`, with `view_counts[kind]` views of each image, as in `weak=1`."""
        kinds = tuple(kind for kind, count in view_counts.items() for _ in range(count))
        image_count = max(sampler.start + sampler.count for sampler in batches)
        return ViewLoader(self._build_batch_loader(batches, image_count, kinds).load, kinds)

    @abstractmethod
    def augment(self, kind: str, *batches: ViewBatch) -> Tensor:
        """The network's inputs: the first view of every image in `batches`, then the second, and so on."""

    @abstractmethod
    def read_sample(self, count: int) -> Iterator[Tensor]:
        """Batches of the network's inputs for up to `count` images, to estimate statistics from."""

    @abstractmethod
    def _build_batch_loader(
        self, batches: tuple[Batches, ...], image_count: int, kinds: tuple[str, ...]
    ) -> BatchLoader:
        """`batches` index only the first `image_count` images."""


class PixelViews(ViewProvider):
    """New views in every step. `transforms[kind]` maps uint8 `[B, 3, size, size]` pixels to their views."""

    def __init__(self, images: Images, size: int, transforms: Mapping[str, Transform]) -> None:
        self.images, self.size, self.transforms = images, size, transforms
        self.pixels = images.at(size)

    def augment(self, kind: str, *batches: ViewBatch) -> Tensor:
        view_count = batches[0].kinds.count(kind)
        return self.transforms[kind](torch.cat([batch.inputs for batch in batches] * view_count))

    def read_sample(self, count: int) -> Iterator[Tensor]:
        return select_evenly(self.images, count).batches(CHUNK_SIZES[self.images.device.type], self.size)

    def _build_batch_loader(
        self, batches: tuple[Batches, ...], image_count: int, kinds: tuple[str, ...]
    ) -> BatchLoader:
        if isinstance(self.pixels, Tensor) or image_count == len(self.images):
            return BatchLoader(self.pixels, *batches)
        # The labeled images may fit on the device when the pool does not.
        return BatchLoader(self.images[:image_count].at(self.size), *batches)
