"""A data set, decoded once into the cache and ordered by content hash.

Small images are stored decoded in one memory-mapped file. Large images remain in their source files, and each
requested size is cached row by row.
"""

import copy
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image
lazy import torch

from harness.api.dataset import Dataset, Listing, Part, Sample, Skipped
from harness.data import decode, intensity
from harness.data.row_cache import load_cached_rows
from harness.data.transform import ImageTransform, derive_ids
from harness.utils.errors import InputError
from harness.utils.files import (
    acquire_lock,
    create_directory,
    get_cache_directory,
    hash_json,
    report_write_errors,
    share_with_group,
    write_atomically,
)
from harness.utils.logging import logger, show_progress

FORMAT = 2
PARTS: tuple[Part, ...] = get_args(Part)
TRAIN, TEST, UNLABELED = range(3)
UnreadablePolicy = Literal["refuse", "offer", "skip"]
"""How to handle an unreadable image. `offer` refuses it, and names the option that skips it."""


class Store:
    """Row `i` is the image with the `i`-th smallest content hash, so a row index does not reveal a class."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with np.load(directory / "index.npz") as index:
            self.ids, self.labels, self.parts = index["ids"], index["labels"], index["parts"]
            self.shapes, self._offsets = index["shapes"], index["offsets"]
            metadata = json.loads(index["facts"].tobytes())
            self._paths = index["paths"].tobytes()
        self.classes: tuple[str, ...] = tuple(metadata["classes"])
        self.names: tuple[str, ...] = tuple(metadata["names"])
        self.variant_description: str = metadata["alteration"]
        """The pixel variant, with the JPEG library that produced it; empty for the original pixels."""
        intensity_range = metadata.get("intensity_range")
        self.transform = ImageTransform(intensity_range=tuple(intensity_range) if intensity_range else None)
        self.skipped = [Skipped(*fields) for fields in metadata["skipped"]]
        self._row_names: list[str] = metadata.get("row_names", [])
        self._checksum, self._extracted_files_hash = metadata["checksum"], metadata.get("copies")
        self._decoded = np.memmap(directory / "pixels.u8", np.uint8, "r")
        square_size = int(self.shapes[0, 0])
        self.square_size = square_size if (self.shapes == square_size).all() and (self._offsets >= 0).all() else None

    @cached_property
    def paths(self) -> list[str]:
        """The file that each row came from, if any."""
        return json.loads(self._paths)

    def get_row_name(self, row: int) -> str:
        """The absolute path of the row's file, or else its name in the listing. It is empty without either."""
        if os.path.isabs(path := self.paths[row]):
            return path
        return self._row_names[row] if self._row_names else ""

    @property
    def pixel_ids(self) -> np.ndarray:
        """Like `ids`, but different for each pixel variant and transform."""
        return self.transform.transform_ids(derive_ids(self.ids, self.variant_description), self.shapes)

    def replace_transform(self, transform: ImageTransform) -> Store:
        """A view of the same files."""
        view = copy.copy(self)
        view.transform = transform
        return view

    def create_source(self) -> StoreSource:
        return StoreSource(self.directory.name, self.square_size, self.transform)

    def build_sample(self, row: int, image: bytes | np.ndarray) -> Sample:
        """A sample with the label, part and id of `row`, and `image` as its pixels."""
        label = int(self.labels[row])
        return Sample(image, label if label >= 0 else None, PARTS[self.parts[row]], self.ids[row].tobytes())

    def load_image(self, row: int) -> Image.Image:
        if (start := self._offsets[row]) < 0:
            return decode.open_rgb(self.directory / self.paths[row], self.transform.intensity_range)
        height, width = self.shapes[row]
        return Image.fromarray(self._decoded[start : start + height * width * 3].reshape(height, width, 3))

    def read_squares(self, rows: np.ndarray, size: int, uncropped: bool) -> np.ndarray:
        """uint8 `[len(rows), size, size, 3]`"""
        if size == self.square_size:
            length = size * size * 3
            return np.asarray(self._decoded[:-1].reshape(-1, size, size, 3)[self._offsets[rows] // length])
        prefix = "stretch-" if self.transform.resize == "stretch" else ""
        path = self.directory / f"{prefix}{'whole' if uncropped else 'centre'}-{size}.u8"
        compute = partial(self._render_square, size=size, uncropped=uncropped)
        # All of ImageNet at 512 px would take a terabyte.
        if not path.exists() and len(self.ids) * size * size * 3 > shutil.disk_usage(self.directory).free // 2:
            return np.stack(list(decode.map_in_threads(compute, rows.tolist(), 2)))
        return load_cached_rows(path, rows, (size, size, 3), compute)

    def is_intact(self) -> bool:
        checksum = 0
        with (self.directory / "pixels.u8").open(
            "rb"
        ) as file:  # Reading the memory map would count as resident memory.
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
        return checksum == self._checksum and _hash_extracted_files(self.directory) == self._extracted_files_hash

    def _render_square(self, row: int, size: int, uncropped: bool) -> np.ndarray:
        return self.transform.render_square(self.load_image(row), size, uncropped)


@dataclass(frozen=True)
class StoreSource:
    """A reference to a store for `Images`. It holds only the key, and so no label, path or pixels."""

    key: str
    square_size: int | None
    transform: ImageTransform

    def read(self, rows: np.ndarray, size: int, uncropped: bool) -> torch.Tensor:
        return torch.from_numpy(self._open_store().read_squares(rows, size, uncropped)).permute(0, 3, 1, 2)

    def get_shapes(self, rows: np.ndarray, size: int) -> np.ndarray:
        return self.transform.fit_shapes(self._open_store().shapes[rows], size)

    def _open_store(self) -> Store:
        return _open_store_cached(_get_store_directory(self.key), self.transform)


def open_dataset_store(dataset: Dataset) -> Store:
    class_path = f"{type(dataset).__module__}.{type(dataset).__qualname__}"
    # Before `cache_version`, which may depend on what `files` finds.
    signature = hash_file_stats(dataset.files(), include_inode=True)
    key = hash_json(
        [class_path, dataset.name, dataset.cache_version, dataset.skip_unreadable, dataset.curated, signature]
    )
    policy: UnreadablePolicy = "skip" if dataset.skip_unreadable else "offer" if dataset.is_user_data else "refuse"
    return open_or_create_store(key, dataset.title, dataset.read, policy=policy, keep_bit_depth=not dataset.curated)


def hash_file_stats(files: Iterable[str | Path], *, include_inode: bool = False) -> str:
    """A digest of paths, sizes and mtimes, which survives `chmod` and a restore from backup.

    `include_inode` adds the inode and ctime, which reveal a file that was swapped for one of equal size and mtime.
    """
    field_count = 4 if include_inode else 2
    return hash_json([(os.path.abspath(file), *_get_stat_signature(file)[:field_count]) for file in files])


def open_or_create_store(
    key: str,
    title: str,
    read: Callable[[], Listing],
    *,
    variant_description: str = "",
    policy: UnreadablePolicy = "refuse",
    keep_bit_depth: bool = False,
) -> Store:
    """The store under `key`, written from `read()` if it is missing or damaged."""
    directory = _get_store_directory(hash_json([FORMAT, key]))
    if store := _open_if_intact(directory):  # No lock is taken, so the cache may be read-only.
        return store
    with acquire_lock(directory.with_suffix(".lock"), activity=f"decoding {title}"):
        if store := _open_if_intact(directory):
            return store
        if (directory / "index.npz").exists():
            logger.warning(f"The cached copy of {title} is damaged.")
        _open_store_cached.cache_clear()
        shutil.rmtree(directory, ignore_errors=True)
        try:
            listing = read()
            with report_write_errors(directory):
                create_directory(directory)
                _write_store(directory, title, listing, variant_description, policy, keep_bit_depth)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        return Store(directory)


def _open_if_intact(directory: Path) -> Store | None:
    with suppress(Exception):  # A damaged index fails in many ways.
        if (store := Store(directory)).is_intact():
            return store
    return None


def _get_store_directory(key: str) -> Path:
    return get_cache_directory() / "images" / key


def _get_stat_signature(file: str | Path) -> tuple[int, ...]:
    try:
        stat_result = os.stat(file)
    except OSError:  # Such as a dangling link, which decoding reports with the other unreadable files.
        return ()
    return stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ino, stat_result.st_ctime_ns


def _hash_extracted_files(directory: Path) -> str | None:
    """The stat hash of large images that were given as bytes, and so exist only as files in the store."""
    files = sorted(directory.glob("files/*/*"))
    return hash_file_stats(files) if files else None


@lru_cache(maxsize=8)
def _open_store_cached(directory: Path, transform: ImageTransform) -> Store:
    return Store(directory).replace_transform(transform)


def try_inspect_sample(sample: Sample, keep_bit_depth: bool) -> tuple[Sample, decode.ImageInfo | Exception]:
    try:
        return sample, decode.inspect_image(sample.image, keep_bit_depth)
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        if isinstance(sample.image, np.ndarray) or isinstance(error, MemoryError):
            raise
        return sample, error


def _inspect_samples(
    samples: Iterable[Sample], keep_bit_depth: bool
) -> Iterator[tuple[Sample, decode.ImageInfo | Exception]]:
    """Decoded arrays are hashed in this thread, which is faster than dispatching them to a thread pool."""
    for is_decoded, consecutive_samples in groupby(samples, lambda sample: isinstance(sample.image, np.ndarray)):
        map_function: Callable[..., Iterator[Any]] = map if is_decoded else decode.map_in_threads
        yield from map_function(partial(try_inspect_sample, keep_bit_depth=keep_bit_depth), consecutive_samples)


def build_unreadable_error(unreadable: Iterable[Skipped], *, offer: bool) -> InputError:
    hint = "Fix or remove these files, or pass --skip-unreadable:" if offer else "Replace these files:"
    return InputError("\n  ".join([hint, *map(str, unreadable)]))


def _track_progress(title: str, samples: Iterable[Sample]) -> Iterator[Sample]:
    if not isinstance(samples, Sized):
        yield from samples
        return
    with show_progress(title, len(samples)) as advance:
        for sample in samples:
            yield sample
            advance(1)


def _write_store(
    directory: Path,
    title: str,
    listing: Listing,
    variant_description: str,
    policy: UnreadablePolicy,
    keep_bit_depth: bool,
) -> None:
    rows: list[tuple[Any, ...]] = []
    unreadable, checksum = [], 0
    test_ranges: list[intensity.IntensityRange] = []
    training_ranges: list[intensity.IntensityRange] = []
    # Small images with raw values, by index into `rows`. They are decoded once the intensity range is known.
    deferred_sources: dict[int, Any] = {}
    logger.info(f"Decoding {title}, once.")
    with (directory / "pixels.u8").open("wb", buffering=1 << 20) as pixel_file:
        for sample_index, (sample, image) in enumerate(
            _inspect_samples(_track_progress(title, listing.samples), keep_bit_depth)
        ):
            path = os.path.abspath(sample.image) if isinstance(sample.image, str | Path) else ""
            name = listing.sample_names[sample_index] if listing.sample_names else ""
            if isinstance(image, Exception):
                unreadable.append(Skipped(path or name or f"image {sample_index}", decode.describe_decode_error(image)))
                if isinstance(image, decode.ImageTooLargeError) and policy != "skip":
                    break
                continue
            in_range = sample.label is None or 0 <= sample.label < len(listing.classes)
            if not in_range or sample.part not in PARTS or (sample.label is None) != (sample.part == "unlabeled"):
                raise InputError(f"{title} gave the label {sample.label} to an image of its {sample.part} part.")
            content_hash, offset = sample.id or image.id, -1
            if image.intensity_range:
                (test_ranges if sample.part == "test" else training_ranges).append(image.intensity_range)
            if image.intensity_range and image.height * image.width <= decode.MAX_SMALL_IMAGE_PIXELS:
                deferred_sources[len(rows)] = sample.image
            elif image.pixels is not None:
                offset, checksum = pixel_file.tell(), zlib.crc32(image.pixels.data, checksum)
                pixel_file.write(image.pixels.data)
            elif isinstance(sample.image, bytes):
                path = f"files/{content_hash.hex()[:2]}/{content_hash.hex()}"
                create_directory((directory / path).parent)
                (directory / path).write_bytes(sample.image)
                share_with_group(directory / path)
            label = -1 if sample.label is None else sample.label
            rows.append(
                (content_hash, PARTS.index(sample.part), label, (image.height, image.width), offset, path, name)
            )
        # Test images set the scale only if no other image has raw values, so they never alter a training image.
        intensity_ranges = training_ranges or test_ranges
        intensity_range = intensity.merge_ranges(intensity_ranges) if intensity_ranges else None
        scaled_images = decode.map_in_threads(
            partial(decode.open_rgb, intensity_range=intensity_range), deferred_sources.values()
        )
        for index, scaled_image in zip(deferred_sources, scaled_images, strict=True):
            rows[index] = (*rows[index][:4], pixel_file.tell(), *rows[index][5:])
            checksum = zlib.crc32(content := scaled_image.tobytes(), checksum)
            pixel_file.write(content)
        pixel_file.write(b"\0")  # An empty file cannot be mapped.
    share_with_group(directory / "pixels.u8")
    if unreadable and policy != "skip":
        raise build_unreadable_error(unreadable, offer=policy == "offer")
    if not rows:
        raise InputError(f"{title} has no images.")
    ids, parts, labels, shapes, offsets, paths, row_names = zip(*sorted(rows), strict=True)
    metadata = {
        "classes": list(listing.classes),
        "names": list(listing.names or listing.classes),
        "alteration": variant_description,
        "intensity_range": intensity_range,
        "skipped": unreadable,
        "row_names": row_names if listing.sample_names else [],
        "copies": _hash_extracted_files(directory),
        "checksum": zlib.crc32(b"\0", checksum),
    }
    # The index is written last, and marks the store as complete.
    with write_atomically(directory / "index.npz") as temporary_path, temporary_path.open("wb") as file:
        np.savez(
            file,
            ids=np.frombuffer(b"".join(ids), np.uint8).reshape(-1, decode.ID_BYTES),
            parts=np.array(parts, np.uint8),
            labels=np.array(labels, np.int64),
            shapes=np.array(shapes, np.int64),
            offsets=np.array(offsets, np.int64),
            paths=np.frombuffer(json.dumps(paths).encode(), np.uint8),
            facts=np.frombuffer(json.dumps(metadata).encode(), np.uint8),
        )
