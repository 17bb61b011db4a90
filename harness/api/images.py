"""A method's view of images: pixels, without labels or paths."""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, overload

import numpy as np
import torch
import torch.nn.functional as F

from harness.utils import hardware

ID_BYTES = 16

type HostChunk = tuple[torch.Tensor, torch.Tensor]
"""Indices into a batch, and the stored pixels at those indices."""


class Source(Protocol):
    """The pixel storage behind `Images`."""

    @property
    def square_size(self) -> int | None:
        """The image size in pixels if all images are equal squares, else `None`."""

    def read(self, rows: np.ndarray, size: int, uncropped: bool) -> torch.Tensor:
        """uint8 `[len(rows), 3, size, size]` on the CPU: square images, or uncropped ones in the top-left corner."""

    def get_shapes(self, rows: np.ndarray, size: int) -> np.ndarray:
        """The height and width `[len(rows), 2]` of each uncropped image within a square of `size`."""


class Pixels(Protocol):
    """uint8 `[N, 3, S, S]`: a tensor on the device if it fits there, and otherwise read from disk when indexed."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: torch.Tensor | slice, /) -> torch.Tensor: ...


def resize(pixels: torch.Tensor, size: int) -> torch.Tensor:
    """Pillow's bicubic resize of uint8 squares, on any device: columns, rounding, then rows."""
    input_size = pixels.shape[-1]
    if input_size == size:
        return pixels
    for shape in ((input_size, size), (size, size)):
        pixels = F.interpolate(pixels.float(), shape, mode="bicubic", antialias=True)
        pixels = pixels.add_(0.5).clamp_(0, 255).to(torch.uint8)
    return pixels


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """A sized, indexable set of RGB images.

    `images[3]` is one uint8 `[3, size, size]` tensor on the CPU, as a `DataLoader` expects. A slice, a mask or a list
    of indices gives `Images`, and `a + b` joins two sets.
    """

    ids: np.ndarray
    """uint8 `[N, 16]`: a hash of each image's pixels, for caching what is computed from them."""
    device: torch.device
    _sources: tuple[Source, ...]
    _origins: np.ndarray
    """int64 `[N, 2]`: each image's source, and its row there."""

    @classmethod
    def from_tensor(cls, pixels: torch.Tensor) -> Images:
        """Wrap uint8 `[N, 3, S, S]` pixels, on their device."""
        if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[1:3] != (3, pixels.shape[3]):
            raise ValueError(f"Expected uint8 pixels [N, 3, S, S], got {pixels.dtype} {list(pixels.shape)}")
        source = InMemorySource(pixels.cpu().contiguous())
        hashes = [hashlib.sha256(image).digest()[:ID_BYTES] for image in source.pixels.numpy()]
        return cls.from_source(source, hashes, pixels.device)

    @classmethod
    def from_source(cls, source: Source, hashes: Sequence[bytes], device: torch.device) -> Images:
        """Every row of a source, given the id of each."""
        rows, ids = np.arange(len(hashes)), np.frombuffer(b"".join(hashes), np.uint8).reshape(-1, ID_BYTES)
        return cls(ids, device, (source,), np.stack([np.zeros_like(rows), rows], 1))

    @property
    def size(self) -> int:
        """The native image size if all are equal squares of up to 128 px, else 224."""
        return self.side or 224

    @property
    def side(self) -> int | None:
        """The native image size if all are equal squares of up to 128 px, else `None`."""
        square_sizes = {source.square_size for source in self._sources}
        return square_sizes.pop() if len(square_sizes) == 1 else None

    def pixels(self, size: int | None = None) -> torch.Tensor:
        """Every image as uint8 `[N, 3, size, size]` on the device: center-cropped on a benchmark, else stretched."""
        return self._read(size or self.size, uncropped=False)

    def at(self, size: int | None = None) -> Pixels:
        """Like `pixels`, but streamed when the images do not fit. Index it with a batch of indices."""
        return self._load_or_stream(size or self.size, uncropped=False)

    def uncropped(self, limit: int = 512) -> tuple[Pixels, torch.Tensor]:
        """Uncropped images for random cropping, with their heights and widths as int64 `[N, 2]`.

        Each is placed in the top-left corner of a common square, at its native size unless a dimension exceeds `limit`.
        A source that stretches images does so here too, to a square of the larger dimension.
        """
        size = min(self.side or limit, limit)
        shapes = np.empty((len(self), 2), np.int64)
        for source, indices, rows in self._iterate_source_chunks():
            shapes[indices] = source.get_shapes(rows, size)
        return self._load_or_stream(size, uncropped=True), torch.from_numpy(shapes).to(self.device)

    def batches(self, batch_size: int, size: int | None = None) -> Iterator[torch.Tensor]:
        """`pixels`, a batch at a time and in order."""
        for start in range(0, len(self), batch_size):
            yield self[start : start + batch_size].pixels(size)

    def to(self, device: torch.device | str) -> Images:
        return replace(self, device=torch.device(device))

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Images({len(self)} on {self.device})"

    def __iter__(self) -> Iterator[torch.Tensor]:
        for batch in self.to("cpu").batches(256):
            yield from batch

    @overload
    def __getitem__(self, index: int) -> torch.Tensor: ...

    @overload
    def __getitem__(self, index: slice | torch.Tensor | np.ndarray | Sequence[int]) -> Images: ...

    def __getitem__(self, index: int | slice | torch.Tensor | np.ndarray | Sequence[int]) -> torch.Tensor | Images:
        if isinstance(index, torch.Tensor):
            index = index.cpu().numpy()
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return self[[operator.index(index)]].to("cpu").pixels()[0]  # type: ignore[arg-type]
        return replace(self, ids=self.ids[index].copy(), _origins=self._origins[index].copy())

    def __add__(self, other: Images) -> Images:
        other_origins = other._origins + np.array([len(self._sources), 0])
        ids, origins = np.concatenate([self.ids, other.ids]), np.concatenate([self._origins, other_origins])
        return Images(ids, self.device, self._sources + other._sources, origins)

    def _iterate_source_chunks(self) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        for source_index, source in enumerate(self._sources):
            indices = np.flatnonzero(self._origins[:, 0] == source_index)
            # Chunked, because resizing uses float32: four times the memory of the result.
            for start in range(0, len(indices), 1024):
                chunk = indices[start : start + 1024]
                yield source, chunk, self._origins[chunk, 1]

    def _read(self, size: int, uncropped: bool) -> torch.Tensor:
        return _upload_chunks(self._read_chunks(size, uncropped), len(self), size, self.device)

    def _read_chunks(self, size: int, uncropped: bool) -> Iterator[HostChunk]:
        for source, indices, rows in self._iterate_source_chunks():
            # Equal squares are uploaded at their stored size, and resized on the device.
            yield torch.from_numpy(indices), source.read(rows, source.square_size or size, uncropped)

    def _load_or_stream(self, size: int, uncropped: bool) -> Pixels:
        if hardware.fits_on(self.device, len(self) * 3 * size * size):
            return self._read(size, uncropped)
        return StreamedPixels(self, size, uncropped)


def _upload_chunks(chunks: Iterable[HostChunk], image_count: int, size: int, device: torch.device) -> torch.Tensor:
    pixels = torch.empty(image_count, 3, size, size, dtype=torch.uint8, device=device)
    for indices, stored_pixels in chunks:
        pixels[hardware.upload(indices, device)] = resize(hardware.upload(stored_pixels, device), size)
    return pixels


@dataclass(frozen=True, eq=False)
class StreamedPixels:
    """`Pixels` that stay on disk. Indexing with a device tensor synchronizes once, to read the indices."""

    images: Images
    size: int
    uncropped: bool

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: torch.Tensor | slice, /) -> torch.Tensor:
        return self.upload_batch(self.read_batch(index))

    def read_batch(self, index: torch.Tensor | slice) -> list[HostChunk]:
        """Read into host memory, which is pinned for a CUDA device. Any thread may call this."""
        chunks = self.images[index]._read_chunks(self.size, self.uncropped)
        if self.images.device.type != "cuda":
            return list(chunks)
        # A new thread's current device is cuda:0, where pinning would create a context.
        with torch.cuda.device(self.images.device):
            return [(indices, stored_pixels.pin_memory()) for indices, stored_pixels in chunks]

    def upload_batch(self, chunks: list[HostChunk]) -> torch.Tensor:
        return _upload_chunks(chunks, sum(len(indices) for indices, _ in chunks), self.size, self.images.device)


@dataclass(frozen=True, eq=False)
class InMemorySource:
    pixels: torch.Tensor

    @property
    def square_size(self) -> int:
        return self.pixels.shape[-1]

    def read(self, rows: np.ndarray, size: int, uncropped: bool) -> torch.Tensor:
        return self.pixels[torch.from_numpy(rows)]

    def get_shapes(self, rows: np.ndarray, size: int) -> np.ndarray:
        return np.full((len(rows), 2), size)
