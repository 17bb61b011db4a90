"""Images to classify, preprocessed like the training images. Nothing is written to the cache."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from harness.api.dataset import Sample, Skipped
from harness.api.images import Images
from harness.data import decode, store
from harness.data.image_conversion import ImageSource
from harness.data.readers.containers import list_if_not_indexable, open_container
from harness.data.readers.in_memory import check_deterministic, iterate_sources
from harness.data.transform import ImageTransform, derive_ids
from harness.data.variants import Variant
from harness.utils.logging import show_progress

MAX_BATCH_SIZE = 512
MAX_BATCH_BYTES = 256 << 20


class ValidatedImage(NamedTuple):
    """An image that is known to decode."""

    image: ImageSource
    id: bytes
    shape: tuple[int, int]
    size_in_bytes: int


class _LoadedImage(NamedTuple):
    content: bytes | np.ndarray
    id: bytes
    shape: tuple[int, ...]


def validate_images(images: Any, transform: ImageTransform) -> tuple[list[ValidatedImage], list[Skipped]]:
    """Decode every image once and discard its pixels. Returns the readable and the unreadable images."""
    container = open_container(list_if_not_indexable(images), "images", labeled=False)
    check_deterministic(container, "images")
    sources = [source for source, _ in iterate_sources(container, "images")]
    inspect_sample = partial(store.try_inspect_sample, keep_bit_depth=transform.intensity_range is not None)
    results = decode.map_in_threads(inspect_sample, (Sample(source, None) for source in sources))
    readable, unreadable = [], []
    with show_progress("checking images", len(sources)) as advance:
        for index, (source, (_, result)) in enumerate(zip(sources, results, strict=True)):
            if isinstance(result, Exception):
                name = source if isinstance(source, str) else f"images[{index}]"
                unreadable.append(Skipped(name, decode.describe_decode_error(result)))
            else:
                size = os.path.getsize(source) if isinstance(source, str) else memoryview(source).nbytes
                readable.append(ValidatedImage(source, result.id, (result.height, result.width), size))
            advance(1)
    return readable, unreadable


def iterate_batches(
    images: Sequence[ValidatedImage],
    square_size: int | None,
    variant: Variant,
    transform: ImageTransform,
    device: torch.device,
) -> Iterator[Images]:
    """Yield batches in order. An image from the training data gets the same pixels and id as in training."""
    load_image = partial(_load_image, square_size=square_size, variant=variant, transform=transform)
    for batch_images in _split_batches(images):
        contents, hashes, shapes = zip(*decode.map_in_threads(load_image, batch_images), strict=True)
        source = _BufferSource(contents, np.array(shapes), square_size, transform)
        batch = Images.from_source(source, hashes, device)
        yield replace(batch, ids=transform.transform_ids(batch.ids, source.original_shapes))


def _split_batches(images: Sequence[ValidatedImage]) -> Iterator[Sequence[ValidatedImage]]:
    start = byte_count = 0
    for end, image in enumerate(images, 1):
        byte_count += image.size_in_bytes
        if end - start == MAX_BATCH_SIZE or byte_count >= MAX_BATCH_BYTES or end == len(images):
            yield images[start:end]
            start, byte_count = end, 0


def _load_image(
    validated: ValidatedImage, square_size: int | None, variant: Variant, transform: ImageTransform
) -> _LoadedImage:
    content = Path(validated.image).read_bytes() if isinstance(validated.image, str) else validated.image
    loaded = _LoadedImage(content, validated.id, validated.shape)
    if variant.suffix:
        loaded = _apply_variant(loaded, variant, transform)
    if square_size and loaded.shape != (square_size, square_size):
        loaded = _apply_variant(loaded, Variant(f"@{square_size}px", transform.resize), transform)
    return loaded


def _apply_variant(loaded: _LoadedImage, variant: Variant, transform: ImageTransform) -> _LoadedImage:
    content_hash = derive_ids(np.frombuffer(loaded.id, np.uint8), variant.description).tobytes()
    shape = (variant.image_size, variant.image_size) if variant.image_size else loaded.shape
    return _LoadedImage(variant.apply(_decode_image(loaded.content, transform)), content_hash, shape)


def _decode_image(content: bytes | np.ndarray, transform: ImageTransform) -> Image.Image:
    return (
        decode.open_rgb(content, transform.intensity_range) if isinstance(content, bytes) else Image.fromarray(content)
    )


@dataclass(frozen=True, eq=False)
class _BufferSource:
    """Holds file contents instead of paths, which could reveal a class."""

    contents: Sequence[bytes | np.ndarray]
    original_shapes: np.ndarray
    square_size: int | None
    transform: ImageTransform

    def read(self, rows: np.ndarray, size: int, uncropped: bool) -> torch.Tensor:
        pixels = decode.map_in_threads(
            lambda row: self.transform.render_square(
                _decode_image(self.contents[row], self.transform), size, uncropped
            ),
            rows.tolist(),
            2,
        )
        return torch.from_numpy(np.stack(list(pixels))).permute(0, 3, 1, 2)

    def get_shapes(self, rows: np.ndarray, size: int) -> np.ndarray:
        return self.transform.fit_shapes(self.original_shapes[rows], size)
