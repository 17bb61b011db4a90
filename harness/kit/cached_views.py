"""Views that a backbone's frozen layers have encoded: a fixed number for each image, kept in the view cache."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby
from operator import itemgetter
from typing import Any, SupportsIndex

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness import kit
from harness.api.images import Images
from harness.kit import view_cache
from harness.kit.backbones import Backbone, Finetune
from harness.kit.batches import Batches, BatchLoader
from harness.kit.views import CHUNK_SIZES, ViewBatch, ViewProvider, select_evenly
from harness.utils import hardware
from harness.utils.logging import logger

# Part of every cache key. Increment when a view's pixels change.
REVISION = 1
UNAUGMENTED = "unaugmented"
# The most that one view needs is 39, for a contrastive view.
DRAWS_PER_VIEW = 64

type View = tuple[str, int]
"""A kind, and an index among an image's views of that kind."""


class PerImageRandom(TorchFunctionMode):
    """Serves the draws of `harness.kit.augment`, whose first dimension is the batch, from one stream for each image."""

    def __init__(self, seeds: Sequence[bytes], device: torch.device) -> None:
        super().__init__()
        streams = b"".join(hashlib.shake_128(seed).digest(4 * DRAWS_PER_VIEW) for seed in seeds)
        uniform = np.frombuffer(streams, "<u4").reshape(len(seeds), DRAWS_PER_VIEW) / 2**32
        self._unused = hardware.upload(torch.from_numpy(uniform), device)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.rand:
            # Truncated to float32's 24 bits, since rounding could give 1.
            return ((self._draw(args) * 2**24).floor() / 2**24).float()
        if function is torch.randint:
            low, high, shape = args
            return low + (self._draw(shape) * (high - low)).long()
        if function is torch.randint_like:
            template, high = args
            return (self._draw(template.shape) * high).long()
        return function(*args, **(kwargs or {}))

    def _draw(self, shape: Sequence[int]) -> Tensor:
        count = torch.Size(shape[1:]).numel()
        values, self._unused = self._unused[:, :count], self._unused[:, count:]
        return values.reshape(shape)


class CachedViews(ViewProvider):
    """Each step picks among `view_count` views of each image and kind. A view depends only on its image and `View`."""

    def __init__(
        self,
        images: Images,
        size: int,
        transforms: Mapping[str, partial[Tensor]],
        backbone: Backbone,
        finetune: Finetune,
        view_count: int,
    ) -> None:
        self.images, self.size, self.transforms = images, size, transforms
        self.backbone, self.finetune, self.view_count = backbone, finetune, view_count
        self._chunk_size = CHUNK_SIZES[images.device.type]

    def augment(self, kind: str, *batches: ViewBatch) -> Tensor:
        parts = [batch.inputs.narrow(0, batch.kinds.index(kind), batch.kinds.count(kind)) for batch in batches]
        # Cast first: under float16 autocast, `cat` rejects bfloat16.
        return torch.cat([part.float() for part in parts], 1).flatten(0, 1)

    def read_sample(self, count: int) -> Iterator[Tensor]:
        return self._read_in_order(select_evenly(self.images, count), ("weak", 0))

    def read_unaugmented(self) -> Iterator[Tensor]:
        """The network's inputs for scoring every image, a batch at a time."""
        return self._read_in_order(self.images, (UNAUGMENTED, 0))

    def _read_in_order(self, images: Images, view: View) -> Iterator[Tensor]:
        encode, table = self._load_table(images, [view])
        for rows in torch.arange(len(images)).split(self._chunk_size):
            yield (table.read_rows(rows) if table else encode(rows)).to(images.device).float()

    def _build_batch_loader(
        self, batches: tuple[Batches, ...], image_count: int, kinds: tuple[str, ...]
    ) -> BatchLoader:
        views = [(kind, index) for kind in dict.fromkeys(kinds) for index in range(self.view_count)]
        encode, table = self._load_table(self.images[:image_count], views)
        row_count, device = len(views) * image_count, self.images.device
        rows: Tensor | _DiskRows | _UncachedRows
        if table is None:
            logger.warning(
                f"{row_count:,} views exceed the view cache's budget of {view_cache.get_budget_bytes() / 1e9:g} GB, so "
                "each step encodes its own. The result is the same. To save time, raise HARNESS_VIEW_CACHE_GB."
            )
            rows = _UncachedRows(encode)
        elif hardware.fits_on(device, row_count * table.row_bytes):
            rows = table.read_rows(torch.arange(row_count)).to(device)
        else:
            rows = _DiskRows(table, device)
        first_views = [views.index((kind, 0)) for kind in kinds]
        return _ViewRowLoader(rows, batches, image_count, first_views, self.view_count)

    def _load_table(
        self, images: Images, views: Sequence[View]
    ) -> tuple[Callable[[Tensor], Tensor], view_cache.MappedRows | None]:
        encode, keys = partial(self._encode_rows, images, views), [self._build_key(*view) for view in views]
        return encode, view_cache.load_rows(keys, images.ids, encode, batch_size=self._chunk_size)

    def _build_key(self, kind: str, view_index: int) -> dict[str, Any]:
        return {
            "revisions": [REVISION, kit.REVISION],
            "backbone": self.backbone.key,
            "finetune": self.finetune,
            "size": self.size,
            "view": [kind, view_index, {} if kind == UNAUGMENTED else self.transforms[kind].keywords],
        }

    def _encode_rows(self, images: Images, views: Sequence[View], rows: Tensor) -> Tensor:
        """Row `v * len(images) + i` is `views[v]` of `images[i]`. Consecutive rows of one kind are encoded together."""
        requests = [(*views[row // len(images)], row % len(images)) for row in rows.tolist()]
        outputs = []
        for kind, group in groupby(requests, key=itemgetter(0)):
            for chunk in batched(group, self._chunk_size):  # noqa: B911
                _, view_indices, image_indices = zip(*chunk, strict=True)
                pixels = self._augment_pixels(kind, images[list(image_indices)], view_indices)
                outputs.append(self.backbone.encode_frozen(pixels, self.finetune).to(view_cache.DTYPE))
        return torch.cat(outputs)

    def _augment_pixels(self, kind: str, images: Images, view_indices: Sequence[int]) -> Tensor:
        pixels = images.pixels(self.size)
        if kind == UNAUGMENTED:
            return pixels
        seeds = [
            image_id.tobytes() + f"{kind} {view_index}".encode()
            for image_id, view_index in zip(images.ids, view_indices, strict=True)
        ]
        # Pad to one shape, so that rounding does not depend on the number of images.
        padding = self._chunk_size - len(images)
        pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, padding))
        with PerImageRandom(seeds + [str(index).encode() for index in range(padding)], images.device):
            return self.transforms[kind](pixels)[: len(images)]


@dataclass(frozen=True)
class _DiskRows:
    table: view_cache.MappedRows
    device: torch.device

    def read_batch(self, rows: Tensor) -> Tensor:
        values = self.table.read_rows(rows)
        if self.device.type != "cuda":
            return values
        # A new thread's current device is cuda:0, where pinning would create a context.
        with torch.cuda.device(self.device):
            return values.pin_memory()

    def upload_batch(self, values: Tensor) -> Tensor:
        return hardware.upload(values, self.device)


@dataclass(frozen=True)
class _UncachedRows:
    """Encodes on the training thread, which owns the device."""

    upload_batch: Callable[[Tensor], Tensor]

    def read_batch(self, rows: Tensor) -> Tensor:
        return rows


class _ViewRowLoader(BatchLoader):
    """Loads `[len(first_views), B, ...]`: for each requested view of each image, a random one of its kind.

    `first_views` holds the index, among the table's views, at which each requested view's kind starts.
    """

    def __init__(
        self, rows: Any, batches: tuple[Batches, ...], image_count: int, first_views: list[int], view_count: int
    ) -> None:
        super().__init__(rows, *batches)
        self._image_count, self._view_count = image_count, view_count
        self._first_views = np.array(first_views)[:, None]
        self._kind_count = max(first_views) // view_count + 1

    def load(self, step: SupportsIndex) -> tuple[Tensor, Tensor]:
        rows, values = super().load(step)
        values = values.unflatten(0, (len(self._first_views), -1))
        return rows[: values.shape[1]] % self._image_count, values

    def _get_host_indices(self, step_index: int) -> Tensor:
        indices = super()._get_host_indices(step_index).numpy()
        # Like the batch, the choice depends on the step alone, so it can be prefetched and needs no checkpoint.
        generator = np.random.default_rng([self._batches[0].seed, step_index])
        starts = generator.integers(self._view_count, size=(self._kind_count, len(indices)))
        # Several views of one kind are consecutive, and so differ while `view_count` allows.
        choices = starts[self._first_views[:, 0] // self._view_count] + np.arange(len(self._first_views))[:, None]
        return torch.from_numpy(
            (self._first_views + choices % self._view_count) * self._image_count + indices
        ).flatten()
